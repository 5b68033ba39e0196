"""Real vLLM servers on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def own_environment(**more):
    """Without the variables that a run in the tests' process has left there."""
    launcher = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "VLLM_ENABLE_V1_MULTIPROCESSING")
    environment = {k: v for k, v in os.environ.items() if k not in launcher}
    return environment | {"VLLM_HOST_IP": "127.0.0.1"} | more


class Served:
    """`glassloop serve` with these arguments. It can be started again on the same port."""

    def __init__(self, log, *arguments, **variables):
        port = free_port()
        self.url, self._log = f"http://127.0.0.1:{port}", log
        self._command = [sys.executable, "-m", "glassloop", "serve", *arguments, f"--port={port}"]
        self._environment = own_environment(**variables)
        self.start()

    def start(self):
        with self._log.open("a") as output:
            options = {"stdout": output, "stderr": output, "start_new_session": True}
            self.process = subprocess.Popen(self._command, env=self._environment, **options)

    def wait(self):
        with httpx.Client() as client:  # Each new client would load all certificates again.
            for _ in range(1200):
                assert self.process.poll() is None, self._log.read_text()[-5000:]
                with suppress(httpx.HTTPError):
                    client.get(f"{self.url}/health").raise_for_status()
                    return self
                time.sleep(0.25)
        raise TimeoutError(self._log.read_text()[-5000:])

    def signal(self, number):
        """Its engine's process gets the signal too."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def close(self):
        self.signal(signal.SIGKILL)
        self.process.wait()
