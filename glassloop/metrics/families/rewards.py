"""Rewards and advantages: what the samples earned, and whether that gives a gradient."""

from collections import Counter

import numpy as np

from glassloop.metrics.batch import Batch
from glassloop.metrics.metric import Metric, mmm
from glassloop.metrics.reducers import mean, sd1, seq, share, smp, total, value
from glassloop.metrics.splits import Split


def _constant_groups(b: Batch) -> Counter[str]:
    low, high = b.group_range(b.sample.reward)
    return Counter(f"{round(reward, 1) + 0.0}" for reward in low[low == high].tolist())  # no -0.0


def _has_signal(b: Batch) -> np.ndarray:
    low, high = b.group_range(b.sample.reward)
    return np.sign(high - low)


# fmt: off
METRICS = [
    Metric("reward/raw_reward", smp, lambda b: b.sample.score,
           "The score, before any penalty.", ("rollout/raw_reward",), Split.OUTCOME),
    Metric("reward/accuracy", smp, lambda b: b.sample.correct,
           "The share of the judged samples that are correct.", (), Split.CATEGORY),
    Metric("reward/count_frac", share, lambda b: None, "The split's size.", (), Split.OUTCOME),
    Metric("reward/all_correct_group_frac", smp, lambda b: b.group_range(b.sample.correct)[0],
           "Groups in which every judged sample is correct.", (), Split.CATEGORY,
           healthy="Near 1, the task is too easy: use harder rows."),
    Metric("reward/all_incorrect_group_frac", smp,
           lambda b: 1 - b.group_range(b.sample.correct)[1],
           "Groups in which none is.", (), Split.CATEGORY,
           healthy="Near 1, the task is too hard or answers are not found: see "
           "`reward/incorrect_format` and the truncation."),
    Metric("reward/signal_group_frac", smp, _has_signal,
           "Groups whose rewards differ. Only these give a policy gradient.", (), Split.CATEGORY,
           healthy="Over 0.1. Below, raise `rollout.samples_per_prompt` or `rollout.max_refills`."),
    Metric("rollout/zero_std/count_<R>", value, _constant_groups,
           "Groups whose rewards all equal R, rounded to one decimal."),
    Metric("reward/errors", total, lambda b: b.sample.failed,
           "Samples on which the reward raised or returned nonsense.",
           healthy="0. Otherwise read the trajectories' `error` column."),
    Metric("reward/timeouts", total, lambda b: b.sample.timed_out,
           "Samples on which it ran out of time.",
           healthy="0. Otherwise raise `reward.timeout_s`."),
    Metric("reward/unjudged", total, lambda b: b.sample.unjudged,
           "Samples for which it returned None."),
    Metric("reward/<name>", smp, lambda b: b.extras,
           "Each further number that a reward returns. The built-in ones give `incorrect_format`, "
           "1 when they find no answer."),
    Metric("rollout/discarded_groups", value, lambda b: b.step.discarded_groups,
           "With refills: groups that were sampled but not trained on."),
    Metric("rollout/sampled_raw_reward", mean, lambda b: b.step.sampled_scores,
           "With refills: the score of all that was sampled, discarded groups included."),
    *mmm("critic/score", lambda b: np.where(b.counts > 0, b.sample.score, np.nan),
         "The score of each response that is not empty."),
    *mmm("critic/rewards", lambda b: np.where(b.counts > 0, b.sample.reward, np.nan),
         "The same after penalties."),

    Metric("reward/rewards", smp, lambda b: b.sample.advantage,
           "A, the reward normalised in its group.",
           ("rollout/rewards", "grpo_loss/advantage_mean")),
    Metric("grpo_loss/advantage_std", sd1, lambda b: b.sample.advantage, "A over samples."),
    Metric("reward/advantages", seq, lambda b: b.advantage, "A.",
           ("reward/returns", "rollout/advantages", "rollout/returns")),
    *mmm("critic/advantages", lambda b: b.advantage,
         "A over tokens. The mean is negative when worse answers are longer.", "critic/returns"),
]
# fmt: on
