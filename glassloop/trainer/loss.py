"""The objective: a weighted sum of terms, each of which gives a loss for every response token.

To add a term, write a function like `kl_term` and list it in `loss_terms`. It gets the exact
gradient with nothing more declared, and is logged as `optimization/term/<name>`. Tensors are flat:
one entry for each response token of a micro-batch, sample after sample.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassloop.configs.schema import Config, ObjectiveConfig
from glassloop.errors import UserError
from glassloop.trajectory import MAX_LOG_RATIO, Sample, Trajectory
from glassloop.user_code import load_callable

MAX_DISTILL_RATIO = 2.0  # the cap on a token's weight for having been sampled by older weights


@dataclass(frozen=True)
class Tokens:
    """What a term can read. Only `logprobs`, `entropy` and `divergence` have a gradient."""

    logprobs: Tensor  # of each sampled token, under the current weights
    entropy: Tensor  # of the whole distribution at each token
    old_logprobs: Tensor  # under the weights from before this step's updates
    rollout_logprobs: Tensor | None  # the engine's; None if the student did not sample the tokens
    ref_logprobs: Tensor | None  # the starting model's; None if no reference is loaded
    advantages: Tensor
    mask: Tensor  # 1 where the model wrote the token, and 0 on an environment's reply
    sample: Tensor  # the number of each token's sample within the micro-batch
    num_samples: int
    ids: Tensor  # the tokens themselves
    divergence: Tensor | None = None  # from the teacher, as divergence.py computes it
    teacher_logprobs: Tensor | None = None  # of each token; None if these samples have no teacher

    def sequence_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over the tokens that the model wrote in its sample.

        A sample is a whole episode, or a whole segment of an agent's. Which samples share a
        micro-batch is arbitrary, so a term must take no statistic across samples. Under
        `token_mean`, a sum counts once for each token.
        """
        sums = values.new_zeros(self.num_samples).index_add(0, self.sample, values * self.mask)
        return sums[self.sample]


@dataclass(frozen=True)
class Term:
    name: str
    coefficient: float
    function: Callable[[Tokens, ObjectiveConfig], Tensor | None]  # None: it does not apply here
    needs_teacher: bool = False  # whether it is averaged over only the samples that have a teacher
    on_data: bool = False  # whether it is averaged over only the data's own completions
    # Two optional shortcuts. At start-up, gradient_check.py turns them off if they are wrong.
    tokenwise: bool = False  # It reads no other token's log-probs, so logits are computed once.
    needs_advantage: bool = False  # It is 0 where A = 0, so such samples skip the backward pass.


def loss_terms(config: ObjectiveConfig) -> list[Term]:
    built_in = not config.policy_loss  # Nothing is assumed about a user's own policy loss.
    tokenwise = config.importance != "sequence"  # A response's weight reads all of its tokens.
    return [
        Term(
            "pg_loss",
            config.policy_weight,
            policy_term,
            tokenwise=tokenwise and built_in and config.ratio == "token",
            needs_advantage=built_in,
        ),
        Term("entropy_loss", -config.entropy_coef, entropy_term, tokenwise=True),
        Term("kl_loss", config.kl_coef, kl_term, tokenwise=True),
        Term(
            "distill_loss",
            config.distill_weight,
            distill_term,
            needs_teacher=True,
            tokenwise=tokenwise,
        ),
        Term("sft_loss", config.sft_weight, sft_term, on_data=True, tokenwise=True),
    ]


def policy_term(tokens: Tokens, config: ObjectiveConfig) -> Tensor:
    loss = chosen_policy_loss(config)(tokens, config)
    return _per_token(loss, tokens, "objective.policy_loss") * importance_weights(tokens, config)


def chosen_policy_loss(config: ObjectiveConfig) -> Callable[[Tokens, ObjectiveConfig], Tensor]:
    name = config.policy_loss
    return load_callable(name, "objective.policy_loss", "tokens", "config") if name else ppo_loss


def ppo_loss(tokens: Tokens, config: ObjectiveConfig) -> Tensor:
    """PPO's clipped loss, max(-A r, -A clip(r)), where r is the ratio of new to old probability."""
    log_ratio = tokens.logprobs - tokens.old_logprobs
    if config.ratio == "sequence":  # GSPO takes the geometric mean of a response's ratios.
        log_ratio = tokens.sequence_sum(log_ratio) / tokens.sequence_sum(tokens.mask).clamp(min=1)
    ratio, advantages = _exp(log_ratio), tokens.advantages
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(*config.ratio_bounds)
    loss = torch.where(clipped > unclipped, clipped, unclipped)
    if config.dual_clip is not None:  # Where A < 0, a large ratio would have an unbounded loss.
        loss = torch.where(advantages < 0, loss.minimum(-config.dual_clip * advantages), loss)
    return loss


def entropy_term(tokens: Tokens, config: ObjectiveConfig) -> Tensor:
    return tokens.entropy


def kl_term(tokens: Tokens, config: ObjectiveConfig) -> Tensor | None:
    """An estimate of the KL divergence from the policy to the reference, by k1, k2 or k3."""
    if tokens.ref_logprobs is None:
        return None
    log_ratio = tokens.ref_logprobs - tokens.logprobs
    if config.kl_estimator == "k1":
        return -log_ratio
    if config.kl_estimator == "k2":
        return log_ratio.square() / 2
    # k3 is capped, so that one very unlikely token cannot dominate the gradient.
    log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=10.0)


def distill_term(tokens: Tokens, config: ObjectiveConfig) -> Tensor | None:
    """GKD's loss: the divergence between the teacher's and the student's predictions."""
    if tokens.divergence is None or not config.distill_weight:
        return None
    if tokens.rollout_logprobs is None:
        return tokens.divergence
    # Both factors correct for the weights that sampled the token, and neither has a gradient.
    ratio = _exp(tokens.logprobs.detach() - tokens.old_logprobs).clamp(max=MAX_DISTILL_RATIO)
    return tokens.divergence * ratio * importance_weights(tokens, config)


def sft_term(tokens: Tokens, config: ObjectiveConfig) -> Tensor | None:
    return -tokens.logprobs if config.sft_weight else None


def importance_weights(tokens: Tokens, config: ObjectiveConfig) -> Tensor:
    """The trainer's probability over the engine's, which corrects for their small mismatch."""
    if config.importance == "none" or tokens.rollout_logprobs is None:
        return torch.ones_like(tokens.mask)
    gap = tokens.old_logprobs - tokens.rollout_logprobs
    weights = _exp(tokens.sequence_sum(gap) if config.importance == "sequence" else gap)
    low, high = config.importance_bounds
    if config.importance_mode == "truncate":
        return weights.clamp(max=high)
    return weights * ((low <= weights) & (weights <= high))


def token_weights(
    samples: Sequence[Sample], included: Collection[Sample], config: Config
) -> dict[Sample, np.ndarray]:
    """Each token's weight in a term's mean. It is 0 for the samples that are not `included`.

    The denominators span the whole minibatch, so the split over micro-batches and ranks does not
    change the loss. An episode counts once in them, however many segments it has.
    """
    counts = {}
    for sample in samples:
        masked = config.objective.mask_truncated and sample.trajectory.unfinished
        counts[sample] = sample.trajectory.loss_mask.sum() * (sample in included and not masked)
    episodes = [sample for sample in samples if sample.segment == 0]
    tokens, sequences = sum(counts[s] for s in episodes), sum(counts[s] > 0 for s in episodes)
    alike, weights = Counter(sample.sft_only for sample in episodes), {}
    for sample, count in counts.items():
        denominator = {
            "token_mean": tokens,
            "sequence_mean": sequences * count,
            "fixed_length": alike[sample.sft_only] * config.rollout.response_limit(),
        }[config.objective.aggregation]
        weights[sample] = sample.loss_mask * (1 / denominator if count else 0.0)
    return weights


class MinibatchLoss:
    """The loss of one optimizer step. The micro-batches' shares of it add up to the whole."""

    def __init__(
        self,
        terms: Sequence[Term],
        config: Config,
        samples: Sequence[Sample],
        with_teacher: Collection[Sample] = (),
        teacher_entropy: Mapping[Sample, np.ndarray] | None = None,
    ) -> None:
        self._terms, self._config = terms, config.objective
        self.tokenwise = all(term.tokenwise for term in terms if term.coefficient)
        own = {sample for sample in samples if not sample.sft_only}
        from_data = {sample for sample in samples if sample.trajectory.from_data}
        distill = token_weights(samples, set(with_teacher), config)
        if teacher_entropy and (kept := [sample for sample in samples if distill[sample].any()]):
            # SDPO weights each token by the teacher's confidence, scaled to a mean of 1.
            confidence = {s: np.exp(-teacher_entropy[s].astype(float)) for s in kept}
            mean = np.concatenate([confidence[s][s.loss_mask] for s in kept]).mean()
            distill |= {s: distill[s] * confidence[s] / mean for s in kept}
        plain, sft = token_weights(samples, own, config), token_weights(samples, from_data, config)
        self._weights = {
            term: distill if term.needs_teacher else sft if term.on_data else plain
            for term in terms
        }
        self._with_gradient = {
            id(sample.trajectory)
            for term in terms
            for sample in samples
            if term.coefficient and self._weights[term][sample].any()
            if not term.needs_advantage or sample.trajectory.advantages.any()
        }

    def has_gradient(self, sample: Sample) -> bool:
        """The answer is the same for all segments of an episode, so they stay in one pass."""
        return id(sample.trajectory) in self._with_gradient

    def for_micro_batch(
        self, samples: Sequence[Sample], device: torch.device
    ) -> Callable[..., dict[str, Tensor]]:
        """Returns a function from the model's outputs to these samples' share of each term.

        The outputs may be those of only some whole samples, whose tokens are the slice `at`.
        """

        def tensor(arrays: list[Any], dtype: Any = np.float32) -> Any:
            if arrays[0] is None:
                return None
            joined = np.concatenate(arrays, dtype=dtype)
            return torch.from_numpy(joined).to(device, non_blocking=True)

        def stored(read: Callable[[Trajectory], np.ndarray | None]) -> Any:
            return tensor(
                [None if (x := read(s.trajectory)) is None else x[s.span] for s in samples]
            )

        owner = np.repeat(np.arange(len(samples)), [len(s.response_ids) for s in samples])
        old = stored(lambda t: t.tokens.get("old_logprobs"))
        # Demonstrations never share a micro-batch with other samples.
        terms = [term for term in self._terms if term.on_data or not samples[0].sft_only]
        weights = {term: tensor([self._weights[term][s] for s in samples]) for term in terms}
        known = {
            "rollout_logprobs": stored(lambda t: t.rollout_logprobs),
            "ref_logprobs": stored(lambda t: t.tokens.get("ref_logprobs")),
            "advantages": stored(lambda t: t.advantages),
            "mask": stored(lambda t: t.loss_mask),
            "sample": tensor([owner], np.int64),
            "ids": tensor([sample.response_ids for sample in samples], np.int64),
        }

        def losses(outputs: dict[str, Tensor], at: slice = slice(None)) -> dict[str, Tensor]:
            logprobs, entropy = outputs["logprobs"], outputs["entropy"]
            # In a step's first update the weights are still the old ones, so the ratio is 1.
            old_logprobs = logprobs.detach() if old is None else old[at]
            more: dict[str, Any] = {name: x if x is None else x[at] for name, x in known.items()}
            more |= {name: outputs.get(name) for name in ("divergence", "teacher_logprobs")}
            tokens = Tokens(logprobs, entropy, old_logprobs, num_samples=len(samples), **more)
            found, total = {}, logprobs.new_zeros(())
            for term in terms:
                if (values := term.function(tokens, self._config)) is not None:
                    weighted = _per_token(values, tokens, term.name) * weights[term][at]
                    found[term.name] = weighted.sum()
                    if term.coefficient:
                        total = total + term.coefficient * found[term.name]
            return found | {"loss": total}

        return losses


def _per_token(loss: Tensor, tokens: Tokens, name: str) -> Tensor:
    if getattr(loss, "shape", None) != tokens.mask.shape:  # A mean would broadcast with no error.
        raise UserError(
            f"{name} must return a tensor with a loss for each token, as tokens.logprobs has. "
            "objective.aggregation takes the mean."
        )
    return loss


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
