"""One step's updates to the policy: which passes run, on which samples, with what loss."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from glassloop.clock import Clock
from glassloop.trainer.divergence import Comparison
from glassloop.trainer.minibatch import Minibatch
from glassloop.trainer.model.packing import Sample
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.model.rounding import rounding_differently
from glassloop.trainer.model.runner import ForwardOutput
from glassloop.trainer.schedule import learning_rate
from glassloop.trainer.teachers.ema import EmaTeacher
from glassloop.trainer.teachers.local import LocalTeacher
from glassloop.trajectory import TEACHER_COLUMNS, Group, Trajectory

log = logging.getLogger(__name__)

NOISE_TOKENS = 48  # the fewest on which a step measures its rounding noise


def update(policy: Policy, groups: Sequence[Group], step: int, clock: Clock) -> dict[str, Any]:
    """Train on the groups, fill in each trajectory's `tokens`, and return what was measured."""
    return _Step(policy, groups, clock).run(learning_rate(step, policy.config.train))


def compare_with_teacher(policy: Policy, groups: Sequence[Group]) -> None:
    """Fill in each trajectory's `tokens`, and train nothing."""
    step = _Step(policy, groups, Clock(policy.cluster))
    with step.teacher_at_hand():
        step.score(step.samples, None, learn=False, compare=True)


class _Step:
    """The passes of one step. Every rank holds all its samples and decides alike."""

    def __init__(self, policy: Policy, groups: Sequence[Group], clock: Clock) -> None:
        self.policy, self.config, self.clock = policy, policy.config, clock
        self.trajectories: list[Trajectory] = []
        self.minibatches: list[list[Sample]] = []
        for numbers in np.array_split(np.arange(len(groups)), self.config.train.updates_per_step):
            self.minibatches.append([])
            for group in (groups[number] for number in numbers):
                for t in group.trajectories:
                    ids = group.prompt_of(t), t.response_ids, t.hint.prompt_ids if t.hint else None
                    if len(t.response_ids):  # an episode can fail before its first turn
                        sample = Sample(len(self.trajectories), group.group_id, *ids, t.opinion)
                        self.minibatches[-1].append(sample)
                    self.trajectories.append(t)
        self.samples = [sample for minibatch in self.minibatches for sample in minibatch]
        kind = self.config.teacher.kind
        self.taught = {
            s.index for s in self.samples if kind and (kind != "self" or s.hint_ids is not None)
        }
        self.ranks = np.zeros(len(self.trajectories), int)
        self.totals: Counter[str] = Counter(skipped_updates=0, nonfinite_updates=0)
        self.grad_norms: list[float] = []

    def run(self, lr: float) -> dict[str, Any]:
        policy, updates = self.policy, len(self.minibatches)
        losses = Counter({"distill_loss": 0} if self.config.objective.distill_weight else {})
        rerounded = self._rerounded()
        with self.teacher_at_hand():
            # The estimators of the KL hold only for tokens that the student sampled.
            if policy.reference is not None and self.trajectories[0].on_policy:
                with self.clock("ref"):
                    scores = policy.passes.run(policy.reference, self.samples)
                for index, found in scores.tokens.items():
                    self.trajectories[index].tokens["ref_logprobs"] = found["logprobs"]
            # The first minibatch needs no such pass: its `old` is its `cur`, detached.
            self.score(self.samples[len(self.minibatches[0]) :], None, learn=False, compare=False)
            for minibatch in self.minibatches:
                losses.update(self._update(minibatch, lr))
        if isinstance(policy.teacher, EmaTeacher) and self.grad_norms:
            with self.clock("teacher"):
                policy.teacher.follow(policy.model)
        return {
            **self.totals,
            **{name: total / updates for name, total in losses.items()},
            "grad_norm": np.mean(self.grad_norms) if self.grad_norms else None,
            "update_kl": self._update_kl(),
            "rounding_noise": self._rounding_noise(rerounded),
            "update_survival": policy.survival.measure(),
            "loss_scale": policy.zero.loss_scale if policy.zero.scales_loss else None,
            "lr": [lr] * policy.zero.parameter_groups,
            "ranks": self.ranks,
        }

    def teacher_at_hand(self) -> ExitStack:
        stack = ExitStack()
        if self.policy.teacher:
            with self.clock("teacher"):
                stack.enter_context(self.policy.teacher.attending(self.samples))
        return stack

    def _update(self, samples: list[Sample], lr: float) -> Counter[str]:
        """One optimizer step. Returns its losses."""
        teacher, entropies = self.policy.teacher, None
        if self.config.objective.entropy_weighting and isinstance(teacher, LocalTeacher):
            with self.clock("teacher"):
                entropies = teacher.entropies([s for s in samples if s.index in self.taught])
        members = {sample.index: self.trajectories[sample.index] for sample in samples}
        minibatch = Minibatch(self.config, members, self.taught, entropies)

        learning = [sample for sample in samples if minibatch.learns_from(sample.index)]
        silent = [sample for sample in samples if not minibatch.learns_from(sample.index)]
        losses: Counter[str] = Counter()
        for taught in (False, True):
            part = [sample for sample in silent if (sample.index in self.taught) == taught]
            losses.update(self.score(part, minibatch, learn=False, compare=taught).losses)
        if not learning:  # AdamW would still move the weights, by momentum and decay
            self.totals["skipped_updates"] += 1
            self.grad_norms.append(0.0)
            return losses

        learnt, norm = self._learn(learning, minibatch, lr)
        losses.update(learnt)
        if norm is None:
            log.warning("The gradient was not finite, so this update was skipped.")
            self.totals["nonfinite_updates"] += 1
        else:
            self.grad_norms.append(norm)
        return losses

    def _learn(
        self, samples: list[Sample], minibatch: Minibatch, lr: float
    ) -> tuple[Counter[str], float | None]:
        """The losses and the gradient's norm, which is None if the update had to be skipped.

        Samples cost far more than a pass, so one that overflows float16 is repeated at a lower
        loss scale, and not dropped.
        """
        zero, taught = self.policy.zero, any(sample.index in self.taught for sample in samples)
        first_scale, totals = zero.loss_scale, self.totals
        while True:
            scale, self.totals = zero.loss_scale, totals.copy()  # only the last pass is counted
            losses = self.score(samples, minibatch, learn=True, compare=taught).losses
            with self.clock("update_actor"):
                norm = zero.step(lr)
            if norm is not None:
                return losses, norm
            if scale == 1 or not math.isfinite(losses["loss"]):
                zero.set_loss_scale(first_scale)  # the scale was not the cause
                return losses, None
            zero.set_loss_scale(max(scale / 4, 1))

    def score(
        self, samples: list[Sample], minibatch: Minibatch | None, learn: bool, compare: bool
    ) -> ForwardOutput:
        if not samples:
            return ForwardOutput()
        zero, teacher = self.policy.zero, self.policy.teacher if compare else None

        def comparison(members: list[Sample]) -> Comparison:
            assert teacher
            return Comparison(
                teacher.opinion(members), self.config.objective, self.config.overlap_k
            )

        with self.clock("update_actor" if learn else "old_log_prob"):
            scores = self.policy.passes.run(
                zero, samples, minibatch, zero if learn else None, comparison if teacher else None
            )
        for index, found in scores.tokens.items():
            tokens = self.trajectories[index].tokens
            tokens["logprobs"] = found["logprobs"]
            tokens.setdefault("old_logprobs", found["logprobs"])
            tokens.setdefault("entropy", found["entropy"])
            if teacher and index in self.taught:
                tokens |= {name: found[name] for name in TEACHER_COLUMNS}
            self.ranks[index] = scores.rank[index]
        flops = self.policy.flops(scores.work)
        flops += flops + self.policy.trained_flops(scores.work) if learn else 0
        flops += teacher.flops(scores.work) if teacher else 0
        self.totals["training_flops" if learn else "scoring_flops"] += flops
        if minibatch:  # each sample is in one such pass
            work = scores.work
            self.totals.update(fed_tokens=work.fed, unshared_tokens=work.unshared)
            self.totals.update(skipped_tokens=0 if learn else work.fed)
        return scores

    def _update_kl(self) -> float | None:
        """How far the step moved the policy: the mean k3 from `old`, on a few samples."""
        count = self.config.metrics.update_kl_samples
        count = min(max(1, len(self.samples) // 64) if count is None else count, len(self.samples))
        if not count:
            return None
        if not any(self.grad_norms):
            return 0.0
        with self.clock("update_kl"):
            u = self._from_old(self._score_some(count))
        return float(np.mean(np.expm1(u) - u))

    def _rerounded(self) -> ForwardOutput | None:
        """In 16 bits, a few samples' log-probs with other rounding errors than `old` will have."""
        if self.policy.model.dtype == torch.float32 or not self.samples:
            return None
        length = np.mean([len(sample.response_ids) for sample in self.samples])
        count = max(len(self.samples) // 64, math.ceil(NOISE_TOKENS / length))
        with self.clock("rounding_noise"), rounding_differently(self.policy.model):
            return self._score_some(min(count, len(self.samples)))

    def _rounding_noise(self, rerounded: ForwardOutput | None) -> float | None:
        if rerounded:
            return float(np.abs(self._from_old(rerounded)).mean())
        return 0.0 if self.samples else None

    def _score_some(self, count: int) -> ForwardOutput:
        """Evenly spaced samples."""
        chosen = [self.samples[i * len(self.samples) // count] for i in range(count)]
        return self.policy.passes.run(self.policy.zero, chosen)

    def _from_old(self, scores: ForwardOutput) -> np.ndarray:
        """These log-probs minus `old`, on the tokens that the model wrote."""
        moves = []
        for index, found in scores.tokens.items():
            t = self.trajectories[index]
            moves.append((found["logprobs"] - t.tokens["old_logprobs"])[t.loss_mask])
        return np.concatenate(moves, dtype=np.float64)
