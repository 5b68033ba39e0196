"""A reward process as the trainer sees it: something to ask, and to kill when it is late."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any

import psutil

from glassloop.errors import UserError
from glassloop.rollout.sandbox import Sandbox
from glassloop.trajectory import Grade

LOAD_LIMIT_S = 600
WEIGH_EVERY_S = 0.1


@dataclass(frozen=True)
class Launch:
    """How to start a worker. Recorded once, because vLLM later changes the environment."""

    names: list[str]
    sandbox: Sandbox | None
    environment: dict[str, str]
    folder: str
    search_path: list[str]


class RewardProcess:
    def __init__(self, launch: Launch) -> None:
        # The guard leads a process group, out of Ctrl-C's reach, and kills all of it when its
        # input closes, as it does when we die. A thread in the worker could not do that job:
        # a reward stuck in C code never releases the GIL.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, env={}, process_group=0
        )
        self._connection, theirs = Pipe()
        module = "glassloop.rollout.rewards.worker"
        with theirs:
            self._worker = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a reward prints goes to stderr
                pass_fds=[theirs.fileno()],
                env=launch.environment,
                cwd=launch.folder,
                process_group=self._guard.pid,
            )
        self._connection.send((launch.names, launch.sandbox, launch.search_path))
        self._names = ", ".join(launch.names)
        self._loaded = False
        self._at_load = 0.0

    @property
    def alive(self) -> bool:
        return self._worker.poll() is None

    def wait_until_loaded(self) -> None:
        if self._loaded:
            return
        advice = "Check the code that runs when the reward's file is imported."
        try:
            if self._connection.poll(LOAD_LIMIT_S):
                failure = self._connection.recv()
            else:
                failure = f"Loading {self._names} took more than {LOAD_LIMIT_S} s. {advice}"
        except (EOFError, OSError):
            failure = f"The process that was loading {self._names} {self._fate()}. {advice}"
        if failure:
            self.kill()
            raise UserError(failure)
        self._loaded, self._at_load = True, self._megabytes()

    def grade(self, request: Any, timeout_s: float, memory_mb: float) -> Grade:
        """Resident memory is watched: a limit on address space would break torch and CUDA."""
        self.wait_until_loaded()
        deadline, most = time.monotonic() + timeout_s, self._at_load + memory_mb
        try:
            self._connection.send(request)
            while not self._connection.poll(min(WEIGH_EVERY_S, timeout_s)):
                if time.monotonic() >= deadline:
                    self.kill()
                    return Grade(error=f"timed out after {timeout_s:g} s", timed_out=True)
                if self._megabytes(children=True) > most:
                    self.kill()
                    return Grade(error=f"took over {memory_mb:g} MiB; see reward.memory_mb")
            grade: Grade = self._connection.recv()
        except (EOFError, OSError):
            return Grade(error=f"the reward's process {self._fate()}")
        if self._megabytes() > most:  # a slow leak: the next response gets a new process
            self.kill()
        return grade

    def kill(self) -> None:
        """End the worker and what it spawned. A thread that waits in `grade` wakes up."""
        if self._guard.returncode is None:  # until it is reaped, no other group can get its id
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
        self._worker.kill()
        self._worker.wait()
        self._guard.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        assert self._guard.stdin is not None
        self._guard.stdin.close()

    def _megabytes(self, children: bool = False) -> float:
        total = 0
        with suppress(psutil.Error):
            worker = psutil.Process(self._worker.pid)
            for process in [worker, *(worker.children(recursive=True) if children else ())]:
                total += process.memory_info().rss
        return total / 2**20

    def _fate(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._worker.wait(1)  # its socket closes a moment before it has an exit code
        self.kill()
        code = self._worker.returncode
        return f"exited with code {code}" if code >= 0 else f"died ({signal.strsignal(-code)})"
