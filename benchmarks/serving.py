"""Starts the servers of the benchmarks, and keeps a process to one core."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx


def on_core(core: int | None) -> list[str]:
    """The start of a command that keeps it to this one of the allowed cores."""
    if core is None:
        return []
    return ["env", "OMP_NUM_THREADS=1", "taskset", "-c", str(sorted(os.sched_getaffinity(0))[core])]


@contextmanager
def served(model: object, *arguments: str, core: int | None = None) -> Iterator[str]:
    """Run `glassloop serve` during the block, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "glassloop", "serve", str(model), f"--port={port}", *arguments]
    # Joining a cluster leaves variables that are meant for this process alone.
    environment = {k: v for k, v in os.environ.items() if not k.endswith(("RANK", "WORLD_SIZE"))}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(on_core(core) + command, stdout=log, stderr=log, env=environment)
        try:
            while not _answers(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read()[-4000:]}\nThe server did not start.")
                time.sleep(0.5)
            yield url
        finally:
            process.terminate()
            process.wait()


def _answers(url: str) -> bool:
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False
