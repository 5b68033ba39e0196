"""Validation's statistics, against every possible draw and against figures worked by hand."""

import math
from collections import Counter
from itertools import combinations, product
from statistics import fmean, pstdev

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassloop.configs.schema import ObjectiveConfig
from glassloop.metrics.at_k import majority_chances
from glassloop.metrics.splits import Categories
from glassloop.metrics.validation import validate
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


def validated(*groups):
    categories = Categories([g.problem.category for g in groups], 20)
    return validate(groups, categories, ObjectiveConfig(), graded=True)


def measure(*groups):
    return validated(*groups).metrics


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


def test_one_wrong_sample_among_many_prompts():
    row = measure(group([0] + [1] * 7), *[group([1] * 8)] * 49)
    never_drawn = (7 / 8) ** 8
    expected = {
        "mean@8": 1 - 1 / 400,
        "std@8": math.sqrt(7 / 64) / 50,
        "worst@8/mean": (never_drawn + 49) / 50,
        "worst@8/std": math.sqrt(never_drawn * (1 - never_drawn)) / 50,
    }
    assert {name: row[f"val-aux/s/score/{name}"] for name in expected} == pytest.approx(expected)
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


def test_it_names_the_main_accuracies_and_counts_the_samples_with_no_score():
    found = validated(group([1, None], ["a", "b"], source="errors"), group([0, 1], source="std"))
    assert found.accuracies == [
        "val-core/errors/acc/mean@2",
        "val-core/errors/acc/best@2/mean",
        "val-core/errors/acc/maj@2/mean",
        "val-core/std/acc/mean@2",
        "val-core/std/acc/best@2/mean",
    ]
    assert found.unscored == 1 and not any("gkd" in key for key in found.metrics)


def test_a_failed_sample_is_left_out_and_no_pred_means_no_vote():
    row = measure(group([1, None, 0, None]), group([None] * 4))
    assert (row["val-core/s/acc/mean@4"], row["val-aux/s/errors"]) == (0.5, 6)
    assert all(map(math.isfinite, row.values())) and not any("maj" in key for key in row)
