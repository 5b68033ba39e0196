"""Engine mismatch: whether the trainer scores the distribution that the engine sampled."""

import numpy as np

from glassloop.metrics.batch import Batch, Unmeasured, bounded_exp
from glassloop.metrics.metric import Metric, mmm
from glassloop.metrics.reducers import (
    highest,
    lowest,
    mean,
    pearson,
    sd0,
    sd1,
    seq,
    smp,
    tok,
    value,
)
from glassloop.metrics.splits import Split


def _altered(b: Batch) -> np.ndarray:
    if b.objective.importance == "none":
        raise Unmeasured
    low, high = b.objective.importance_bounds
    return (b.weight > high) | (b.weight < (low if b.objective.importance_mode == "mask" else 0))


def _probabilities(b: Batch) -> tuple[np.ndarray, np.ndarray]:
    return np.exp(b.token.old_logprobs), np.exp(b.token.rollout_logprobs)


def _probability_gap(b: Batch) -> np.ndarray:
    return np.abs(np.subtract(*_probabilities(b)))


def _clamped(b: Batch) -> np.ndarray:
    return np.clip(b.weight, 1 / b.objective.importance_max, b.objective.importance_max)


def _effective_share(b: Batch) -> float:
    weights = _clamped(b)
    return weights.sum() ** 2 / (len(weights) * np.square(weights).sum())


def _outside(b: Batch, above: bool, by_sample: bool) -> np.ndarray:
    """1 for each weight beyond a bound: a sample's mean weight, or each token's own."""
    weights = b.means(b.weight) if by_sample or b.objective.importance == "sequence" else b.weight
    high = b.objective.importance_max
    return np.where(np.isnan(weights), np.nan, weights > high if above else weights < 1 / high)


def _staleness(b: Batch) -> np.ndarray:
    return b.step.trained_version - b.token.policy_version


_FIX = "Above that, set `rollout.top_p=1` and no `top_k`, and check `rollout.engine_args`."

# fmt: off
METRICS = [
    Metric("train_inference_mismatch/train_rollout_logprob_abs_diff", seq, lambda b: abs(b.gap),
           "abs(d).", ("train/train_rollout_logprob_abs_diff",), Split.POSITION,
           healthy=f"Under 1e-4 in float32, and near `rounding_noise` in 16 bits. {_FIX}"),
    Metric("train_inference_mismatch/rounding_noise", value, lambda b: b.step.rounding_noise,
           "The mean abs difference in log-prob between two of the trainer's passes that only "
           "round differently, on 1 sample in 64. In float32 it is not measured, and taken as 0."),
    Metric("train_inference_mismatch/train_rollout_logprob_diff", seq, lambda b: -b.gap,
           "roll - old.", ("train/train_rollout_logprob_diff",), Split.POSITION),
    Metric("train_inference_mismatch/tis", seq, lambda b: b.token_weight,
           "e^d, not truncated.", ("train/tis",), Split.OUTCOME),
    Metric("train_inference_mismatch/tis_abs", seq, lambda b: abs(b.token_weight - 1),
           "abs(e^d - 1).", ("train/tis_abs",), Split.OUTCOME),
    Metric("train_inference_mismatch/tis_clipfrac", seq, _altered,
           "Tokens whose weight was truncated or masked.", ("train/tis_clipfrac",), Split.OUTCOME),
    Metric("train_inference_mismatch/rollout_log_probs", seq, lambda b: b.token.rollout_logprobs,
           "roll.", ("rollout/rollout_log_probs",)),
    Metric("train_inference_mismatch/fresh_logprob_abs_diff", tok,
           lambda b: np.where(_staleness(b) == 0, abs(b.gap), np.nan),
           "With `rollout.carry_over`: abs(d) on the tokens that the current weights sampled. The "
           "other metrics here also hold the older tokens' drift.",
           healthy="As `train_rollout_logprob_abs_diff` without carry-over."),
    Metric("rollout/staleness/mean", tok, _staleness,
           "With `rollout.carry_over`: the steps since the weights that sampled a token."),
    Metric("rollout/staleness/max", highest, _staleness,
           "The same. It never exceeds `rollout.max_staleness`."),
    Metric("rollout/stale_token_frac", tok, lambda b: 1.0 * (_staleness(b) > 0),
           "Tokens that older weights sampled."),

    Metric("training/rollout_probs_diff_mean", tok, _probability_gap, "abs(e^old - e^roll).",
           healthy=f"Under 0.005, or 0.02 for a small model in bfloat16. {_FIX}"),
    Metric("training/rollout_probs_diff_max", highest, _probability_gap, "The same."),
    Metric("training/rollout_probs_diff_std", sd1, _probability_gap, "The same."),
    Metric("training/rollout_probs_diff_valid", value, lambda b: len(b.gap) > 0,
           "1 if the step has any token, else 0."),
    Metric("training/rollout_actor_probs_pearson_corr", pearson, _probabilities,
           "e^old against e^roll."),

    Metric("rollout_corr/kl", tok, lambda b: -b.gap,
           "-d, an estimate of KL(engine, trainer) that can be negative."),
    Metric("rollout_corr/k3_kl", tok, lambda b: np.expm1(b.gap) - b.gap,
           "e^d - d - 1, an estimate that cannot.", (), Split.OUTCOME,
           healthy="Near 2e-4 for a dense model in bfloat16. If it grows, keep "
           "`objective.importance` on and find where with the splits."),
    Metric("rollout_corr/chi2_token", tok, lambda b: b.token_weight**2 - 1, "e^2d - 1."),
    Metric("rollout_corr/chi2_seq", smp, lambda b: bounded_exp(b.sums(b.gap)) ** 2 - 1,
           "exp(2 sum d) - 1."),
    Metric("rollout_corr/training_log_ppl", seq, lambda b: -b.token.old_logprobs, "-old."),
    Metric("rollout_corr/rollout_log_ppl", seq, lambda b: -b.token.rollout_logprobs, "-roll."),
    Metric("rollout_corr/training_ppl", smp, lambda b: np.exp(-b.means(b.token.old_logprobs)),
           "Each response's perplexity under the trainer."),
    Metric("rollout_corr/rollout_ppl", smp, lambda b: np.exp(-b.means(b.token.rollout_logprobs)),
           "The same under the engine."),
    Metric("rollout_corr/log_ppl_diff", smp, lambda b: -b.means(b.gap),
           "D, a response's mean of -d."),
    Metric("rollout_corr/log_ppl_abs_diff", smp, lambda b: abs(b.means(b.gap)), "abs(D)."),
    Metric("rollout_corr/log_ppl_diff_max", highest, lambda b: -b.means(b.gap), "D."),
    Metric("rollout_corr/log_ppl_diff_min", lowest, lambda b: -b.means(b.gap), "D."),
    Metric("rollout_corr/ppl_ratio", smp, lambda b: np.exp(-b.means(b.gap)), "e^D."),

    *mmm("rollout_corr/rollout_is", lambda b: b.weight, "w over tokens.", joint="_"),
    Metric("rollout_corr/rollout_is_std", sd0, _clamped, "v, which is w clamped to [1/C, C]."),
    Metric("rollout_corr/rollout_is_eff_sample_size", value, _effective_share,
           "tok(v)^2 / tok(v^2).",
           healthy="Near 1. Under 0.3, a few tokens own the gradient: remove the mismatch's "
           "cause, or set `objective.importance=token`."),
    Metric("rollout_corr/rollout_is_ratio_fraction_high", mean, lambda b: _outside(b, True, False),
           "Tokens with w > C; responses, with sequence weights."),
    Metric("rollout_corr/rollout_is_ratio_fraction_low", mean, lambda b: _outside(b, False, False),
           "The same with w < 1/C."),
    *mmm("rollout_corr/rollout_is_seq", lambda b: b.means(b.weight),
         "A response's mean w.", joint="_"),
    Metric("rollout_corr/rollout_is_seq_std", sd1, lambda b: b.means(b.weight), "The same."),
    Metric("rollout_corr/rollout_is_seq_max_deviation", highest,
           lambda b: abs(b.means(b.weight) - 1), "Its distance from 1."),
    Metric("rollout_corr/rollout_is_seq_fraction_high", smp, lambda b: _outside(b, True, True),
           "Responses whose mean w is over C."),
    Metric("rollout_corr/rollout_is_seq_fraction_low", smp, lambda b: _outside(b, False, True),
           "Responses whose mean w is under 1/C."),
]
# fmt: on
