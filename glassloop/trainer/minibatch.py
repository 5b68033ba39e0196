"""The loss of one optimizer step, which is summed micro-batch by micro-batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassloop.configs.schema import Config
from glassloop.trainer.loss import Tokens, distill_loss, sample_weights, token_losses
from glassloop.trainer.model.head import Loss
from glassloop.trainer.model.packing import Sample, to_device
from glassloop.trajectory import Trajectory

# From a micro-batch's columns by name: its share of `loss` and of that sum's parts.
Terms = Callable[[dict[str, Tensor]], dict[str, Tensor]]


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
        # A loss of the user's own may have a gradient where the advantage is 0.
        pull = config.policy_weight and (self._members[index].advantage or config.policy_loss)
        pulled = (pull or config.kl_coef or config.entropy_coef) and self._weights[index].any()
        return bool(pulled or (config.distill_weight and self._distill_weights[index].any()))

    def terms(self, samples: Sequence[Sample], device: torch.device) -> Terms:
        """The head calls the result for each chunk, so all that is fixed goes to the device now."""
        config = self._config.objective
        members = [self._members[sample.index] for sample in samples]
        owner = np.repeat(np.arange(len(members)), [len(t.response_ids) for t in members])

        def joined(arrays: list[Any]) -> Any:
            if arrays[0] is None:
                return None
            return to_device(np.concatenate(arrays, dtype=np.float32), device)

        old = joined([t.tokens.get("old_logprobs") for t in members])
        tokens_with = partial(
            Tokens,
            rollout_logprobs=joined([t.rollout_logprobs for t in members]),
            ref_logprobs=joined([t.tokens.get("ref_logprobs") for t in members]),
            advantages=joined([np.take([t.advantage for t in members], owner)]),
            mask=joined([t.loss_mask for t in members]),
            sample=to_device(owner, device),
            num_samples=len(members),
        )
        weight = joined([self._weights[sample.index] for sample in samples])
        distill_weight = joined([self._distill_weights[sample.index] for sample in samples])

        def terms(columns: dict[str, Tensor]) -> dict[str, Tensor]:
            cur = columns["logprobs"]
            tokens = tokens_with(cur, columns["entropy"], cur.detach() if old is None else old)
            found = {name: (t * weight).sum() for name, t in token_losses(tokens, config).items()}
            if config.distill_weight and "divergence" in columns:
                divergence = distill_loss(columns["divergence"], tokens, config)
                found["distill_loss"] = (divergence * distill_weight).sum()
                found["loss"] = found["loss"] + config.distill_weight * found["distill_loss"]
            return found

        return terms

    def loss(self, terms: Terms | None, scale: float) -> Loss:
        """Without terms, a filler's: ZeRO needs its backward pass, though that adds nothing."""
        if terms is None:
            return Loss(lambda columns: 0 * columns["logprobs"].sum())
        config = self._config.objective
        weights = {
            "logprobs": config.policy_weight or config.kl_coef,
            "entropy": config.entropy_coef or config.policy_loss,
            "divergence": config.distill_weight,
        }
        reads = tuple(name for name, weight in weights.items() if weight)
        by_token = "sequence" not in (config.ratio, config.importance) and not config.policy_loss
        return Loss(lambda columns: terms(columns)["loss"], reads, by_token, scale)

    def _token_weights(self, included: set[int]) -> dict[int, np.ndarray]:
        config = self._config.objective
        counts = [
            t.loss_mask.sum() * (i in included and not (config.mask_truncated and t.unfinished))
            for i, t in self._members.items()
        ]
        shares = sample_weights(counts, config.aggregation, self._config.rollout.response_limit())
        members = zip(self._members.items(), shares, strict=True)
        return {index: share * t.loss_mask for (index, t), share in members}
