"""One step's update: reference and old log-probs, and then an optimizer step for each minibatch.

Every rank holds all the samples and makes the same calls. `forward` and `forward_backward` share
the work out over the ranks, and give the first rank the whole result. They are in model/runner.py.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from typing import Any

import numpy as np

from glassloop.clock import Clock
from glassloop.configs.schema import TrainConfig
from glassloop.trainer.gradient_check import with_safe_shortcuts
from glassloop.trainer.loss import MinibatchLoss, loss_terms
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.model.runner import ForwardOutput
from glassloop.trainer.step_advantage import assign_step_advantages, step_estimator
from glassloop.trainer.teachers.base import Teacher
from glassloop.trainer.update_stats import UpdateStats
from glassloop.trajectory import Group, Sample

log = logging.getLogger(__name__)

Columns = dict[str, np.ndarray]  # per-token values, by name


class Updater:
    def __init__(self, policy: Policy, teacher: Teacher | None) -> None:
        self.policy, self.teacher, self.config = policy, teacher, policy.config
        terms = loss_terms(self.config.objective)
        self.terms = with_safe_shortcuts(terms, self.config, policy.cluster)
        self.estimator = step_estimator(self.config)

    def update(self, groups: Sequence[Group], step: int, clock: Clock) -> dict[str, Any]:
        """Train on the groups, fill in each trajectory's `tokens`, and return the step's stats."""
        minibatches = split_into_minibatches(groups, self.config.train.updates_per_step)
        samples = [s for minibatch in minibatches for s in minibatch if not s.sft_only]
        on_policy = groups[0].trajectories[0].on_policy
        stats = UpdateStats(self.policy, groups, samples, clock)

        # The KL estimators hold only for tokens that the student sampled.
        if self.policy.reference and on_policy:
            with clock("ref"):
                output = self.policy.reference.forward(samples)
            for tokens, values in by_episode(output):
                tokens["ref_logprobs"] = values["logprobs"]

        # The first minibatch is trained with the old weights, so it needs no pass of its own here,
        # unless a user's estimator is to read the log-probs first.
        estimator = self.estimator if on_policy else None
        first = set() if estimator else set(minibatches[0])
        if scored := [sample for sample in samples if sample not in first]:
            with clock("old_log_prob"):
                output = self.policy.forward(scored, teacher=self.teacher if estimator else None)
            store_tokens(output)
            stats.add_pass(output)
        if estimator:
            with clock("adv"):
                assign_step_advantages(estimator, groups, self.policy.cluster)

        lr = learning_rate(step, self.config.train)
        for minibatch in minibatches:
            self._train_on(minibatch, lr, stats, clock)
        return stats.summary(lr)

    def _train_on(self, samples: list[Sample], lr: float, stats: UpdateStats, clock: Clock) -> None:
        policy, optimizer, teacher = self.policy, self.policy.optimizer, self.teacher
        with_teacher = [s for s in samples if teacher and not s.sft_only and teacher.teacher_for(s)]
        teacher_entropy = None
        if teacher and self.config.objective.entropy_weighting:
            with clock("teacher"):
                teacher_entropy = teacher.entropies(with_teacher)
        loss = MinibatchLoss(self.terms, self.config, samples, with_teacher, teacher_entropy)

        # Samples with no gradient get only a forward pass, for the metrics.
        if skipped := [sample for sample in samples if not loss.has_gradient(sample)]:
            with clock("old_log_prob"):
                output = policy.forward(skipped, loss, teacher)
            store_tokens(output)
            stats.add_pass(output)
        trained = [sample for sample in samples if loss.has_gradient(sample)]
        if not trained:  # An optimizer step would still move the weights, by momentum and decay.
            stats.add_skipped_update()
            return

        with clock("update_actor"):
            while True:
                output = policy.forward_backward(trained, loss, teacher)
                grad_norm = optimizer.step(lr)  # This clips the gradient and applies AdamW.
                # After an overflow in float16, the same samples are tried at a lower loss scale.
                if grad_norm is not None or not optimizer.lower_scale(output.losses["loss"]):
                    break
        if grad_norm is None:
            log.warning("The gradient was not finite, so this update was skipped.")
        store_tokens(output)
        stats.add_update(output, grad_norm)


def split_into_minibatches(groups: Sequence[Group], parts: int) -> list[list[Sample]]:
    """A group stays whole. An episode that failed before its first token is left out."""
    indices, minibatches = count(), []
    last_indices = count(sum(group.num_segments for group in groups))
    for numbers in np.array_split(np.arange(len(groups)), parts):
        own = [groups[number] for number in numbers]
        samples = [sample for group in own for sample in samples_of(group, indices)]
        samples += [
            Sample(next(last_indices), group.group_id, group.prompt_ids, t.response_ids, t, True)
            for group in own
            if (t := group.demonstration)
        ]
        minibatches.append([sample for sample in samples if len(sample.response_ids)])
    return minibatches


def samples_of(group: Group, indices: Iterator[int]) -> list[Sample]:
    """The first segments come first, since neighbours with the same prompt can share it."""
    samples = [
        Sample(next(indices), group.group_id, prompt, t.response_ids[span], t, False, number, span)
        for t in group.trajectories
        for number, (prompt, span) in enumerate(group.segments_of(t))
    ]
    return sorted(samples, key=lambda sample: sample.segment)


def store_tokens(output: ForwardOutput) -> None:
    """Keep a pass's per-token values. A sample's first pass in a step gives its old log-probs."""
    for tokens, values in by_episode(output):
        tokens.setdefault("old_logprobs", values["logprobs"])
        tokens.setdefault("entropy", values["entropy"])
        tokens |= {name: array for name, array in values.items() if name != "entropy"}


def by_episode(output: ForwardOutput) -> Iterator[tuple[Columns, Columns]]:
    """Each trajectory's `tokens`, and the pass's values for it. A pass has all of its segments."""
    in_order = sorted(output.tokens, key=lambda sample: sample.index)
    for _, (first, *others) in groupby(in_order, key=lambda sample: id(sample.trajectory)):
        parts = [output.tokens[sample] for sample in (first, *others)]
        yield first.trajectory.tokens, {n: np.concatenate([p[n] for p in parts]) for n in parts[0]}


def learning_rate(step: int, config: TrainConfig) -> float:
    """Steps count from 1. Neither the first step nor the last has a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - config.warmup_steps - 1) / (config.steps - config.warmup_steps)
    share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * share[config.schedule])
