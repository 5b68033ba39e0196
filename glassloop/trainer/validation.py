"""Validation: the held-out prompts are sampled, graded and compared with any teacher."""

from glassloop import signals
from glassloop.clock import Clock
from glassloop.distributed import join_cluster
from glassloop.metrics.reporter import Reporter
from glassloop.rollout.collect import Rollout
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.teachers.base import Teacher
from glassloop.trainer.update import Updater, split_into_minibatches, store_tokens
from glassloop.trajectory import Group

PART = 16  # A signal is noticed after about so many micro-batches of each rank.


def validate(rollout: Rollout, updater: Updater | None, reporter: Reporter, step: int) -> None:
    clock = Clock(join_cluster())
    with clock("testing"):
        groups = rollout.validation_batch(step)
        if not groups:
            return
        # Held-out prompts have no hints, and without one such a teacher has nothing to add.
        if updater and updater.teacher and not updater.teacher.uses_hints:
            with rollout.asleep(updater.policy.model, updater.policy.weights()):
                compare_with_teacher(updater.policy, updater.teacher, groups)
    reporter.validation(step, groups, clock.seconds)


def compare_with_teacher(policy: Policy, teacher: Teacher, groups: list[Group]) -> None:
    """Fill in each trajectory's `tokens`, and train nothing."""
    teacher.prepare(groups)
    tokens = sum(len(g.prompt_ids) + len(t.response_ids) for g in groups for t in g.trajectories)
    room = PART * policy.config.train.micro_batch_tokens * policy.cluster.size
    for samples in split_into_minibatches(groups, min(tokens // room + 1, len(groups))):
        policy.cluster.gather_or_raise(signals.check)
        store_tokens(policy.forward(samples, teacher=teacher))
    teacher.after_step(policy.model, updated=False)
