"""Turns each step into metrics, files and console lines, off the loop's thread."""

import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from glassloop.configs.schema import Config
from glassloop.console import Console
from glassloop.errors import UserError
from glassloop.files import replace_text
from glassloop.metrics import display, logbook, sinks, trajectories
from glassloop.metrics.backlog import Backlog
from glassloop.metrics.batch import Values, batch_of, column
from glassloop.metrics.custom import load_measures, measured
from glassloop.metrics.diagnosis.custom import FINDINGS, load_rules
from glassloop.metrics.diagnosis.doctor import Doctor
from glassloop.metrics.families import METRICS
from glassloop.metrics.metric import evaluate
from glassloop.metrics.report.refresher import Refresher
from glassloop.metrics.splits import Categories
from glassloop.metrics.validation import teacher_gaps, validation_metrics
from glassloop.metrics.wandb_sink import WandbSink, wandb_mode
from glassloop.trajectory import ENV_FAILURES, Group

log = logging.getLogger(__name__)

PENDING = 4  # reports that may wait before the loop does, which bounds their memory


class Reporter:
    """Does nothing outside `writing`, which only the first rank enters."""

    def __init__(
        self,
        config: Config,
        folder: Path,
        decoder: trajectories.Decoder,
        categories: Categories,
        console: Console,
    ) -> None:
        self._config, self._folder, self._decoder = config, folder, decoder
        self._categories, self._console = categories, console
        self._thread: ThreadPoolExecutor | None = None
        self._pending: list[Future[None]] = []
        self._backlog = Backlog()
        self._warned: set[str] = set()
        self._wandb: WandbSink | None = None
        self._tensorboard: sinks.TensorBoardSink | None = None
        self._step_ends: list[float] = []
        self._measures = load_measures(config.metrics)
        self._doctor = Doctor(own=load_rules(config.metrics.rules))
        self._report = Refresher(folder, lambda: self._guard("the report"))
        self.critical: list[str] = []  # the rules that have turned critical since this start

    @contextmanager
    def writing(self, first_step: int, resuming: bool = False) -> Iterator[None]:
        if self._categories.warning:
            log.warning(self._categories.warning)
        mode = wandb_mode(self._config.run)
        if mode != "off":
            with self._guard("wandb"):
                self._wandb = WandbSink(self._config, self._folder, mode == "online", resuming)
                mode += f", at {self._wandb.url}" if self._wandb.url else ""
        log.info(f"wandb is {mode}.")
        if self._config.metrics.tensorboard:
            with self._guard("TensorBoard"):
                self._tensorboard = sinks.TensorBoardSink(self._folder / "tensorboard", first_step)
        if first_step:  # what was found before a resume is not announced again
            with self._guard("findings.json"):
                self._doctor.read(logbook.read_rows(self._folder / logbook.NAME))
        failed = True
        try:
            with ThreadPoolExecutor(1, "reporter") as self._thread:
                yield
                self.flush()
                self.check_written()
            failed = False
        finally:
            self._thread = None
            if self._report.close():
                log.info(f"The report is {self._folder / 'report.html'}.")
            with self._guard("TensorBoard"):
                if self._tensorboard:
                    self._tensorboard.close()
            with self._guard("wandb"):
                if self._wandb:
                    self._wandb.close(failed)

    def step(
        self, step: int, groups: list[Group], facts: dict[str, Any], seconds: Mapping[str, float]
    ) -> None:
        """The groups must not change afterwards: they are read on the other thread."""
        self._submit(self._step, step, groups, facts, seconds, time.perf_counter())

    def validation(self, step: int, groups: list[Group], seconds: Mapping[str, float]) -> None:
        self._submit(self._validation, step, groups, seconds)

    def timing(self, step: int, seconds: Mapping[str, float]) -> None:
        self._submit(self._log, step, _timings(seconds))

    def flush(self, keep: int = 0) -> None:
        while len(self._pending) > keep or (self._pending and self._pending[0].done()):
            self._pending.pop(0).result()

    def check_written(self, allowed: int = 0) -> None:
        """Raise if more than so many results still wait for the disk, after a further try."""
        if self._backlog.error and len(self._backlog) > allowed:
            self._submit(self._backlog.write)
            self.flush()
            if len(self._backlog) > allowed:
                raise UserError(
                    f"Cannot write the results to {self._folder}: {self._backlog.error}\n"
                    "Make room, and go on from the newest checkpoint with run.resume=true."
                )

    def _submit(self, job: Callable[..., Any], *args: Any) -> None:
        if self._thread:
            self._pending.append(self._thread.submit(job, *args))
            self.flush(keep=PENDING)

    def _step(
        self,
        step: int,
        groups: list[Group],
        facts: dict[str, Any],
        seconds: Mapping[str, float],
        ended: float,
    ) -> None:
        config, settings, objective = self._config, self._config.metrics, self._config.objective
        cut = objective.distill_estimator == "distribution"
        trained = [group for group in groups if not group.discarded]
        on_policy = groups[0].trajectories[0].on_policy
        graded, hinted = on_policy and self._graded(groups), config.teacher.self_distill
        batch = batch_of(trained, objective, settings.repetition_window, graded, hinted)
        batch.seconds = Values(seconds)
        batch.step = Values(
            facts,
            number=step,
            groups=len(trained),
            samples=batch.size,
            policy_weight=objective.policy_weight,
            top_k=(objective.top_k or 0) * cut if config.teacher.kind else None,
            trained_version=step - 1 if config.rollout.carry_over else None,
            updates=config.train.updates_per_step,
            response_limit=config.rollout.response_limit(),
            on_policy=on_policy if config.teacher.kind else None,
            entropy_weighting=objective.entropy_weighting if hinted else None,
            sampled_tokens=sum(len(t.response_ids) for g in groups for t in g.trajectories),
        )
        if config.rollout.max_refills:
            scores = column([t.grade.score for group in groups for t in group.trajectories])
            batch.step.update(discarded_groups=len(groups) - len(trained), sampled_scores=scores)
        metrics, samples = list(METRICS), [t for group in trained for t in group.trajectories]
        for key, measure in self._measures.items():
            try:
                metrics.append(measured(key, measure, samples))
            except Exception as error:
                self._warn_once(key, f"{key} is left out of step {step}, for {error!r}.")
        row = self._log(step, evaluate(metrics, batch, self._categories, settings.aliases))

        # The pace of the last steps, with any validation and saving between them.
        self._step_ends = [*self._step_ends[-50:], ended]
        pace = np.diff(self._step_ends).mean() if len(self._step_ends) > 1 else seconds["step"]
        left = f"{display.format_duration(pace * (config.train.steps - step))} left"
        log.info(display.format_step(row, config.train.steps, left))
        self._console.progress(step, config.train.steps, left)

        tabled = bool(settings.table_every) and (step == 1 or step % settings.table_every == 0)
        rows = self._keep(step, groups, validation=False, tabled=tabled)
        if settings.print_every and step % settings.print_every == 0:
            log.info(display.format_groups(rows))
        self._explain(step, row)

    def _validation(self, step: int, groups: list[Group], seconds: Mapping[str, float]) -> None:
        found = validation_metrics(groups, self._categories, self._graded(groups))
        found |= teacher_gaps(groups, self._categories, self._config.objective)
        row = self._log(step, found | _timings(seconds))
        log.info(display.format_validation(row))
        self._keep(step, groups, validation=True, tabled=bool(self._config.metrics.table_every))
        self._explain(step, row)

    def _explain(self, step: int, row: Mapping[str, float]) -> None:
        with self._guard("findings.json"):
            for finding in self._doctor.see(step, row):
                level = logging.WARNING if finding.gravity else logging.INFO
                log.log(level, str(finding), extra={"label": ""})  # it names its own severity
                self.critical += [finding.rule] * (finding.severity == "critical")
                with self._guard("wandb"):
                    if self._wandb:
                        self._wandb.alert(finding)
            text = json.dumps(self._doctor.as_json(), indent=1)
            replace_text(self._folder / FINDINGS, text)
        if self._config.metrics.report:
            self._report.ask()

    def _graded(self, groups: list[Group]) -> bool:
        """Without a reward function, only an environment gives scores."""
        scores = (t.grade.score for group in groups for t in group.trajectories)
        return self._config.has_reward or any(score is not None for score in scores)

    def _log(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        row = {"step": step, "format_version": logbook.FORMAT_VERSION, **metrics}
        with self._guard("metrics.jsonl"):
            self._backlog.write(lambda: logbook.append_row(self._folder / logbook.NAME, row))
        for name, sink in (("wandb", self._wandb), ("TensorBoard", self._tensorboard)):
            with self._guard(name):
                if sink:
                    sink.log(row)
        return row

    def _keep(
        self, step: int, groups: Sequence[Group], validation: bool, tabled: bool
    ) -> list[dict[str, Any]]:
        rows = trajectories.trajectory_rows(step, groups, self._decoder)
        path = trajectories.step_path(self._folder, step, validation)
        with self._guard("the trajectory files"):
            self._backlog.write(lambda: trajectories.write_step(path, rows))
        with self._guard("wandb"):
            if self._wandb and tabled:
                self._wandb.log_table(path.parent.name, list(trajectories.READABLE), rows)
        if failure := next((row for row in rows if row["error"]), None):
            what = "An episode" if failure["finish_reason"] in ENV_FAILURES else "The reward"
            self._warn_once(
                what,
                f"{what} failed on row {failure['instance_id']} of {failure['source']}: "
                f"{failure['error']:.500}\nFailures are counted, and saved in {path.parent}.",
            )
        return rows

    @contextmanager
    def _guard(self, sink: str) -> Iterator[None]:
        """A sink that fails must not end days of training. It is tried again at the next row."""
        try:
            yield
        except Exception as error:
            self._warn_once(sink, f"Cannot write to {sink}: {error}. Training goes on.")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning(message)


def _timings(seconds: Mapping[str, float]) -> dict[str, float]:
    return {f"timing_s/{phase}": taken for phase, taken in seconds.items()}
