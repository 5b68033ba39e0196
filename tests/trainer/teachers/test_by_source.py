"""Several teachers in one run. test_ranks.py runs the plain comparisons on two ranks."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.runs import read_samples, read_steps, train, write_task
from support.tiny import make_groups, open_model, plain_scores
from support.updates import ADVANTAGES, SMOOTH, assert_plain_gradient, stages, start, update

from glassloop import UserError
from glassloop.scripts.cli import main

pytestmark = pytest.mark.slow

DISTIL = "objective={policy_weight: 0, distill_weight: 1}"


def groups_from(sources, seed=0):
    groups = make_groups(ADVANTAGES, seed)
    for group, source in zip(groups, sources, strict=True):
        group.problem = replace(group.problem, source=source)
    return groups


@pytest.fixture
def teachers(models):
    return f"teacher.by_source={{a: '{models('teacher')}', b: '{models('padded')}'}}"


@stages
@pytest.mark.parametrize("objective", ["{}", "{policy_weight: 1, entropy_weighting: true}"])
def test_two_teachers_give_the_plain_gradient(cluster, models, teachers, stage, objective):
    settings = f"train={{zero_stage: {stage}, micro_batch_tokens: 30}}", f"objective={objective}"
    policy, plain = start(cluster, models(), teachers, DISTIL, *settings)
    assert_plain_gradient(policy, plain, groups_from("abba"))


def test_steps_follow_plain_pytorch_when_a_teacher_has_no_sample(cluster, models, teachers):
    settings = "train={zero_stage: 3, updates_per_step: 2}", f"teacher.model={models('untied')}"
    policy, plain = start(cluster, models(), teachers, DISTIL, SMOOTH, *settings)
    for step, sources in enumerate(["aaaa", "bcab", "cccb"], 1):
        groups = groups_from(sources, step)
        stats, expected = update(policy, groups, step), tuple(plain.step(groups))
        assert (stats["loss"], stats["grad_norm"]) == pytest.approx(expected, rel=1e-3)


@pytest.fixture
def task(models, tmp_path):
    rows = [{"prompt": f"Row {i}", "data_source": "ab"[i % 2]} for i in range(10)]
    settings = [f"model.name={models()}", *write_task(tmp_path, rows), DISTIL]
    (tmp_path / "held.jsonl").write_text("\n".join(map(json.dumps, rows[:4])))
    return [*settings, "rollout.engine=transformers", "train.steps=2"]


def test_a_run_logs_each_teacher_s_gap_and_lets_each_write(task, teachers, models, tmp_path):
    run = train(task, tmp_path / "run", teachers, "objective.on_policy_fraction=0.5")
    for source, kind in (("a", "teacher"), ("b", "padded")):
        model, name = open_model(models(kind)), models(kind).name
        for step in (1, 2):
            own = [sample for sample in read_samples(run, step) if sample["source"] == source]
            for s in own:
                expected = plain_scores(model, s["prompt_ids"], s["response_ids"])[0].tolist()
                assert s["teacher_logprobs"] == pytest.approx(expected, abs=1e-4)
            gap = np.concatenate([np.array(s["teacher_gap"])[s["loss_mask"]] for s in own]).mean()
            logged = read_steps(run)[step][f"gkd/teacher_{name}/teacher_student_gap"]
            assert logged == pytest.approx(gap, abs=1e-5)
        assert gap > 0  # In step 2 it scores its own writing, which the student finds less likely.
        assert f"val-aux/{source}/gkd/teacher_{name}/loss" in read_steps(run)[0]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("teacher.by_source={{a: '{teacher}'}}", "The rows of 'b' have no teacher"),
        ("teacher.by_source.c={teacher}", "names 'c', but no row has that source"),
        ("teacher.by_source.b={foreign}", "For teacher.by_source.b: .* another tokenizer"),
        ("teacher.by_source.b=http://127.0.0.1:1", "Set objective.top_k=20"),
        ("teacher.self_distill=true", "remove teacher.by_source"),
    ],
)
def test_a_mistake_is_refused_at_start_up(task, teachers, models, tmp_path, setting, message):
    setting = setting.format(teacher=models("teacher"), foreign=models("foreign"))
    with pytest.raises(UserError, match=message):
        train(task, tmp_path / "run", *[teachers] * ("={" not in setting), setting)


def test_the_check_tries_each_teacher(task, teachers, capfd):
    assert main(["check", "grpo", *task, teachers, "objective.on_policy_fraction=0.5"]) == 0
    assert "worst_teacher_sampling" in capfd.readouterr().out
