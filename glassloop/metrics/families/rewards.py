"""Rewards and advantages: what the samples earned, and whether that gives a gradient."""

from collections import Counter

import numpy as np

from glassloop.metrics.batch import Batch, Unmeasured
from glassloop.metrics.metric import Metric, statistics, step_stat
from glassloop.metrics.reducers import mean, sample_mean, sample_share, scalar, sequence_mean, total
from glassloop.metrics.splits import Split


def _constant_groups(b: Batch) -> Counter[str]:
    low, high = b.group_range(b.sample.reward)
    return Counter(f"{round(reward, 1) + 0.0}" for reward in low[low == high].tolist())  # no -0.0


def _has_signal(b: Batch) -> np.ndarray:
    low, high = b.group_range(b.sample.reward)
    return np.sign(high - low)


def _has_advantage(b: Batch) -> np.ndarray:
    used = b.from_pieces(lambda piece: piece.sums(piece.advantage != 0)) > 0
    if not used.any() and np.isnan(b.sample.reward).all():
        raise Unmeasured("reward")  # as in distillation
    return b.group_range(np.where(used | ~np.isnan(b.sample.reward), used, np.nan))[1]


# fmt: off
METRICS = [
    Metric("reward/raw_reward", sample_mean, lambda b: b.sample.score, "The score that the reward "
           "gives a sample, before any penalty.", ("rollout/raw_reward",), Split.OUTCOME,
           chart="category"),
    Metric("reward/accuracy", sample_mean, lambda b: b.sample.correct,
           "The share of the judged samples that are correct.", (), Split.CATEGORY),
    Metric("reward/count_frac", sample_share, lambda b: None,
           "The share of the step's samples that are in this split.", (), Split.OUTCOME),
    Metric("reward/all_correct_group_frac", sample_mean,
           lambda b: b.group_range(b.sample.correct)[0],
           "The share of groups in which every judged sample is correct.", (), Split.CATEGORY,
           healthy="Well under 1. Near 1, the task is too easy: use harder rows."),
    Metric("reward/all_incorrect_group_frac", sample_mean,
           lambda b: 1 - b.group_range(b.sample.correct)[1],
           "The share of groups in which no judged sample is correct.", (), Split.CATEGORY,
           healthy="Well under 1. Near 1, the task is too hard or the reward finds no answers: see "
           "`reward/incorrect_format` and `response_stats/truncated_frac`."),
    Metric("reward/signal_group_frac", sample_mean, _has_signal, "The share of groups whose "
           "rewards differ. Under GRPO's advantages, only these give a policy gradient.", (),
           Split.CATEGORY, chart="whole",
           healthy="Over 0.1. Otherwise raise `rollout.samples_per_prompt` or "
           "`rollout.max_refills`."),
    Metric("reward/advantage_group_frac", sample_mean, _has_advantage, "The share of groups in "
           "which some token's advantage is not 0. With your own estimator, this is the share "
           "that gives a policy gradient."),
    Metric("rollout/zero_std/count_<R>", scalar, _constant_groups,
           "The number of groups whose rewards all equal the number that ends the key, rounded to "
           "one decimal."),
    Metric("reward/errors", total, lambda b: b.sample.failed,
           "The number of samples on which the reward raised or returned an invalid result.",
           healthy="0. Otherwise read the trajectories' `error` column."),
    Metric("reward/timeouts", total, lambda b: b.sample.timed_out, "The number of samples on which "
           "the reward timed out. Under a built-in reward they count as wrong.",
           healthy="0. Otherwise raise `reward.timeout_s`."),
    Metric("reward/unjudged", total, lambda b: b.sample.unjudged,
           "The number of samples for which the reward returned None."),
    Metric("reward/<name>", sample_mean, lambda b: b.extras, "An extra number that the reward "
           "returns. Built-in rewards return `incorrect_format`: 1 when they find no answer."),
    Metric("reward_parts/<name>", sample_mean, lambda b: b.parts,
           "The score that each part of a mixed reward gives, before its weight."),
    step_stat("rollout/discarded_groups",
              "With `rollout.max_refills`: the number of groups sampled but not trained on."),
    Metric("rollout/sampled_raw_reward", mean, lambda b: b.step.sampled_scores,
           "With `rollout.max_refills`: the mean score of all samples, even discarded ones."),
    *statistics("critic/score/{}", lambda b: np.where(b.counts > 0, b.sample.score, np.nan),
                "the scores of non-empty responses, before penalties."),
    *statistics("critic/rewards/{}", lambda b: np.where(b.counts > 0, b.sample.reward, np.nan),
                "the rewards of non-empty responses, after penalties."),

    Metric("reward/rewards", sample_mean, lambda b: b.sample.advantage, "The advantage: a sample's "
           "reward relative to its group.", ("rollout/rewards", "grpo_loss/advantage_mean")),
    *statistics("grpo_loss/advantage_{}", lambda b: b.sample.advantage, "the advantages.", "std"),
    Metric("reward/advantages", sequence_mean, lambda b: b.advantage, "The advantage of non-empty "
           "responses.", ("reward/returns", "rollout/advantages", "rollout/returns")),
    *statistics("critic/advantages/{}", lambda b: b.advantage, "the advantage over all tokens. "
                "It is negative when worse responses are longer.", "mean", "critic/returns/{}"),
    *statistics("critic/advantages/{}", lambda b: b.advantage, "the advantage over all tokens.",
                "max min", "critic/returns/{}"),
]
# fmt: on
