"""Engine mismatch: whether the trainer scores the distribution that the engine sampled."""

from functools import partial

import numpy as np

from glassloop.metrics.batch import Batch, Unmeasured, bounded_exp
from glassloop.metrics.metric import Metric, statistics, step_stat
from glassloop.metrics.reducers import (
    mean,
    pearson,
    population_std,
    sample_mean,
    scalar,
    sequence_mean,
    token_mean,
)
from glassloop.metrics.splits import Split


def _altered(b: Batch) -> np.ndarray:
    if b.objective.importance == "none":
        raise Unmeasured
    low, high = b.objective.importance_bounds
    return (b.weight > high) | (b.weight < (low if b.objective.importance_mode == "mask" else 0))


def _probability_gap(b: Batch) -> np.ndarray:
    return np.abs(np.subtract(*b.probabilities))


def _clamped(b: Batch) -> np.ndarray:
    return np.clip(b.weight, 1 / b.objective.importance_max, b.objective.importance_max)


def _effective_share(b: Batch) -> float:
    def sums(piece: Batch) -> list[list[float]]:
        weights = _clamped(piece)
        return [[len(weights), weights.sum(), np.square(weights).sum()]]

    count, total, squares = b.from_pieces(sums).sum(axis=0)
    return total**2 / (count * squares)


def _outside(side: str, by_sample: bool, b: Batch) -> np.ndarray:
    """1 where a weight is beyond its bound. The weight is a sample's mean, or a token's own."""
    weights = b.means(b.weight) if by_sample or b.objective.importance == "sequence" else b.weight
    high = b.objective.importance_max
    beyond = weights > high if side == "high" else weights < 1 / high
    return np.where(np.isnan(weights), np.nan, beyond)


def _staleness(b: Batch) -> np.ndarray:
    return b.step.trained_version - b.token.policy_version


_FIX = "Above that, set `rollout.top_p=1` and no `top_k`, and check `rollout.engine_args`."
_RATIO = "a token's probability under the trainer over that under the engine"
_PROB_GAP = "absolute difference between a token's probability under trainer and engine."
_LOG_PPL_GAP = "a response's log-perplexity under the trainer minus that under the engine."
_STALENESS = "the number of steps by which the weights that sampled a token lag the trainer's."
_ASYNC = "With `rollout.carry_over` or `rollout.servers`"
_BOUNDS = {"high": "above `objective.importance_max`", "low": "below 1/`objective.importance_max`"}

# fmt: off
METRICS = [
    Metric("train_inference_mismatch/train_rollout_logprob_abs_diff", sequence_mean,
           lambda b: abs(b.gap), "The absolute difference between a token's log-prob under the "
           "trainer and under the sampling engine.", ("train/train_rollout_logprob_abs_diff",),
           Split.POSITION, chart="position",
           healthy=f"Under 1e-4 in float32, and near `rounding_noise` in 16 bits. {_FIX}"),
    step_stat("train_inference_mismatch/rounding_noise", "The mismatch that rounding alone causes: "
              "the mean absolute log-prob difference between two trainer passes that differ only "
              "in rounding, on 1 sample in 64. In float32 it is not measured, and taken as 0."),
    Metric("train_inference_mismatch/train_rollout_logprob_diff", sequence_mean, lambda b: -b.gap,
           "A token's log-prob under the sampling engine minus that under the trainer.",
           ("train/train_rollout_logprob_diff",), Split.POSITION),
    Metric("train_inference_mismatch/tis", sequence_mean, lambda b: b.token_weight,
           f"The importance ratio before truncation: {_RATIO}.", ("train/tis",), Split.OUTCOME),
    Metric("train_inference_mismatch/tis_abs", sequence_mean, lambda b: abs(b.token_weight - 1),
           f"The distance from 1 of {_RATIO}.", ("train/tis_abs",), Split.OUTCOME),
    Metric("train_inference_mismatch/tis_clipfrac", sequence_mean, _altered,
           "The share of tokens whose importance weight was truncated or masked.",
           ("train/tis_clipfrac",), Split.OUTCOME),
    Metric("train_inference_mismatch/rollout_log_probs", sequence_mean,
           lambda b: b.token.rollout_logprobs, "The sampling engine's log-prob of a sampled token.",
           ("rollout/rollout_log_probs",)),
    Metric("train_inference_mismatch/fresh_logprob_abs_diff", token_mean,
           lambda b: np.where(_staleness(b) == 0, abs(b.gap), np.nan),
           f"{_ASYNC}: the absolute log-prob difference of trainer and engine on tokens that the "
           "current weights sampled. Other mismatch metrics include older tokens.",
           healthy="As for `train_rollout_logprob_abs_diff` in a run without carry-over."),
    step_stat("train_inference_mismatch/sync_logprob_abs_diff", "With `rollout.servers`: the "
              "absolute log-prob difference of the trainer and the furthest server, right after "
              "the last sync, on up to 48 tokens that both scored. Staleness has no part in it.",
              stat="sync_gap"),
    Metric("rollout/staleness/mean", token_mean, _staleness,
           f"{_ASYNC}: {_STALENESS} It never exceeds `rollout.max_staleness`."),
    *statistics("rollout/staleness/{}", _staleness, _STALENESS, "max"),
    Metric("rollout/stale_token_frac", token_mean, lambda b: 1.0 * (_staleness(b) > 0),
           "The share of tokens that were sampled by weights older than the trainer's."),

    Metric("training/rollout_probs_diff_mean", token_mean, _probability_gap, f"The {_PROB_GAP}",
           healthy=f"Under 0.005, or 0.02 for a small model in bfloat16. {_FIX}"),
    *statistics("training/rollout_probs_diff_{}", _probability_gap, f"the {_PROB_GAP}", "max std"),
    Metric("training/rollout_probs_diff_valid", scalar,
           lambda b: b.from_pieces(lambda piece: [len(piece.gap)]).any(),
           "1 if the step has any token to compare, else 0."),
    Metric("training/rollout_actor_probs_pearson_corr", pearson, lambda b: b.probabilities,
           "The correlation between the tokens' probabilities under the trainer and the engine."),

    Metric("rollout_corr/kl", token_mean, lambda b: -b.gap, "The KL from the sampling engine to "
           "the trainer, estimated by the difference of their log-probs. It can be negative."),
    Metric("rollout_corr/k3_kl", token_mean, lambda b: np.expm1(b.gap) - b.gap,
           "The KL from the sampling engine to the trainer, by the k3 estimator, which is never "
           "negative.", (), Split.OUTCOME, chart="whole", healthy="Near 2e-4 for a dense model in "
           "bfloat16. If it grows, keep `objective.importance` on and look for it in the splits."),
    Metric("rollout_corr/chi2_token", token_mean, lambda b: b.token_weight**2 - 1,
           "The chi-squared divergence per token: the squared importance ratio, minus 1."),
    Metric("rollout_corr/chi2_seq", sample_mean, lambda b: bounded_exp(b.sums(b.gap)) ** 2 - 1,
           "The chi-squared divergence per response: the squared product of its ratios, minus 1."),
    Metric("rollout_corr/training_log_ppl", sequence_mean, lambda b: -b.token.old_logprobs,
           "A response's log-perplexity under the trainer."),
    Metric("rollout_corr/rollout_log_ppl", sequence_mean, lambda b: -b.token.rollout_logprobs,
           "A response's log-perplexity under the sampling engine."),
    Metric("rollout_corr/training_ppl", sample_mean,
           lambda b: np.exp(-b.means(b.token.old_logprobs)),
           "A response's perplexity under the trainer."),
    Metric("rollout_corr/rollout_ppl", sample_mean,
           lambda b: np.exp(-b.means(b.token.rollout_logprobs)),
           "A response's perplexity under the sampling engine."),
    Metric("rollout_corr/log_ppl_diff", sample_mean, lambda b: -b.means(b.gap),
           f"The mean of {_LOG_PPL_GAP}"),
    Metric("rollout_corr/log_ppl_abs_diff", sample_mean, lambda b: abs(b.means(b.gap)),
           f"The absolute value of {_LOG_PPL_GAP}"),
    *statistics("rollout_corr/log_ppl_diff_{}", lambda b: -b.means(b.gap), _LOG_PPL_GAP, "max min"),
    Metric("rollout_corr/ppl_ratio", sample_mean, lambda b: np.exp(-b.means(b.gap)),
           "A response's perplexity under the trainer, divided by that under the engine."),

    *statistics("rollout_corr/rollout_is_{}", lambda b: b.weight,
                "the tokens' importance weights, before truncation or masking."),
    Metric("rollout_corr/rollout_is_std", population_std, _clamped, "The standard deviation of the "
           "importance weights, clamped between `objective.importance_max` and its inverse."),
    Metric("rollout_corr/rollout_is_eff_sample_size", scalar, _effective_share,
           "The effective sample size, as a share of the tokens: the squared mean of the clamped "
           "importance weights over their mean square.", healthy="Near 1. Under 0.3, a few tokens "
           "dominate the gradient: remove the mismatch, or set `objective.importance=token`."),
    *statistics("rollout_corr/rollout_is_seq_{}", lambda b: b.means(b.weight),
                "each response's average importance weight.", "mean max min std"),
    *statistics("rollout_corr/rollout_is_seq_{}_deviation", lambda b: abs(b.means(b.weight) - 1),
                "the distance from 1 of a response's average importance weight.", "max"),
    *(Metric(f"rollout_corr/rollout_is_ratio_fraction_{side}", mean, partial(_outside, side, False),
             f"The share of importance weights {bound}. A sequence weight counts once.")
      for side, bound in _BOUNDS.items()),
    *(Metric(f"rollout_corr/rollout_is_seq_fraction_{side}", sample_mean,
             partial(_outside, side, True),
             f"The share of responses whose average importance weight is {bound}.")
      for side, bound in _BOUNDS.items()),
]
# fmt: on
