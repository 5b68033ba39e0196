"""The training loop. GRPO and distillation take the same steps, and differ only in the loss."""

from dataclasses import dataclass
from typing import Any

from glassloop.advantages import assign_advantages
from glassloop.clock import Clock
from glassloop.configs.schema import Config
from glassloop.metrics.reporter import Reporter
from glassloop.rollout.collect import Rollout
from glassloop.trainer.checkpoint.checkpointer import Checkpointer
from glassloop.trainer.perf import machine_stats, profiled
from glassloop.trainer.update import Updater
from glassloop.trainer.validation import validate
from glassloop.trajectory import Group


@dataclass(frozen=True)
class Trainer:
    """Every rank runs this loop, with the same groups."""

    config: Config
    rollout: Rollout
    updater: Updater
    reporter: Reporter
    checkpointer: Checkpointer

    def train(self) -> None:
        settings, checkpointer, policy = self.config.train, self.checkpointer, self.updater.policy
        start = checkpointer.state
        if not start.validated:
            self._validate(start.step)
        checkpointer.mark_step_complete()

        for step in range(start.step + 1, settings.steps + 1):
            clock, last = Clock(policy.cluster), step == settings.steps
            with profiled(step, settings, checkpointer.folder, clock), clock("step"):
                groups, stats = self.step(step, clock)
            stats |= self.rollout.stats() | machine_stats(policy.cluster, policy.model.dtype)
            self.reporter.step(step, groups, stats, clock.seconds)
            checkpointer.mark_step(step, stats)
            del groups  # Their memory is free again as soon as they have been reported.

            if last or _is_due(step, settings.eval_every):
                self._validate(step)
            checkpointer.mark_step_complete()
            if not last:
                checkpointer.halt_if_needed()  # for a signal, a full disk or a failing run
            if _is_due(step, settings.save_every):
                checkpointer.save()
            elif not last:
                checkpointer.save_if_overdue()

    def step(self, step: int, clock: Clock) -> tuple[list[Group], dict[str, Any]]:
        policy, teacher = self.updater.policy, self.updater.teacher

        # 1. Sample a group of responses for each prompt, and grade them.
        groups = self.rollout.next_batch(step, clock)

        # 2. Compare each response's reward with the others in its group.
        with clock("adv"):
            for group in groups:
                assign_advantages(group, self.config)

        # 3. A local teacher moves to the device and gets any hints. A served one is waited for.
        if teacher:
            with clock("teacher"):
                teacher.prepare(groups)

        # 4. Minimise the loss. The teacher scores each micro-batch just before the student does.
        stats = self.updater.update([group for group in groups if not group.discarded], step, clock)

        # 5. The teacher may leave the device. In self-distillation it moves towards the student.
        if teacher:
            with clock("teacher"):
                teacher.after_step(policy.model, updated=stats["grad_norm"] is not None)
            stats |= teacher.stats()

        # 6. The next batch is sampled with the new weights.
        self.rollout.update_weights(policy.model, policy.weights(), step, clock)
        return groups, stats

    def _validate(self, step: int) -> None:
        validate(self.rollout, self.updater, self.reporter, step)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
