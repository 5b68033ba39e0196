"""The loss of one optimizer step, which is summed micro-batch by micro-batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from glassloop.configs.schema import Config
from glassloop.trainer.objectives import Tokens, distill_loss, sample_weights, token_losses
from glassloop.trainer.packing import Sample, to_device
from glassloop.trajectory import Trajectory


class Minibatch:
    """Knows each token's weight, from denominators that span all ranks. Keys are samples' indices.

    `taught` are the samples that have a teacher, and `entropies` that teacher's, if they count.
    """

    def __init__(
        self,
        config: Config,
        members: Mapping[int, Trajectory],
        taught: set[int],
        entropies: Mapping[int, np.ndarray] | None,
    ) -> None:
        self._config, self._members = config, members
        self._weights = self._token_weights(set(members))
        self._distill_weights = self._token_weights(taught)
        if entropies and (kept := [i for i in members if self._distill_weights[i].any()]):
            confidence = {i: np.exp(-entropies[i].astype(float)) for i in kept}
            mean = np.concatenate([confidence[i][members[i].loss_mask] for i in kept]).mean()
            for index in kept:
                self._distill_weights[index] *= confidence[index] / mean

    def learns_from(self, index: int) -> bool:
        """Whether the sample has a gradient at all."""
        config = self._config.objective
        pull = config.policy_weight * self._members[index].advantage
        pulled = (pull or config.kl_coef or config.entropy_coef) and self._weights[index].any()
        return bool(pulled or (config.distill_weight and self._distill_weights[index].any()))

    def losses(self, samples: Sequence[Sample], found: dict[str, Tensor]) -> dict[str, Tensor]:
        """A micro-batch's share of `loss` and of its parts."""
        config, logprobs = self._config.objective, found["logprobs"]
        members = [self._members[sample.index] for sample in samples]
        owner = np.repeat(np.arange(len(members)), [len(t.response_ids) for t in members])

        def joined(arrays: list[Any], absent: Any = None) -> Tensor:
            if arrays[0] is None:
                return absent
            return to_device(np.concatenate(arrays, dtype=np.float32), logprobs.device)

        old = joined([t.tokens.get("old_logprobs") for t in members], logprobs.detach())
        tokens = Tokens(
            logprobs=logprobs,
            entropy=found["entropy"],
            old_logprobs=old,
            rollout_logprobs=joined([t.rollout_logprobs for t in members]),
            ref_logprobs=joined([t.tokens.get("ref_logprobs") for t in members]),
            advantages=joined([np.take([t.advantage for t in members], owner)]),
            mask=joined([t.loss_mask for t in members]),
            sample=to_device(owner, logprobs.device),
            num_samples=len(members),
        )
        weight = joined([self._weights[sample.index] for sample in samples])
        terms = {name: (t * weight).sum() for name, t in token_losses(tokens, config).items()}
        if config.distill_weight and "divergence" in found:
            weight = joined([self._distill_weights[sample.index] for sample in samples])
            terms["distill_loss"] = (
                distill_loss(found["divergence"], tokens, config) * weight
            ).sum()
            terms["loss"] = terms["loss"] + config.distill_weight * terms["distill_loss"]
        return terms

    def _token_weights(self, included: set[int]) -> dict[int, np.ndarray]:
        config = self._config.objective
        counts = [
            t.loss_mask.sum() * (index in included and not (config.mask_truncated and t.truncated))
            for index, t in self._members.items()
        ]
        shares = sample_weights(counts, config.aggregation, self._config.rollout.response_limit())
        members = zip(self._members.items(), shares, strict=True)
        return {index: share * t.loss_mask for (index, t), share in members}
