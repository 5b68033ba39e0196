"""Tracks the last completed step and saves it: on schedule, or when a signal or fault comes."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from glassloop import signals
from glassloop.clock import Clock
from glassloop.errors import Halt, UserError
from glassloop.metrics.reporter import Reporter
from glassloop.rollout.collect import Rollout
from glassloop.rollout.engines.vllm_client import ServerError
from glassloop.signals import Signalled
from glassloop.trainer.checkpoint import store
from glassloop.trainer.checkpoint.folder import (
    TEMPORARY,
    link_best,
    prune_checkpoints,
    saved_steps,
    temporary_steps,
)
from glassloop.trainer.checkpoint.model_card import model_card
from glassloop.trainer.checkpoint.resume import Start
from glassloop.trainer.update import Updater

log = logging.getLogger(__name__)

UNWRITTEN = 20  # The run ends once more files and lines than this are waiting for a full disk.


class Checkpointer:
    def __init__(
        self, folder: Path, start: Start, updater: Updater, rollout: Rollout, reporter: Reporter
    ) -> None:
        self.folder, self._rollout, self._reporter = folder, rollout, reporter
        self._policy, self._teacher, self._config = updater.policy, updater.teacher, updater.config
        self._cluster, self._resuming = updater.policy.cluster, start.resuming
        self.state = start.fixing(self._policy.fixed).state
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._best: int | None = None  # the step of the best validation, with train.keep_best
        if start.checkpoint:
            self._restore_rollout(start.checkpoint)
            if start.checkpoint.parent.resolve() == (folder / "checkpoints").resolve():
                self._saved_step = self.state.step
        self._open_groups = rollout.scheduler.snapshot()

    def mark_step(self, step: int, stats: dict[str, Any]) -> None:
        """The state is copied now, since a signal may come in the middle of the next step."""
        order, self._open_groups = self._rollout.order, self._rollout.scheduler.snapshot()
        self._rollout.curriculum.complete_step()
        nonfinite = self.state.nonfinite + bool(stats["nonfinite_updates"])
        self.state = replace(
            self.state,
            step=step,
            data_position=order.position,
            carried=[*(group.row for group in self._open_groups.values()), *order.returned],
            nonfinite=0 if stats["grad_norm"] else nonfinite,
            validated=False,
        )

    def mark_step_complete(self) -> None:
        self.state = replace(self.state, validated=True)
        if self._config.train.keep_best:
            self._keep_best()

    def halt_if_needed(self) -> None:
        self._cluster.gather_or_raise(lambda: self._reporter.check_written(UNWRITTEN))
        self._cluster.gather_or_raise(signals.check)
        if self.state.nonfinite >= self._config.train.max_nonfinite_steps:
            raise Halt(
                f"The gradient was not finite for {self.state.nonfinite} steps in a row, which "
                "changed no weight. Look for huge rewards, lower train.lr, or go back to an "
                "earlier checkpoint. train.max_nonfinite_steps sets the number."
            )
        if self._config.run.stop_on_critical:
            self._reporter.flush()
            if rules := self._cluster.gather(self._reporter.critical)[0]:
                raise Halt(
                    f"run.stop_on_critical stopped the run, for {' and '.join(rules)}. "
                    f"`glassloop diagnose {self.folder}` says what to change."
                )

    def save_if_overdue(self) -> None:
        minutes, passed = self._config.train.save_every_minutes, time.monotonic() - self._saved_at
        if minutes and self._cluster.gather(passed >= 60 * minutes)[0]:
            self._save_temporary()

    def save(self, prune: bool = True, temporary: bool = False) -> None:
        if self.state.step == self._saved_step:
            if self._cluster.rank == 0 and not temporary:
                mark = store.checkpoint_path(self.folder, self.state.step) / TEMPORARY
                mark.unlink(missing_ok=True)
            return
        # A checkpoint must never be ahead of the metrics on the disk.
        self._reporter.flush()
        self._cluster.gather_or_raise(self._reporter.check_written)
        clock = Clock(self._cluster)
        with clock("save_checkpoint"):
            rollouts = self._rollout.scheduler.as_json(self._open_groups)
            rest = self.state, self.folder, rollouts, self._rollout.curriculum.histories
            store.save_checkpoint(self._policy, self._teacher, *rest, temporary)
            if prune:
                self._prune(only_temporary=temporary)
        self._saved_step, self._saved_at = self.state.step, time.monotonic()
        self._reporter.timing(self.state.step, clock.seconds)

    @contextmanager
    def saving_at_the_end(self) -> Iterator[None]:
        """Save the trained model after the block. If it halts, save the last completed step."""
        try:
            yield
        except Halt as halt:
            if not isinstance(halt, Signalled):  # The save may need what the episodes have used up.
                self._rollout.scheduler.close()
            self.save(prune=isinstance(halt, Signalled))  # After a fault, keep older checkpoints.
            note = (
                f"Step {self.state.step} is saved. The same command goes on from it, with "
                f"run.dir={self.folder} run.resume=true."
            )
            if isinstance(halt, Signalled):
                log.info(note)
                raise halt.as_exit() from None
            if isinstance(halt, ServerError):
                note += " teacher.retry_for_s sets the wait for a server."
            raise UserError(f"{halt}\n{note}") from None
        if self._config.train.save_every or self._resuming:
            self.save()
        elif self._cluster.gather(temporary_steps(self.folder))[0]:
            self._save_temporary()  # Resuming from an earlier one would train the last steps again.
        if self._policy.adapted:
            store.save_model(self._policy, self.folder / "adapter", masters=True)
        self._reporter.flush()
        results = self._reporter.validations.results()
        store.save_model(
            self._policy, self.folder / "model", card=model_card(self._config, results)
        )
        self._prune(only_temporary=True)  # One is left if the last step could not be saved.
        for result in results:
            log.info(str(result))
        if self._best:
            log.info(f"The best checkpoint is {store.checkpoint_path(self.folder, self._best)}.")
        log.info(f"The trained model is in {self.folder / 'model'}.")

    def _save_temporary(self) -> None:
        """The user has not asked for this checkpoint, so its failure does not end the run."""
        self._reporter.flush()  # The reporter's own errors must still end the run.
        try:
            store.check_spare_room(self._policy, self.folder)
            self.save(temporary=True)
            log.info(f"Step {self.state.step} is saved in a temporary checkpoint.")
        except UserError as error:
            self._saved_at = time.monotonic()
            log.warning(
                f"Step {self.state.step} gets no temporary checkpoint, and the run goes on. "
                f"train.save_every_minutes=0 stops these attempts. The cause: {error}"
            )

    def _keep_best(self) -> None:
        """A resumed run may have a better step in its log, whose weights were not kept."""
        step, before = self.state.step, self._best
        (self._best, *_) = self._cluster.gather_or_raise(
            lambda: self._reporter.best_step({step, *saved_steps(self.folder)})
        )
        if is_new := self._best == step != self._saved_step:
            self.save(prune=False)
        if self._best and self._best != before and self._cluster.rank == 0:
            link_best(self.folder, self._best, self._config.train.save_every)
        if is_new:
            self._prune()

    def _prune(self, only_temporary: bool = False) -> None:
        if self._cluster.rank == 0:
            keep = None if only_temporary else self._config.train.keep_checkpoints
            prune_checkpoints(self.folder, keep, self.state.step, self._best)

    def _restore_rollout(self, checkpoint: Path) -> None:
        rollout, stored = self._rollout, store.read_json(checkpoint / store.ROLLOUTS) or []
        rollout.curriculum.restore(store.read_json(checkpoint / store.HISTORIES) or {})
        rollout.order.position = self.state.data_position
        rollout.order.returned = list(self.state.carried)
        rollout.version = self.state.step if self._config.rollout.sync_weights else 0
        # If the settings now leave no room or time for these groups, their rows are sampled afresh.
        settings = self._config.rollout
        ages = [
            self.state.step + place // settings.prompts_per_step - group["version"]
            for place, group in enumerate(stored)
        ]
        if len(stored) <= settings.spare_groups and max(ages, default=0) <= settings.max_staleness:
            rollout.scheduler.restore(stored, rollout.order.take(len(stored)))
