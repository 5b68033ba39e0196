"""What an update measures for the metrics. None of it changes the weights."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from glassloop.clock import Clock
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.model.rounding import rounding_differently
from glassloop.trainer.model.runner import ForwardOutput
from glassloop.trajectory import Group, Sample

NOISE_TOKENS = 48  # A step measures its rounding noise on at least this many tokens.


class UpdateStats:
    """Make it before the step's first update, since it measures the old weights too."""

    def __init__(
        self, policy: Policy, groups: Sequence[Group], samples: Sequence[Sample], clock: Clock
    ) -> None:
        self._policy, self._samples, self._clock = policy, samples, clock
        self._ranks = np.zeros(sum(group.num_segments for group in groups), int)
        self._totals: Counter[str] = Counter(skipped_updates=0, nonfinite_updates=0)
        self._losses = Counter(
            {"distill_loss": 0} if policy.config.objective.distill_weight else {}
        )
        self._grad_norms: list[float] = []
        self._rounded_differently = self._noise_pass()

    def add_pass(self, output: ForwardOutput, backward: bool = False) -> None:
        for sample, rank in output.ranks.items():
            if not sample.sft_only:
                self._ranks[sample.index] = rank
        work, flops = output.work, self._policy.flops(output.work)
        if backward:
            flops = 2 * flops + self._policy.trained_flops(work)
        self._totals["training_flops" if backward else "scoring_flops"] += (
            flops + output.teacher_flops
        )
        if output.losses:  # Each sample is in exactly one pass that has a loss.
            self._losses.update(output.losses)
            self._totals.update(fed_tokens=work.fed, unshared_tokens=work.unshared)
            self._totals.update(skipped_tokens=0 if backward else work.fed)

    def add_update(self, output: ForwardOutput, grad_norm: float | None) -> None:
        self.add_pass(output, backward=True)
        if grad_norm is None:
            self._totals["nonfinite_updates"] += 1
        else:
            self._grad_norms.append(grad_norm)

    def add_skipped_update(self) -> None:
        self._totals["skipped_updates"] += 1
        self._grad_norms.append(0.0)

    def summary(self, lr: float) -> dict[str, Any]:
        optimizer, updates = self._policy.optimizer, self._policy.config.train.updates_per_step
        noise = 0.0 if self._samples else None
        if self._rounded_differently:
            noise = self._mean_change(self._rounded_differently, np.abs)
        losses = {name: total / updates for name, total in self._losses.items()}
        return {
            **losses,
            **self._totals,
            "terms": {name: value for name, value in losses.items() if name != "loss"},
            "grad_norm": np.mean(self._grad_norms) if self._grad_norms else None,
            "update_kl": self._update_kl(),
            "rounding_noise": noise,
            "update_survival": self._policy.survival.measure(),
            "loss_scale": optimizer.loss_scale if optimizer.scales_loss else None,
            "lr": [lr] * optimizer.parameter_groups,
            "ranks": self._ranks,
        }

    def _update_kl(self) -> float | None:
        """How far the step moved the policy: the KL from the old weights, estimated by k3."""
        count = self._policy.config.metrics.update_kl_samples
        if count == 0 or not self._samples:
            return None
        # k3 is no KL on tokens that SFT makes likely on purpose, and would pass for instability.
        if self._policy.config.objective.sft_weight and self._samples[0].trajectory.from_data:
            return None
        if not any(self._grad_norms):
            return 0.0
        with self._clock("update_kl"):
            output = self._forward_some(count or max(1, len(self._samples) // 64))
        return self._mean_change(output, lambda log_ratio: np.expm1(log_ratio) - log_ratio)

    def _mean_change(self, output: ForwardOutput, of: Callable[[np.ndarray], np.ndarray]) -> float:
        """Only the first rank is sure to have the old log-probs."""
        cluster = self._policy.cluster
        return cluster.gather(0.0 if cluster.rank else float(of(_minus_old(output)).mean()))[0]

    def _noise_pass(self) -> ForwardOutput | None:
        """In 16 bits, score a few samples with other rounding errors than the usual pass has."""
        if self._policy.model.dtype == torch.float32 or not self._samples:
            return None
        length = np.mean([len(sample.response_ids) for sample in self._samples])
        count = max(len(self._samples) // 64, math.ceil(NOISE_TOKENS / length))
        with self._clock("rounding_noise"), rounding_differently(self._policy.model):
            return self._forward_some(count)

    def _forward_some(self, count: int) -> ForwardOutput:
        """Score up to `count` evenly spaced samples."""
        total = len(self._samples)
        count = min(count, total)
        return self._policy.forward([self._samples[i * total // count] for i in range(count)])


def _minus_old(output: ForwardOutput) -> np.ndarray:
    """The pass's log-probs minus the old ones, on the tokens that the model wrote."""
    differences = []
    for sample, values in output.tokens.items():
        old = sample.trajectory.tokens["old_logprobs"][sample.span]
        differences.append((values["logprobs"] - old)[sample.loss_mask])
    return np.concatenate(differences, dtype=np.float64)
