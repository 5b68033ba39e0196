"""Keeps a running run's report fresh, on a thread of its own."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from threading import Thread

from glassloop.metrics.report.page import write_report

LEAST_WAIT_S = 30
SHARE = 0.01  # of the time, at most: a long run's report takes longer, and so is built less often


class Refresher:
    def __init__(self, folder: Path, guard: Callable[[], AbstractContextManager[None]]) -> None:
        self._folder, self._guard = folder, guard
        self._thread: Thread | None = None
        self._due, self._written = 0.0, False

    def ask(self) -> None:
        if time.monotonic() >= self._due and not (self._thread and self._thread.is_alive()):
            self._thread = Thread(target=self._write, name="report")
            self._thread.start()

    def close(self) -> bool:
        """Bring it up to date if it was ever asked for, and say whether that worked."""
        if self._thread:
            self._thread.join()
            self._write()
        return self._written

    def _write(self) -> None:
        started, self._written = time.monotonic(), False
        with self._guard():
            write_report([self._folder])
            self._written = True
        self._due = started + max(LEAST_WAIT_S, (time.monotonic() - started) / SHARE)
