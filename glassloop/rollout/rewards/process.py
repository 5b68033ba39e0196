"""The trainer's handle on a reward worker: it sends requests, and kills a worker that is late."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import psutil

from glassloop.errors import UserError
from glassloop.rollout.sandbox import Sandbox
from glassloop.rollout.sandbox.guard import GuardedProcess
from glassloop.trajectory import Grade

WORKER = "glassloop.rollout.rewards.worker"
LOAD_LIMIT_S = 600
MEMORY_CHECK_S = 0.1


class RewardProcess:
    def __init__(
        self, names: list[str], sandbox: Sandbox | None, search_path: list[str], **options: Any
    ) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self.worker = GuardedProcess(
                [sys.executable, "-P", "-u", "-m", WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a reward prints goes to stderr
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that Ctrl-C does not reach it
                **options,
            )
        self._connection.send((names, sandbox, search_path))
        self._names = ", ".join(names)
        self._loaded_mb: float | None = None  # the worker's memory once it has loaded the rewards

    def wait_until_loaded(self) -> None:
        if self._loaded_mb is not None:
            return
        advice = "Check the code that runs when the reward's file is imported."
        try:
            if self._connection.poll(LOAD_LIMIT_S):
                failure = self._connection.recv()
            else:
                failure = f"Loading {self._names} took more than {LOAD_LIMIT_S} s. {advice}"
        except (EOFError, OSError):
            failure = f"The process that was loading {self._names} {self._exit_reason()}. {advice}"
        if failure:
            self.worker.kill()
            raise UserError(failure)
        self._loaded_mb = self._megabytes()

    def grade(self, request: Any, timeout_s: float, memory_mb: float, spent_s: float = 0) -> Grade:
        """It watches resident memory, since a limit on address space would break torch and CUDA."""
        self.wait_until_loaded()
        deadline = time.monotonic() + timeout_s - spent_s
        max_mb = (self._loaded_mb or 0) + memory_mb
        try:
            self._connection.send(request)
            while not self._connection.poll(min(MEMORY_CHECK_S, timeout_s)):
                if time.monotonic() >= deadline:
                    self.worker.kill()
                    return Grade(error=f"timed out after {timeout_s:g} s", timed_out=True)
                if self._megabytes(children=True) > max_mb:
                    self.worker.kill()
                    return Grade(error=f"took over {memory_mb:g} MiB; see reward.memory_mb")
            grade: Grade = self._connection.recv()
        except (EOFError, OSError):
            return Grade(error=f"the reward's process {self._exit_reason()}")
        if self._megabytes() > max_mb:  # the reward leaks, so the next response gets a new worker
            self.worker.kill()
        return grade

    def close(self) -> None:
        self.worker.kill()
        self._connection.close()

    def _megabytes(self, children: bool = False) -> float:
        total = 0
        with suppress(psutil.Error):
            worker = psutil.Process(self.worker.pid)
            for process in [worker, *(worker.children(recursive=True) if children else ())]:
                total += process.memory_info().rss
        return total / 2**20

    def _exit_reason(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.worker.wait(1)  # its socket closes a moment before it has an exit code
        self.worker.kill()
        code = self.worker.returncode
        return f"exited with code {code}" if code >= 0 else f"died ({signal.strsignal(-code)})"
