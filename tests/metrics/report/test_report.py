"""What the report of a run holds."""

import json
import math
import shutil
from base64 import b64decode
from statistics import fmean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT
from support.reports import data_of, plain_trends, saved_rows, text_of, write_run

from glassloop.metrics import logbook, trajectories
from glassloop.metrics.families import METRICS
from glassloop.metrics.report import runs, settings
from glassloop.metrics.report.curves import Curves
from glassloop.metrics.report.page import write_report
from glassloop.metrics.report.prompts import prompts_over_time
from glassloop.metrics.report.results import DIVERGENCE, SCORE, Measure, outcomes_of, table_of
from glassloop.metrics.run_log import RunLog


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("report") / "run", 16, report=True)


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


def curves_of(columns):
    curves = Curves()
    for key, values in columns.items():
        for step, value in enumerate(values):
            curves.add(step, {key: value})
    return curves


def test_every_key_is_on_a_chart_with_a_meaning(run):
    charts = [chart for chart in data_of(run / "report.html")["charts"] if chart["section"]]
    drawn = {line["key"] for chart in charts for line in chart["lines"]}
    logged = {key for row in logbook.read_rows(run / logbook.NAME) for key in row}
    aliases = {alias for metric in METRICS for alias in metric.aliases}
    assert drawn == logged - aliases - {"step", "format_version"}
    assert all(chart["meaning"] and chart["section"] != "Other" for chart in charts)


def test_an_alias_of_a_numbered_key_gets_no_chart_of_its_own(tmp_path):
    row = {"step": 1, "optimization/lr-pg_0": 0.1, "train/lr-pg_0": 0.1}
    page = write_report([RunLog("run", [row], trainer="glassloop")], tmp_path / "report.html")
    assert [chart["name"] for chart in data_of(page)["charts"]] == ["optimization/lr-pg_0"]


def test_results_are_the_first_best_and_last_of_the_logged_values():
    rewards = np.random.default_rng(0).random(50).tolist()
    columns = {
        "val-core/a/b/acc/mean@1": [0.2, 0.9, 0.9, math.nan, 0.75],
        "val-aux/a/b/prompts": [12],
        "val-aux/a/b/x%2Fy/acc/mean@1": [0.5],
        "val-core/a/b/gkd/loss": [3, 1, 2],
        "reward/raw_reward": rewards,
    }
    found = outcomes_of(curves_of(columns))
    score, divergence = found[Measure(SCORE, "a/b")], found[Measure(DIVERGENCE, "a/b")]
    assert (score.first, score.best) == ((0.2, "step 0"), (0.9, "step 1"))
    assert (score.last, score.change, score.error) == ((0.75, "step 4"), "+0.550", "0.125")
    assert divergence.best == (1, "step 1") and Measure(SCORE, "a/b", "x/y") in found
    reward = found[Measure("Training", "reward")]
    means = [fmean(rewards[start : start + 10]) for start in range(41)]
    numbers = [value.number for value in (reward.first, reward.best, reward.last)]
    assert numbers == pytest.approx([means[0], max(means), means[-1]])
    other = outcomes_of(curves_of({"val-core/a/b/gkd/loss": [5, 2.5]}))
    assert [row.leader for row in table_of([found, other])[DIVERGENCE]] == [2]


@pytest.mark.parametrize("kind", ["trajectories", "eval_trajectories"])
def test_prompts_over_time_agree_with_a_plain_count(copy, kind):
    held_out, rows = kind != "trajectories", saved_rows(copy, kind)
    for number, row in enumerate(rows):  # Some samples get no verdict, and so do whole groups.
        row["correct"] = None if number % 7 == 0 or number // 4 % 9 == 0 else row["correct"]
    for step in (steps := {row["step"] for row in rows}):
        own = [row for row in rows if row["step"] == step]
        path = trajectories.step_path(copy, step, held_out)
        pq.write_table(pa.Table.from_pylist(own, pq.read_schema(path)), path, row_group_size=7)
    found, _ = prompts_over_time(copy, held_out, steps, most=100)
    expected = plain_trends(rows)
    assert len(expected) == 4 and "cover every judged sample" in found["note"]
    for trend, shown in found["trends"].items():
        visits = {(p["source"], p["instance_id"]): p["visits"] for p in shown["prompts"]}
        assert visits == expected[trend] and shown["count"] == len(visits)
    short, _ = prompts_over_time(copy, held_out, steps, most=1)
    assert [(t["count"], len(t["prompts"])) for t in short["trends"].values()] == [
        (t["count"], 1) for t in found["trends"].values()
    ]


def test_prompts_over_time_say_which_steps_they_lack(copy):
    for step in range(3, 17):
        trajectories.step_path(copy, step, False).unlink()
    seen = [visits for own in plain_trends(saved_rows(copy)).values() for visits in own.values()]
    trajectories.step_path(copy, 3, False).write_text("damaged")
    note = data_of(write_report([copy]))["runs"][0]["prompts"]["training"]["note"]
    once = sum(len(visits) == 1 for visits in seen)
    assert "Only 2 of 16 steps" in note and f"{once} of {len(seen)} prompts were sampled" in note


def test_settings_are_compared_within_a_trainer_and_secrets_are_hidden():
    secrets = {"hub_token": "hf_abc", "a.api_key": "abc", "b": {"password": "abc", "at": "x://y"}}
    first = {"lr": 1, "seed": 0, "url": "https://me:abc@host"} | secrets
    rows = settings.compare([("TRL", first), ("TRL", first | {"lr": 2}), ("verl", {"seed": 1})])
    assert [(row.name, row.values) for row in rows if row.notable] == [("lr", ["1", "2", ""])]
    assert "abc" not in str(rows)


def test_a_run_of_the_first_release_opens_whole(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/version_1/run", tmp_path / "run")
    page = write_report([folder])
    (found,) = data_of(page)["runs"]
    assert found["left_out"].startswith("All ") and found["prompts"]["validation"]["count"]
    assert "Validation First Best Last" in text_of(page, "result")
    assert "rollout.temperature= 1.3" in text_of(page, "settings")


def test_a_page_keeps_its_budget_and_says_what_it_left_out(run, copy, monkeypatch):
    assert data_of(run / "report.html")["runs"][0]["left_out"] == "All 880 trajectories are here."
    monkeypatch.setattr(runs, "SAMPLE_BYTES", 200_000)
    (found,) = data_of(write_report([copy]))["runs"]
    groups = [group for step in found["steps"] for group in step["groups"]]
    assert 150_000 < len(json.dumps(groups, ensure_ascii=False).encode()) <= 200_000
    assert f"{4 * len(groups)} of 880 trajectories" in found["left_out"]
    assert len(found["steps"]) == 19


def test_curves_over_the_budget_are_averaged_in_the_splits_first():
    keys = ["a/whole", *(f"a/{i}/split" for i in range(12))]
    found = curves_of(dict.fromkeys(keys, range(1000))).pack(30_000)
    whole, split = (np.frombuffer(b64decode(found["curves"][key][1]), "<f4") for key in keys[:2])
    assert len(json.dumps(found["curves"])) < 30_000 and "mean of 4 steps." in found["thinned"]
    assert whole.tolist() == list(range(1000)) and split[:2].tolist() == [1.5, 5.5]
