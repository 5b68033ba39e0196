"""The trainer's one way to report. The work runs on a second thread, so the loop does not wait."""

import json
import logging
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from glassloop.configs.schema import Config
from glassloop.console import Console
from glassloop.errors import UserError
from glassloop.files import DISK_FULL, replace_text
from glassloop.metrics import display, logbook, trajectories, validation
from glassloop.metrics.diagnosis.custom import FINDINGS, load_rules
from glassloop.metrics.diagnosis.doctor import Doctor
from glassloop.metrics.logbook import MetricsRow
from glassloop.metrics.progress import Validations
from glassloop.metrics.report.refresher import Refresher
from glassloop.metrics.sinks.dashboards import Dashboards
from glassloop.metrics.sinks.guard import Guard
from glassloop.metrics.sinks.run_files import RunFiles
from glassloop.metrics.sinks.wandb_sink import WandbSink
from glassloop.metrics.splits import Categories
from glassloop.metrics.training import TrainingMetrics, is_graded
from glassloop.trajectory import Group

log = logging.getLogger(__name__)

# A queued report keeps its samples in memory. So the loop waits once there are more reports than
# this, or more tokens, until the newest report is the only one left.
PENDING, PENDING_TOKENS = 4, 2**21
Seconds = Mapping[str, float]  # by phase


class Reporter:
    """Only the first rank enters `writing`. On the other ranks, every call does nothing."""

    def __init__(
        self,
        config: Config,
        folder: Path,
        decoder: trajectories.Decoder,
        categories: Categories,
        console: Console,
    ) -> None:
        self._config, self._folder, self._decoder = config, folder, decoder
        self._categories, self._guard = categories, Guard()
        self._thread: ThreadPoolExecutor | None = None
        self._pending: list[tuple[Future[None], int]] = []  # each report with its tokens
        self._training = TrainingMetrics(config, categories, self._guard.warn_once)
        self._printer = display.StepPrinter(console, config.train.steps)
        self._files = RunFiles(folder, decoder, self._guard)
        self._dashboards = Dashboards(config, folder, self._guard)
        self._report = Refresher(folder, self._guard)
        self._doctor = Doctor(own=load_rules(config.metrics.rules), folder=folder)
        self.validations = Validations(config.train.keep_best)  # `flush` before you read it.
        self._validating = False  # whether a validation may still be in the queue
        self.critical: list[str] = []  # the rules that turned critical since this process began

    @contextmanager
    def writing(self, first_step: int, resuming: bool = False) -> Iterator[None]:
        if self._categories.warning:
            log.warning(self._categories.warning)
        if first_step:  # Replay the log, so that earlier findings are not announced again.
            with self._guard(FINDINGS):
                self._doctor.read(self._earlier_rows())
        with self._dashboards.opened(first_step, resuming), closing(self._report):
            try:
                with ThreadPoolExecutor(1, "reporter") as self._thread:
                    yield
                    self.flush()
                    self.check_written()
            finally:
                self._thread = None

    def step(
        self, step: int, groups: list[Group], step_stats: dict[str, Any], seconds: Seconds
    ) -> None:
        """The caller must not change the groups afterwards: the second thread reads them."""
        ended = time.perf_counter()
        self._submit(self._step, step, groups, step_stats, seconds, ended, holds=groups)

    def validation(self, step: int, groups: list[Group], seconds: Seconds) -> None:
        self._validating = True
        self._submit(self._validation, step, groups, seconds, holds=groups)

    def best_step(self, among: Container[int]) -> int | None:
        """The one of these steps with the best validation, by `train.keep_best`."""
        if self._validating:
            self.flush()
        self._validating = False
        return self.validations.best_step(among)

    def timing(self, step: int, seconds: Seconds) -> None:
        self._submit(self._log, step, _timings(seconds))

    def flush(self, keep: int = 0) -> None:
        """Wait until at most `keep` reports are queued, and raise the error of any that failed."""
        while len(self._pending) > keep or (self._pending and self._pending[0][0].done()):
            self._pending.pop(0)[0].result()

    def check_written(self, allowed: int = 0) -> None:
        """Retry the writes that the disk refused, and raise if more than `allowed` remain."""
        if self._files.error and len(self._files.backlog) > allowed:
            self._submit(self._files.write)
            self.flush()
            if len(self._files.backlog) > allowed:
                fix = "Make room" if self._files.error.errno in DISK_FULL else "Correct that"
                raise UserError(
                    f"Cannot write the results to {self._folder}: {self._files.error}\n"
                    f"{fix}, and resume from the newest checkpoint with run.resume=true."
                )

    def _earlier_rows(self) -> Iterator[MetricsRow]:
        for row in logbook.read_rows(self._folder / logbook.NAME):
            if logbook.is_validation(row):
                self.validations.add(row, replayed=True)
            yield row

    def _submit(self, job: Callable[..., Any], *args: Any, holds: Sequence[Group] = ()) -> None:
        if self._thread:
            tokens = sum(len(t.loss_mask) for group in holds for t in group.trajectories)
            self._pending.append((self._thread.submit(job, *args), tokens))
            queued = sum(size for report, size in self._pending if not report.done())
            self.flush(keep=1 if tokens and queued > PENDING_TOKENS else PENDING)

    def _step(
        self, step: int, groups: list[Group], stats: dict[str, Any], seconds: Seconds, ended: float
    ) -> None:
        row = self._log(step, self._training.measure(step, groups, stats, seconds))
        self._printer.show(row, groups, ended, seconds["step"])
        self._save(step, groups, held_out=False)
        if (every := self._config.metrics.print_every) and step % every == 0:
            rows = trajectories.trajectory_rows(step, groups, self._decoder)
            for text in display.format_each_group(rows):
                log.info(text)
        self._explain(step, row)

    def _validation(self, step: int, groups: list[Group], seconds: Seconds) -> None:
        config, graded = self._config, is_graded(groups, self._config.has_reward)
        limit, wanted = config.metrics.max_validation_splits, config.train.keep_best
        found = validation.validate(
            groups, self._categories, config.objective, graded, limit, wanted, _timings(seconds)
        )
        if found.warning:
            self._guard.warn_once("validation's splits", found.warning)
        row = self._log(step, found.metrics, best_of=found.accuracies)
        self.validations.add(row)
        log.info(display.format_validation(step, found))
        self._save(step, groups, held_out=True)
        self._explain(step, row)

    def _log(self, step: int, metrics: MetricsRow, best_of: Sequence[str] = ()) -> MetricsRow:
        row = {"step": step, "format_version": logbook.FORMAT_VERSION, **metrics}
        self._files.log(row)
        self._dashboards.log(row, best_of)
        return row

    def _save(self, step: int, groups: list[Group], held_out: bool) -> None:
        path = trajectories.step_path(self._folder, step, held_out)
        self._files.save_trajectories(path, step, groups)
        every = self._config.metrics.table_every
        if every and (held_out or step == 1 or step % every == 0):
            rows = trajectories.trajectory_rows(step, groups, self._decoder)
            self._dashboards.to_wandb(WandbSink.log_table, path.parent.name, step, rows)

    def _explain(self, step: int, row: MetricsRow) -> None:
        """Announce each new finding, and keep findings.json and the report current."""
        with self._guard(FINDINGS):
            for finding in self._doctor.see(step, row):
                gravity = finding.gravity if finding.passed is None else 0
                level = logging.WARNING if gravity else logging.INFO
                log.log(level, finding.news, extra={"label": ""})  # the text names the severity
                if finding.severity == "critical" and finding.passed is None:
                    self.critical.append(finding.rule)
                self._dashboards.to_wandb(WandbSink.alert, finding)
            replace_text(self._folder / FINDINGS, json.dumps(self._doctor.as_json(), indent=1))
        if self._config.metrics.report:
            self._report.ask()


def _timings(seconds: Seconds) -> dict[str, float]:
    return {f"timing_s/{phase}": taken for phase, taken in seconds.items()}
