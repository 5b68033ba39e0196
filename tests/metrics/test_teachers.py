"""The gap metrics of a run with several teachers, against a plain loop."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tiny import configure, make_groups

from glassloop.configs.schema import ObjectiveConfig
from glassloop.metrics.report.charts import lay_out
from glassloop.metrics.splits import Categories
from glassloop.metrics.training import TrainingMetrics
from glassloop.metrics.validation import validate
from glassloop.trajectory import TEACHER_COLUMNS, Hint

COLUMNS = {"loss": "divergence", "teacher_student_gap": "teacher_gap"} | {
    name: name for name in TEACHER_COLUMNS[3:]
}
# Each group's source, category and teacher.
MIXED = [
    ("sums", "easy", "Qwen3-8B"),
    ("sums", "hard", "Qwen3-8B"),
    ("code", "easy", "org/coder"),
    ("chat", "easy", None),
]
LABELS = {"Qwen3-8B": "teacher_Qwen3-8B", "org/coder": "teacher_org%2Fcoder"}


def taught_groups(kinds, named=True):
    rng, groups = np.random.default_rng(0), make_groups([[1, -1, 1]] * len(kinds))
    for group, (source, category, teacher) in zip(groups, kinds, strict=True):
        group.problem = replace(group.problem, source=source, category=category)
        for sample in group.trajectories if teacher else ():
            sample.teacher_name = teacher if named else None
            sample.tokens = {name: rng.random(len(sample.loss_mask)) for name in TEACHER_COLUMNS}
        group.trajectories[0].loss_mask[0] = False
    return groups


def categories_of(groups):
    return Categories([group.problem.category for group in groups], 20)


def in_training(groups, *settings, **step_stats):
    metrics = TrainingMetrics(configure("unset", *settings), categories_of(groups), pytest.fail)
    return metrics.measure(1, groups, step_stats, {"step": 1})


def in_validation(groups):
    return validate(groups, categories_of(groups), ObjectiveConfig(), graded=True).metrics


def plain_gaps(groups, prefix):
    values = {}
    for sample in (sample for group in groups for sample in group.trajectories):
        for name, column in COLUMNS.items() if sample.teacher_name else ():
            for value, written in zip(sample.tokens[column], sample.loss_mask, strict=True):
                if written:
                    key = f"{prefix}gkd/{LABELS[sample.teacher_name]}/{name}"
                    values.setdefault(key, []).append(value)
    return {key: fmean(found) for key, found in values.items()}


def test_training_adds_each_teachers_gaps_and_changes_no_other_key():
    groups = taught_groups(MIXED)
    expected = plain_gaps(groups, "")
    assert len(expected) == 16
    assert in_training(groups) == pytest.approx(in_training(taught_groups(MIXED, False)) | expected)


def test_validation_adds_each_teachers_gaps_under_each_source():
    groups, expected = taught_groups(MIXED), in_validation(taught_groups(MIXED, named=False))
    for source in ("sums", "code"):
        own = [group for group in groups if group.problem.source == source]
        expected |= plain_gaps(own, f"val-aux/{source}/")
    assert in_validation(groups) == pytest.approx(expected)


def test_a_run_with_one_teacher_has_no_teacher_split():
    groups = taught_groups(MIXED, named=False)
    keys = [*in_training(groups), *in_validation(groups)]
    assert "gkd/loss" in keys and "val-core/sums/gkd/loss" in keys
    assert not [key for key in keys for part in key.split("/")[:-1] if "teacher" in part]


NAMES = st.lists(
    st.sampled_from(["x", "%78", "/", "%2F", "correct", "数"]), min_size=2, unique=True
)


@given(NAMES)
def test_a_category_keeps_its_keys_when_a_teacher_has_its_name(names):
    kinds = [("s", f"teacher_{a}", b) for a, b in zip(names, names[::-1], strict=True)]
    for measure in (in_training, in_validation):
        before, after = (measure(taught_groups(kinds, named)) for named in (False, True))
        assert after.items() >= before.items()
        assert len(after) - len(before) == len(names) * len(COLUMNS)


def test_the_report_tells_a_teacher_from_a_category():
    groups = taught_groups([("s", "teacher_x", "x"), ("s", "other", "y")])
    for row, name in ((in_training(groups), "gkd/loss"), (in_validation(groups), "val/gkd/loss")):
        (chart,) = (chart for chart in lay_out(row) if chart["name"] == name)
        splits = {line["key"].split("/")[-2]: line["split"] for line in chart["lines"]}
        parts = "teacher_x", "%74eacher_x", "teacher_y"
        assert [splits[part] for part in parts] == ["category", "teacher", "teacher"]


def test_hint_metrics_follow_the_steps_statistics():
    groups = taught_groups(MIXED)
    groups[0].trajectories[0].hint = Hint(np.zeros(1), has_solution=True, has_feedback=False)
    row = in_training(groups, uses_hints=True)
    assert row["self_distillation/reprompt_sample_fraction"] == pytest.approx(1 / 12)
    assert row["self_distillation/dynamic_weighting_enabled"] == 0
    assert not [key for key in in_training(groups) if key.startswith("self_distillation/")]
