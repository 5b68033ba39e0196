"""The cap on validation's splits, and the summaries of many sources."""

from base64 import b64decode
from fnmatch import fnmatchcase
from statistics import fmean

import numpy as np
import pytest
from support.reports import Characters, ids_of

from glassloop import UserError, load_config
from glassloop.configs.schema import MetricsConfig, ObjectiveConfig
from glassloop.console import Console
from glassloop.metrics import logbook, trajectories
from glassloop.metrics.display import format_validation
from glassloop.metrics.progress import LEFT_OUT, Validations
from glassloop.metrics.report.curves import Curves
from glassloop.metrics.reporter import Reporter
from glassloop.metrics.splits import Categories
from glassloop.metrics.validation import validate
from glassloop.trajectory import Grade, Group, Problem, Trajectory

CATEGORIES = Categories("wxyz", 20)
# The categories of each source's prompts. That makes four sources and six pairs.
DATA = {"b": "xy", "other": "x", "big": "xyy", "a": "xx"}


def made_up(seed=0, data=DATA):
    rng, ids, groups = np.random.default_rng(seed), ids_of("ab"), []
    for source, category in ((source, c) for source, own in data.items() for c in own):
        samples = []
        for repetition, score in enumerate(rng.random(2).tolist()):
            sample = Trajectory(repetition, "ab", ids, None, ids > 0, "stop", 0, reward=score)
            sample.grade, sample.tokens = Grade(score, score > 0.5), {"divergence": rng.random(2)}
            samples.append(sample)
        problem = Problem(str(len(groups)), source, category, "?", None, {})
        groups.append(Group(problem.instance_id, problem, ids, samples))
    return groups


def validated(groups, *limit):
    return validate(groups, CATEGORIES, ObjectiveConfig(), True, *limit)


def prompts(row):
    return {key[8:-8]: n for key, n in row.items() if key.endswith("/prompts")}


def test_at_the_cap_nothing_changes_and_the_default_holds_mmlu():
    assert validated(made_up(), 10) == validated(made_up()) and validated(made_up(), 9).warning
    mmlu = made_up(data={f"subject{number}": "wxyz" for number in range(57)})
    found = validated(mmlu, MetricsConfig().max_validation_splits)
    assert len(prompts(found.metrics)) == 57 * 5 and not found.warning


def test_categories_go_first_and_their_sources_keep_their_values():
    found, whole = validated(made_up(), 7), validated(made_up()).metrics
    sources = {source: len(own) for source, own in DATA.items()}
    assert prompts(found.metrics) == sources | {"big/x": 1, "big/y": 2, "a/x": 2}
    gone = [
        f"val-aux/{s}/{gkd}{c}/" for s, c in ("bx", "by", ("other", "x")) for gkd in ("", "gkd/")
    ]
    kept = {key: value for key, value in whole.items() if not key.startswith(tuple(gone))}
    assert found.metrics == kept | {LEFT_OUT: 3}
    assert "b/x, b/y, other/x" in found.warning and "max_validation_splits=10" in found.warning


def test_the_smallest_sources_are_pooled_whatever_the_order_and_the_scores():
    groups = made_up()
    found = validated(groups, 3)
    assert prompts(found.metrics) == {"big": 3, "a": 2, "%other": 3}
    assert prompts(validated(made_up(seed=1)[::-1], 3).metrics) == prompts(found.metrics)
    pooled = [t for g in groups if g.problem.source in ("b", "other") for t in g.trajectories]
    assert found.metrics["val-aux/%other/score/mean@2"] == pytest.approx(
        fmean(sample.reward for sample in pooled)
    )
    assert found.metrics["val-core/%other/gkd/loss"] == pytest.approx(
        np.mean([sample.tokens["divergence"] for sample in pooled])
    )
    assert "2 small sources go under `%other`: b, other" in found.warning


def run(folder, wanted, steps):
    """Validate at these steps under a cap of 3, after any that the folder has."""
    settings = ["model.name=made-up", "reward.name=exact", "run.wandb=off"]
    settings += ["metrics={max_validation_splits: 3, report: false}", f"train.keep_best={wanted}"]
    with Console() as console:
        reporter = Reporter(load_config(None, settings), folder, Characters(), CATEGORIES, console)
        with reporter.writing(first_step=len(trajectories.saved_steps(folder, True))):
            for step in steps:
                reporter.validation(step, made_up(step), {"testing": step})
    return reporter


def ranking(reporter, steps):
    left = set(steps)
    while best := reporter.best_step(left):
        left.remove(best)
        yield best


@pytest.mark.parametrize(
    ("wanted", "sign"),
    [
        ("val-aux/b/y/score/mean@2", 1),
        ("val-aux/big/score/mean@2", 1),
        ("-val-aux/*/score/mean@2", -1),
        ("val-core/*/gkd/loss", -1),
        ("timing_s/*", 1),
    ],
)
def test_keep_best_ranks_as_without_the_cap_also_after_a_resume(wanted, sign, tmp_path):
    def plain(step):
        row = validated(made_up(step)).metrics | {"timing_s/testing": step}
        return sign * fmean(n for key, n in row.items() if fnmatchcase(key, wanted.lstrip("-")))

    run(tmp_path, wanted, [1, 2, 3])
    steps = range(1, 6)
    assert list(ranking(run(tmp_path, wanted, [4, 5]), steps)) == sorted(steps, key=plain)[::-1]


def test_a_new_keep_best_waits_for_a_validation_and_a_wrong_one_is_refused(tmp_path, capfd):
    run(tmp_path, "val-aux/*/score/mean@2", [1, 2])
    assert capfd.readouterr().out.count("max_validation_splits=10") == 1
    assert len(list(logbook.read_rows(tmp_path / logbook.NAME))) == 2
    stored = trajectories.read_step(tmp_path, 1, True)
    assert {row["source"] for row in stored} == DATA.keys()
    assert run(tmp_path, "val-aux/b/score/mean@2", []).best_step({1, 2}) is None
    assert run(tmp_path, "val-aux/b/score/mean@2", [3]).best_step({1, 2, 3}) == 3
    with pytest.raises(UserError, match="does not log"):
        run(tmp_path, "val-aux/c/score/mean@2", [4]).best_step({4})


def test_many_sources_are_summed_up_by_the_mean_of_all_prompts():
    data, validations, divergences = (
        {f"s{n}": "x" * (1 + n % 3) for n in range(30)},
        Validations(),
        [],
    )
    for step in range(3):
        groups = made_up(step, data)
        found = validated(groups, 12)
        validations.add({"step": step} | found.metrics)
        samples = [sample for group in groups for sample in group.trajectories]
        divergences.append(np.mean([sample.tokens["divergence"] for sample in samples]))
    accuracy, line = fmean(t.grade.correct for t in samples), format_validation(2, found)
    assert f"all sources: acc/mean@2 {accuracy:.3f}" in line and len(line) < 150
    mean, _, divergence = validations.results()
    assert mean.last == (2, pytest.approx(accuracy))
    assert divergence.best == (np.argmin(divergences), pytest.approx(min(divergences)))


def test_the_report_averages_validations_of_minor_keys_to_fit():
    curves = Curves()
    for step in range(400):
        row = {f"val-aux/{n}/score/mean@1": step for n in range(5)} | {"val-core/a": step}
        curves.add(step, {"reward": 0} | (row if step % 10 == 0 else {}))
    packed = curves.pack(budget=1100)

    def drawn(key):
        return np.frombuffer(b64decode(packed["curves"][key][1]), "<f4").tolist()

    assert drawn("val-aux/0/score/mean@1") == list(range(5, 400, 20))
    assert drawn("val-core/a") == list(range(0, 400, 10)) and "2 validations" in packed["thinned"]
