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
from glassloop.rollout.rewards.forms import Call, Form
from glassloop.rollout.rewards.grades import late
from glassloop.rollout.rewards.workers.main import Setup
from glassloop.rollout.sandbox.guard import GuardedProcess
from glassloop.trajectory import Grade

WORKER = "glassloop.rollout.rewards.workers.main"
LOAD_LIMIT_S = 600
MEMORY_CHECK_S = 0.1


class RewardProcess:
    def __init__(self, setup: Setup, **options: Any) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.worker = GuardedProcess(
                [sys.executable, "-P", "-u", "-m", WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a reward prints goes to stderr
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that Ctrl-C does not reach it
                **options,
            )
        self.connection.send(setup)
        self._names = ", ".join(setup.names)
        self._forms: dict[str, Form] | None = None
        self._loaded_mb = 0.0  # the worker's memory once it has loaded the rewards

    def wait_until_loaded(self) -> dict[str, Form]:
        if self._forms is not None:
            return self._forms
        advice = "Check the code that runs when the reward's file is imported."
        try:
            if self.connection.poll(LOAD_LIMIT_S):
                reply = self.connection.recv()
            else:
                reply = f"Loading {self._names} took more than {LOAD_LIMIT_S} s. {advice}"
        except (EOFError, OSError):
            reply = f"The process that was loading {self._names} {self._exit_reason()}. {advice}"
        if isinstance(reply, str):
            self.worker.kill()
            raise UserError(reply)
        self._forms, self._loaded_mb = reply, self._megabytes()
        return self._forms

    def grade(
        self, call: Call, timeout_s: float, memory_mb: float, spent_s: float = 0
    ) -> list[Grade]:
        deadline, count = time.monotonic() + timeout_s - spent_s, len(call.responses)
        try:
            self.connection.send(call)
            while not self.connection.poll(min(MEMORY_CHECK_S, timeout_s)):
                if time.monotonic() >= deadline:
                    self.worker.kill()
                    return [late(timeout_s)] * count
                if self.has_grown_by(memory_mb, children=True):
                    self.worker.kill()
                    error = f"took over {memory_mb:g} MiB; see reward.memory_mb"
                    return [Grade(error=error)] * count
            grades: list[Grade] = self.connection.recv()
        except (EOFError, OSError):
            return [Grade(error=f"ended its process, which {self._exit_reason()}")] * count
        if self.has_grown_by(memory_mb):  # The reward leaks, so the next call gets a new worker.
            self.worker.kill()
        return grades

    def has_grown_by(self, memory_mb: float, children: bool = False) -> bool:
        """It watches resident memory, since a limit on address space would break torch and CUDA."""
        return self._megabytes(children) > self._loaded_mb + memory_mb

    def close(self) -> None:
        self.worker.kill()
        self.connection.close()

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
