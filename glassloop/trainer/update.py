"""One step's updates to the policy: which passes run, on which samples, with what loss."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from glassloop.trainer.clock import Clock
from glassloop.trainer.objectives import Tokens, sample_weights, token_losses
from glassloop.trainer.packing import Sample, to_device
from glassloop.trainer.passes import Objective, Scores
from glassloop.trainer.policy import Policy
from glassloop.trainer.schedule import learning_rate
from glassloop.trajectory import Group, Trajectory

log = logging.getLogger(__name__)


def update(policy: Policy, groups: Sequence[Group], step: int, clock: Clock) -> dict[str, Any]:
    """Train on the groups, fill in each trajectory's `tokens`, and return what was measured."""
    return _Step(policy, groups, clock).run(learning_rate(step, policy.config.train))


class _Step:
    """The passes of one step. Every rank holds all its samples and decides alike."""

    def __init__(self, policy: Policy, groups: Sequence[Group], clock: Clock) -> None:
        self.policy, self.config, self.clock = policy, policy.config, clock
        self.trajectories: list[Trajectory] = []
        self.minibatches: list[list[Sample]] = []
        for numbers in np.array_split(np.arange(len(groups)), self.config.train.updates_per_step):
            self.minibatches.append([])
            for group in (groups[number] for number in numbers):
                for trajectory in group.trajectories:
                    index, ids = len(self.trajectories), trajectory.response_ids
                    self.minibatches[-1].append(
                        Sample(index, group.group_id, group.prompt_ids, ids)
                    )
                    self.trajectories.append(trajectory)
        self.samples = [sample for minibatch in self.minibatches for sample in minibatch]
        self.ranks = np.zeros(len(self.samples), int)
        self.totals: Counter[str] = Counter(skipped_updates=0, nonfinite_updates=0)
        self.grad_norms: list[float] = []

    def run(self, lr: float) -> dict[str, Any]:
        policy, updates = self.policy, len(self.minibatches)
        if policy.reference is not None:
            with self.clock("ref"):
                scores = policy.passes.run(policy.reference, self.samples)
            for index, logprobs in scores.logprobs.items():
                self.trajectories[index].tokens["ref_logprobs"] = logprobs
        # The first minibatch needs no such pass: its `old` is its `cur`, detached.
        self._score(self.samples[len(self.minibatches[0]) :], None, learn=False)
        losses: Counter[str] = Counter()
        for minibatch in self.minibatches:
            losses.update(self._update(minibatch, lr))
        return {
            **self.totals,
            **{name: total / updates for name, total in losses.items()},
            "grad_norm": np.mean(self.grad_norms) if self.grad_norms else None,
            "update_kl": self._update_kl(),
            "lr": [lr] * policy.zero.parameter_groups,
            "ranks": self.ranks,
        }

    def _update(self, samples: list[Sample], lr: float) -> Counter[str]:
        """One optimizer step. Returns its losses."""
        config = self.config.objective
        members = [self.trajectories[sample.index] for sample in samples]
        counts = [
            0 if config.mask_truncated and t.truncated else t.loss_mask.sum() for t in members
        ]
        shares = sample_weights(counts, config.aggregation, self.config.rollout.max_new_tokens)
        weights = {sample.index: share for sample, share in zip(samples, shares, strict=True)}
        objective = partial(self._losses, weights)

        regularised = config.kl_coef or config.entropy_coef
        learning, silent = list[Sample](), list[Sample]()
        for sample, trajectory, share in zip(samples, members, shares, strict=True):
            pull = config.policy_weight * trajectory.advantage or regularised
            (learning if share and pull else silent).append(sample)
        losses = self._score(silent, objective, learn=False).losses
        if not learning:  # AdamW would still move the weights, by momentum and decay
            self.totals["skipped_updates"] += 1
            self.grad_norms.append(0.0)
            return losses

        losses.update(self._score(learning, objective, learn=True).losses)
        with self.clock("update_actor"):
            norm = self.policy.zero.step(lr)
        if norm is None:
            log.warning("The gradient was not finite, so this update was skipped.")
            self.totals["nonfinite_updates"] += 1
        else:
            self.grad_norms.append(norm)
        return losses

    def _score(self, samples: list[Sample], objective: Objective | None, learn: bool) -> Scores:
        if not samples:
            return Scores()
        zero = self.policy.zero
        with self.clock("update_actor" if learn else "old_log_prob"):
            scores = self.policy.passes.run(zero, samples, objective, zero if learn else None)
        for index, logprobs in scores.logprobs.items():
            tokens = self.trajectories[index].tokens
            tokens["logprobs"] = logprobs
            tokens.setdefault("old_logprobs", logprobs)
            tokens.setdefault("entropy", scores.entropy[index])
            self.ranks[index] = scores.rank[index]
        flops = self.policy.flops(scores.tokens, scores.pairs)
        self.totals["training_flops" if learn else "scoring_flops"] += flops * (3 if learn else 1)
        return scores

    def _losses(
        self, weights: dict[int, float], samples: list[Sample], logprobs: Tensor, entropy: Tensor
    ) -> dict[str, Tensor]:
        members = [self.trajectories[sample.index] for sample in samples]
        owner = np.repeat(np.arange(len(members)), [len(t.response_ids) for t in members])

        def tensor(array: Any) -> Tensor:
            return to_device(np.asarray(array, np.float32), logprobs.device)

        def stored(name: str) -> Tensor | None:
            known = name in members[0].tokens
            return tensor(np.concatenate([t.tokens[name] for t in members])) if known else None

        old = stored("old_logprobs")
        tokens = Tokens(
            logprobs=logprobs,
            entropy=entropy,
            old_logprobs=logprobs.detach() if old is None else old,
            rollout_logprobs=tensor(np.concatenate([t.rollout_logprobs for t in members])),
            ref_logprobs=stored("ref_logprobs"),
            advantages=tensor(np.take([t.advantage for t in members], owner)),
            mask=tensor(np.concatenate([t.loss_mask for t in members])),
            sample=to_device(owner, logprobs.device),
            num_samples=len(members),
        )
        weight = tensor(np.take([weights[sample.index] for sample in samples], owner)) * tokens.mask
        terms = token_losses(tokens, self.config.objective)
        return {name: (term * weight).sum() for name, term in terms.items()}

    def _update_kl(self) -> float | None:
        """How far the step moved the policy: the mean k3 from `old`, on evenly spaced samples."""
        count = self.config.metrics.update_kl_samples
        count = max(1, len(self.samples) // 64) if count is None else min(count, len(self.samples))
        if not count:
            return None
        if not any(self.grad_norms):
            return 0.0
        chosen = [self.samples[i * len(self.samples) // count] for i in range(count)]
        with self.clock("update_kl"):
            scores = self.policy.passes.run(self.policy.zero, chosen)
        moves = []
        for index, logprobs in scores.logprobs.items():
            trajectory = self.trajectories[index]
            moves.append((logprobs - trajectory.tokens["old_logprobs"])[trajectory.loss_mask])
        u = np.concatenate(moves, dtype=np.float64)
        return float(np.mean(np.expm1(u) - u))
