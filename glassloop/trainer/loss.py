"""The objective, as pure functions.

A tensor has one entry for each response token of a micro-batch, sample after sample.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from glassloop.configs.schema import ObjectiveConfig
from glassloop.errors import UserError
from glassloop.trajectory import MAX_LOG_RATIO
from glassloop.user_code import load_callable


@dataclass(frozen=True)
class Tokens:
    logprobs: Tensor  # with gradient
    entropy: Tensor  # with gradient
    old_logprobs: Tensor  # the trainer's, before this step's updates
    rollout_logprobs: Tensor | None  # the engine's; None if the student did not sample them
    ref_logprobs: Tensor | None
    advantages: Tensor
    mask: Tensor  # 1 where the model wrote the token
    sample: Tensor  # the index of the token's sample
    num_samples: int

    def sequence_sum(self, values: Tensor) -> Tensor:
        """For each token, the masked sum of `values` over its sample."""
        sums = values.new_zeros(self.num_samples).index_add(0, self.sample, values * self.mask)
        return sums[self.sample]


def token_losses(tokens: Tokens, config: ObjectiveConfig) -> dict[str, Tensor]:
    """`loss` and its parts without their coefficients, not yet weighted."""
    policy = chosen_policy_loss(config)(tokens, config)
    if getattr(policy, "shape", None) != tokens.mask.shape:  # a mean would broadcast in silence
        raise UserError(
            "objective.policy_loss must return a tensor with a loss for each token, as "
            "tokens.logprobs has. objective.aggregation takes the mean."
        )
    policy = policy * importance_weights(tokens, config)
    terms = {"pg_loss": policy, "entropy_loss": tokens.entropy}
    loss = config.policy_weight * policy
    if config.entropy_coef:
        loss = loss - config.entropy_coef * tokens.entropy
    if tokens.ref_logprobs is not None:
        terms["kl_loss"] = kl_estimate(tokens.logprobs, tokens.ref_logprobs, config.kl_estimator)
        loss = loss + config.kl_coef * terms["kl_loss"]
    return terms | {"loss": loss}


def chosen_policy_loss(config: ObjectiveConfig) -> Callable[[Tokens, ObjectiveConfig], Tensor]:
    name = config.policy_loss
    return load_callable(name, "objective.policy_loss", "tokens", "config") if name else policy_loss


def policy_loss(tokens: Tokens, config: ObjectiveConfig) -> Tensor:
    """max(-A r, -A clip(r)), and at most -c A where A < 0."""
    log_ratio = tokens.logprobs - tokens.old_logprobs
    if config.ratio == "sequence":
        log_ratio = tokens.sequence_sum(log_ratio) / tokens.sequence_sum(tokens.mask).clamp(min=1)
    ratio, advantages = _exp(log_ratio), tokens.advantages
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(*config.ratio_bounds)
    loss = torch.where(clipped > unclipped, clipped, unclipped)
    if config.dual_clip is not None:
        loss = torch.where(advantages < 0, loss.minimum(-config.dual_clip * advantages), loss)
    return loss


def distill_loss(divergence: Tensor, tokens: Tokens, config: ObjectiveConfig) -> Tensor:
    """The divergence x min(r, 2) x w. Both correct for who sampled the token, and are detached."""
    if tokens.rollout_logprobs is None:
        return divergence
    ratio = _exp(tokens.logprobs.detach() - tokens.old_logprobs).clamp(max=2)
    return divergence * ratio * importance_weights(tokens, config)


def importance_weights(tokens: Tokens, config: ObjectiveConfig) -> Tensor:
    """Trainer over engine probability: it corrects for the engine having drawn the samples."""
    if config.importance == "none" or tokens.rollout_logprobs is None:
        return torch.ones_like(tokens.mask)
    gap = tokens.old_logprobs - tokens.rollout_logprobs
    weights = _exp(tokens.sequence_sum(gap) if config.importance == "sequence" else gap)
    low, high = config.importance_bounds
    if config.importance_mode == "truncate":
        return weights.clamp(max=high)
    return weights * ((low <= weights) & (weights <= high))


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor, estimator: str) -> Tensor:
    """With u = ref - cur: k1 = -u, k2 = u^2 / 2, k3 = e^u - u - 1."""
    u = ref_logprobs - logprobs
    if estimator == "k1":
        return -u
    if estimator == "k2":
        return u.square() / 2
    # k3 is capped so that one token that the policy has given up cannot own the gradient.
    u = u.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (u.expm1() - u).clamp(max=10.0)


def sample_weights(counts: Sequence[int], aggregation: str, max_length: int) -> list[float]:
    """The weight of each sample's tokens, given every sample's count of trained tokens.

    The counts span the whole optimizer step, so no split into micro-batches or ranks matters.
    """
    if aggregation == "sequence_mean":
        sequences = sum(count > 0 for count in counts)
        return [1 / (sequences * count) if count else 0.0 for count in counts]
    total = sum(counts) if aggregation == "token_mean" else len(counts) * max_length
    return [1 / total if count else 0.0 for count in counts]


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
