"""Writes metrics.jsonl and the trajectories. Writes that the disk refuses wait for a retry."""

import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path

from glassloop.metrics import logbook, trajectories
from glassloop.metrics.sinks.guard import Guard
from glassloop.trajectory import Group

log = logging.getLogger(__name__)


class RunFiles:
    def __init__(self, folder: Path, decoder: trajectories.Decoder, guard: Guard) -> None:
        self._folder, self._decoder, self._guard = folder, decoder, guard
        self.backlog: deque[Callable[[], None]] = deque()  # oldest first
        self.error: OSError | None = None  # why the oldest write is still waiting

    def log(self, row: logbook.MetricsRow) -> None:
        with self._guard(logbook.NAME):
            self.write(lambda: logbook.append_row(self._folder / logbook.NAME, row))

    def save_trajectories(self, path: Path, step: int, groups: list[Group]) -> None:
        with self._guard("the trajectory files"):
            self.write(lambda: trajectories.write_step(path, step, groups, self._decoder))
        failures = ((g.problem, t) for g in groups for t in g.trajectories if t.grade.error)
        if failure := next(failures, None):
            problem, sample = failure
            what = "An episode" if sample.env_failed else "The reward"
            self._guard.warn_once(
                what,
                f"{what} failed on row {problem.instance_id} of {problem.source}: "
                f"{sample.grade.error:.500}\nFailures are counted, and saved in {path.parent}.",
            )

    def write(self, *writes: Callable[[], None]) -> None:
        """Retry the backlog and then make these writes, until one fails."""
        self.backlog.extend(writes)
        while self.backlog:
            write = self.backlog.popleft()
            try:
                write()
            except OSError as error:
                self.backlog.appendleft(write)
                if not self.error:
                    log.warning(f"Cannot write the results: {error}. They are kept for now.")
                self.error = error
                return
        self.error = None
