"""Validation's statistics, against every possible draw and against a real verl run's figures."""

import math
from collections import Counter
from itertools import combinations, product
from statistics import fmean, pstdev

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassloop.metrics.at_k import majority_chances
from glassloop.metrics.splits import Categories
from glassloop.metrics.validation import validation_metrics
from glassloop.trajectory import Grade, Group, Problem, Trajectory


def group(scores, preds=None, source="s", category=None):
    empty = np.zeros(0)
    grades = [
        Grade(error="raised") if score is None else Grade(score, score >= 0.5, preds and preds[i])
        for i, score in enumerate(scores)
    ]
    samples = [
        Trajectory(0, "", empty, empty, empty, "stop", 0, grade=g, reward=g.score) for g in grades
    ]
    return Group("g", Problem("0", source, category, "", None, {}), empty, samples)


def measure(*groups):
    return validation_metrics(groups, Categories([g.problem.category for g in groups], 20))


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0.3, 1]), st.sampled_from("abcde")), min_size=2, max_size=5
    )
)
def test_statistics_match_every_possible_draw(samples):
    scores, preds = zip(*samples, strict=True)
    row, n = measure(group(scores, preds)), len(samples)
    assert row[f"val-aux/s/score/std@{n}"] == pytest.approx(pstdev(scores))
    for k in {2, min(4, n), n}:
        picks = {"best": [], "worst": [], "maj": []}
        for drawn in product(samples, repeat=k):
            votes = Counter(pred for _, pred in drawn)
            picks["maj"].append(max(drawn, key=lambda sample: votes[sample[1]])[0])
            picks["best"].append(max(drawn)[0])
            picks["worst"].append(min(drawn)[0])
        for name, values in picks.items():
            assert row[f"val-aux/s/score/{name}@{k}/mean"] == pytest.approx(fmean(values), abs=1e-9)
            assert row[f"val-aux/s/score/{name}@{k}/std"] == pytest.approx(pstdev(values), abs=1e-7)
        assert row[f"val-aux/s/acc/pass@{k}"] == pytest.approx(
            fmean(max(c) == 1 for c in combinations(scores, k))
        )


@pytest.mark.parametrize("n", [16, 64, 256])
def test_majority_stays_exact_for_many_samples(n):
    answers = np.random.default_rng(n).geometric(0.15, n).tolist()
    assert majority_chances(answers, n).sum() == pytest.approx(1, abs=1e-9)
    assert majority_chances(range(n), n) == pytest.approx([1 / n] * n)
    p = 7 / 16  # with two answers, the vote is a binomial tail and half of the tie
    binomial = [math.comb(n, c) * p**c * (1 - p) ** (n - c) for c in range(n + 1)]
    found = majority_chances([i < p * n for i in range(n)], n)[: int(p * n)].sum()
    assert found == pytest.approx(sum(binomial[n // 2 + 1 :]) + binomial[n // 2] / 2, abs=1e-10)


def test_the_figures_of_the_reference_run():
    """210 prompts of 16 samples with a single 0, as its `incorrect_format` was."""
    row = measure(group([0] + [1] * 15), *[group([1] * 16)] * 209)
    assert row["val-aux/s/score/mean@16"] == pytest.approx(0.999702, abs=1e-6)
    assert row["val-aux/s/score/std@16"] == pytest.approx(0.00115267, abs=1e-8)
    assert row["val-aux/s/score/worst@16/mean"] == pytest.approx(0.99693, abs=1e-5)
    assert row["val-aux/s/score/worst@16/std"] == pytest.approx(0.00228, abs=1e-5)
    lone = measure(group([1] + [0] * 15))
    assert (round(lone["val-core/s/acc/best@16/mean"], 3), lone["val-aux/s/acc/pass@16"]) == (
        0.644,
        1,
    )


@given(st.integers(0, 999))
def test_identities_at_two_draws(seed):
    rng = np.random.default_rng(seed)
    groups = [group(rng.random(8).tolist(), list(rng.choice(list("abc"), 8))) for _ in range(3)]
    row = {key.removeprefix("val-aux/s/score/"): value for key, value in measure(*groups).items()}
    assert row["best@2/mean"] + row["worst@2/mean"] == pytest.approx(2 * row["mean@8"])
    assert (row["maj@2/mean"], row["maj@2/std"]) == pytest.approx((row["mean@8"], row["std@8"]))
    assert measure(*groups[::-1]) == pytest.approx(measure(*groups))


def test_sources_and_categories_are_kept_apart():
    row = measure(
        group([1], source="a", category="b"),
        group([0], source="a", category="c/d"),
        group([0.25], source="a/b"),
        group([None], source="a"),
    )
    scores = {key: value for key, value in row.items() if "/score/" in key}
    assert scores == {
        "val-aux/a/score/mean@1": 0.5,
        "val-aux/a/%b/score/mean@1": 1,
        "val-aux/a/c%2Fd/score/mean@1": 0,
        "val-aux/a/b/score/mean@1": 0.25,
    }
    assert {key for key in row if key.startswith("val-core")} == {
        "val-core/a/acc/mean@1",
        "val-core/a/b/acc/mean@1",
    }
    assert row["val-aux/a/errors"] == 1


def test_a_failed_sample_is_left_out_and_no_pred_means_no_vote():
    row = measure(group([1, None, 0, None]), group([None] * 4))
    assert (row["val-core/s/acc/mean@4"], row["val-aux/s/errors"]) == (0.5, 6)
    assert all(map(math.isfinite, row.values())) and not any("maj" in key for key in row)
