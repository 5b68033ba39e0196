"""A long step is reported in pieces, which changes no result and bounds the memory."""

import json
import threading
import tracemalloc
import weakref
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.reports import Characters, data_of, ids_of

from glassloop import load_config
from glassloop.console import Console
from glassloop.metrics import batch, reporter, trajectories
from glassloop.metrics.families import METRICS
from glassloop.metrics.report import samples
from glassloop.metrics.sinks import wandb_sink
from glassloop.metrics.splits import Categories
from glassloop.metrics.training import TrainingMetrics
from glassloop.scripts.cli import main
from glassloop.trajectory import (
    TEACHER_COLUMNS,
    Exchange,
    Grade,
    Group,
    Hint,
    Opening,
    Problem,
    Segment,
    Trajectory,
)

CATEGORIES = Categories("ab", 20)
TRAINED = ("logprobs", "old_logprobs", "ref_logprobs", "entropy")


def episode(repetition, length, rng):
    """It has two segments, three turns, and an environment's replies."""
    text, score = "".join(rng.choice(list("abc "), length)), float(rng.integers(2))
    logprobs, mask = -rng.random(length, np.float32), rng.random(length) < 0.8
    made = Trajectory(repetition, text, ids_of(text), logprobs, mask, "length", 0, reward=score)
    made.grade, made.advantage = Grade(score, score > 0), score - 0.5
    made.policy_version = rng.integers(2, size=length, dtype=np.int32)
    made.tokens = {name: -rng.random(length, np.float32) for name in TRAINED}
    opening, spans = Opening([], [], False, ids_of("Go")), (slice(0, 3), slice(3, length))
    segments = [Segment(opening, [], text[span], span) for span in spans]
    turns = np.arange(length, dtype=np.int32) * 3 // length
    made.exchange = Exchange(opening, turns=turns, segments=segments)
    return made


def made_up(groups=6, length=30):
    """Only the last groups have a teacher and their own advantages, so some pieces lack them."""
    rng, made = np.random.default_rng(0), []
    for number in range(groups):
        own = [episode(n, length + int(rng.integers(9)), rng) for n in range(4)]
        for sample in own if number >= groups - 2 else ():
            names, size = (*TEACHER_COLUMNS, "advantages"), len(sample.loss_mask)
            sample.tokens |= {name: rng.random(size, np.float32) for name in names}
            sample.teacher_name, sample.hint = str(number), Hint(ids_of("a"), True, False, ([7],))
        for sample in own if number == 1 else ():
            sample.advantage = 0.0 if sample.repetition_id else 1.0
        problem = Problem(str(number), "made", "ab"[number % 2], "Go", None, {})
        made.append(Group(str(number), problem, ids_of("Go"), own))
    made[0].trajectories[0].loss_mask[:] = False
    return made


def configured(*settings):
    return load_config(
        None, ["model.name=made-up", "reward.name=exact", "run.wandb=off", *settings]
    )


@contextmanager
def reporting(folder, *settings, decoder=None):
    folder.mkdir(exist_ok=True)
    with Console() as console:
        config, decoder = configured(*settings), decoder or Characters()
        made = reporter.Reporter(config, folder, decoder, CATEGORIES, console)
        with made.writing(first_step=0):
            yield made


def cut_at(monkeypatch, tokens):
    monkeypatch.setattr(batch, "PIECE_TOKENS", tokens)
    monkeypatch.setattr(trajectories, "ROW_GROUP_TOKENS", tokens)


@pytest.mark.parametrize(
    ("tokens", "objective"),
    [
        (1, "{aggregation: fixed_length, kl_coef: 0.1}"),
        (100, "{ratio: sequence, importance: sequence}"),
    ],
)
def test_every_metric_is_the_same_in_pieces(tokens, objective, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text("def late(t): return t.tokens.get('divergence', 3)")
    own = f"metrics.custom={tmp_path}/own.py:late"
    config = configured(f"objective={objective}", "rollout.carry_over=true", own)
    metrics, groups = TrainingMetrics(config, CATEGORIES, pytest.fail), made_up()
    whole = metrics.measure(2, groups, {}, {"step": 1})
    cut_at(monkeypatch, tokens)
    assert metrics.measure(2, groups, {}, {"step": 1}) == pytest.approx(whole, rel=1e-11)

    long = batch.batch_of(groups, config.objective, 100)
    long.step.update(trained_version=1)
    for metric in METRICS:  # A metric that this batch cannot give would escape the comparison.
        try:
            metric.values(long)
        except batch.TooLong:
            assert metric.name in whole
        except batch.Unmeasured:
            pass
    episodes = [t for group in groups for t in group.trajectories]
    late = [t.tokens.get("divergence", 3.0 * t.loss_mask)[t.loss_mask] for t in episodes]
    assert whole["custom/late"] == pytest.approx(np.concatenate(late).mean())


@pytest.mark.parametrize("fault", ["1 / 0", "[1, 2]"])
def test_an_own_metric_that_fails_in_a_later_piece_is_left_out(fault, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(f"def bad(t): return {fault} if t.hint else t.loss_mask")
    config, said = configured(f"metrics.custom={tmp_path}/own.py:bad"), {}
    cut_at(monkeypatch, 100)
    row = TrainingMetrics(config, CATEGORIES, said.setdefault).measure(1, made_up(), {}, {})
    assert list(said) == ["custom/bad"] and not any(key.startswith("custom/") for key in row)


def test_the_files_and_the_commands_are_the_same_in_pieces(tmp_path, monkeypatch, capsys):
    def outputs(folder):
        with reporting(folder) as made:
            made.step(1, made_up(), {}, {"step": 1})
        capsys.readouterr()
        for choice in ([], ["--instance", "4"]):
            assert main(["show", str(folder), *choice]) == 0
        findings = json.loads((folder / "findings.json").read_text())["findings"]
        (page,) = data_of(folder / "report.html")["runs"]
        file = pq.ParquetFile(trajectories.step_path(folder, 1, False))
        shown = [finding["examples"] for finding in findings], page["steps"], page["prompts"]
        assert any(shown[0]) and len(page["steps"][0]["groups"]) == 6
        return file.num_row_groups, file.read(), shown, capsys.readouterr().out

    one, *whole = outputs(tmp_path / "whole")
    cut_at(monkeypatch, 100)
    many, *cut = outputs(tmp_path / "cut")
    assert one == 1 and many > 6 and cut == whole


def test_a_step_takes_less_memory_than_its_samples(tmp_path, monkeypatch):
    cut_at(monkeypatch, 3000)
    groups = made_up(groups=8, length=3000)
    arrays = (a for g in groups for t in g.trajectories for a in t.columns.values())
    with reporting(tmp_path, "metrics.report=false") as made:
        made.step(1, made_up(), {}, {"step": 1})  # It loads the libraries.
        made.flush()
        tracemalloc.start()
        try:
            made.step(2, groups, {}, {"step": 1})
            made.flush()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < sum(array.nbytes for array in arrays)


@pytest.mark.parametrize(("limit", "held"), [(100, 1), (10_000, 3)])
def test_the_queue_holds_one_long_step_or_several_short_ones(limit, held, tmp_path, monkeypatch):
    """The second thread works only while the loop waits for it."""
    monkeypatch.setattr(reporter, "PENDING_TOKENS", limit)
    allowed, alive, write = threading.Semaphore(0), [], reporter.Reporter._step

    def slow_step(*args):
        allowed.acquire()
        write(*args)

    def result(report, wait=reporter.Future.result):
        allowed.release()
        return wait(report)

    monkeypatch.setattr(reporter.Reporter, "_step", slow_step)
    monkeypatch.setattr(reporter.Future, "result", result)
    with reporting(tmp_path, "metrics.report=false") as made:
        for step in (1, 2, 3):
            groups = made_up(groups=2)
            alive.append(weakref.ref(groups[0]))
            made.step(step, groups, {}, {"step": 1})
        written = trajectories.saved_steps(tmp_path, False)
    assert len(written) == 3 - held
    assert [group() is None for group in alive] == [True, True, False]


def test_groups_too_long_for_the_report_are_not_all_tried(tmp_path, monkeypatch):
    path, tried, group = trajectories.step_path(tmp_path, 1, False), [], samples._group
    trajectories.write_step(path, 1, made_up(length=600) + made_up(groups=7)[6:], Characters())
    monkeypatch.setattr(samples, "_group", lambda rows: tried.append(1) or group(rows))
    (step,) = samples.choose_samples(tmp_path, [], {}, budget=20_000)["steps"]
    assert [group["group_id"] for group in step["groups"]] == ["6"] and len(tried) <= 3


def test_a_huge_answer_is_stored_whole_but_not_for_each_sample(tmp_path, monkeypatch):
    cut_at(monkeypatch, 13_000)  # about a group's rows
    groups, rng = made_up(), np.random.default_rng(0)
    for group in groups:
        group.problem = replace(group.problem, answer=rng.bytes(200_000).hex())
    with reporting(tmp_path, "run.wandb=offline", "metrics.report=false") as made:
        made.step(1, groups, {}, {"step": 1})
    file = pq.ParquetFile(trajectories.step_path(tmp_path, 1, False))
    stored = file.read(["answer"])[0].to_pylist()
    assert stored == [group.problem.answer for group in groups for _ in range(8)]
    parts = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    assert len(parts) >= 6 and sum(part.total_byte_size for part in parts) < 3 * 6 * 400_000
    (table,) = tmp_path.glob("wandb/offline-*/files/media/table/*")
    assert table.stat().st_size < 6 * 400_000


def test_a_long_wandb_table_goes_on_under_further_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(wandb_sink, "TABLE_CHARACTERS", 600)
    with reporting(tmp_path, "run.wandb=offline", "metrics.report=false") as made:
        made.step(1, made_up(), {}, {"step": 1})
    paths = tmp_path.glob("wandb/offline-*/files/media/table/*")
    tables = {path.name.rsplit("_", 2)[0]: json.loads(path.read_text()) for path in paths}
    names = ["trajectories", "trajectories_2", "trajectories_3"]
    assert sorted(tables) == names
    stored = trajectories.read_table(tmp_path, 1, False, list(trajectories.READABLE)).to_pylist()
    logged = [row for name in names for row in tables[name]["data"]]
    assert logged == [list(row.values()) for row in stored]
