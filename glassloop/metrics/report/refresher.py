"""Rebuilds the report from time to time during training, on a thread of its own."""

import logging
import time
from pathlib import Path
from threading import Thread

from glassloop.metrics.report.page import write_report
from glassloop.metrics.sinks.guard import Guard

log = logging.getLogger(__name__)

LEAST_WAIT_S = 30
SHARE = 0.01  # The most of the run's time to spend on it. A slow report is built less often.


class Refresher:
    def __init__(self, folder: Path, guard: Guard) -> None:
        self._folder, self._guard = folder, guard
        self._thread: Thread | None = None
        self._due = 0.0

    def ask(self) -> None:
        if time.monotonic() >= self._due and not (self._thread and self._thread.is_alive()):
            self._thread = Thread(target=self._write, name="report")
            self._thread.start()

    def close(self) -> None:
        """Build the report one last time, unless it was never asked for."""
        if self._thread:
            self._thread.join()
            self._write(announce=True)

    def _write(self, announce: bool = False) -> None:
        started = time.monotonic()
        with self._guard("the report"):
            path = write_report([self._folder])
            if announce:
                log.info(f"The report is {path}.")
        self._due = started + max(LEAST_WAIT_S, (time.monotonic() - started) / SHARE)
