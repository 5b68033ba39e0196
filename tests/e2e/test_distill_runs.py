"""Whole runs with a local teacher, self-distillation and environments."""

import json
from statistics import fmean

import numpy as np
import pytest
from support.runs import VERL_KEYS, read_samples, read_steps, torchrun, train, untimed, write_task
from support.tiny import make_tokenizer, open_model, plain_scores

import glassloop
from glassloop.configs.schema import SandboxConfig
from glassloop.rollout.sandbox import Sandbox
from glassloop.rollout.tokenizer import ChatTokenizer
from glassloop.scripts.cli import main

pytestmark = pytest.mark.slow

DISTIL = "objective={policy_weight: 0, distill_weight: 1}"
MISMATCH = "train_inference_mismatch/train_rollout_logprob_abs_diff"
ENV = """
import itertools

class Count:
    made = [itertools.count() for goal in range(5)]

    def __init__(self, row):
        self.row, self.number = row, next(self.made[row["goal"]]) % 4
        self.wins = self.number < row["goal"] % 3  # the same count whichever thread comes first

    def reset(self):
        if self.row["goal"] == 0:
            raise RuntimeError("broken row")
        return [{"role": "user", "content": "Count" + "!" * self.number}]

    def step(self, text):
        self.row["goal"] -= 1
        info = {"reward": float(self.wins and bool(text.strip())), "feedback": "Again."}
        return [{"role": "user", "content": "Go on."}], not self.row["goal"], info
"""


@pytest.fixture
def task(models, tmp_path):
    return [f"model.name={models()}", *write_task(tmp_path), "train.steps=2"]


def test_distillation_needs_no_reward_and_lowers_the_held_out_divergence(task, models, tmp_path):
    settings = f"teacher.model={models('teacher')}", "reward.name=null", "train.steps=15"
    run = train(
        task, tmp_path / "run", *settings, "objective.distill_weight=1", "eval.temperature=1"
    )
    steps = read_steps(run)
    before, after = (steps[step]["val-core/held/gkd/loss"] for step in (0, 15))
    assert after < 0.75 * before
    assert not [key for key in steps[15] if "raw_reward" in key or "unjudged" in key]

    again = glassloop.load_config(run / "config.yaml", [f"run.dir={tmp_path}/eval"])
    assert read_steps(glassloop.evaluate(again))[0]["val-core/held/gkd/loss"] == before


def test_a_teacher_that_only_watches_changes_nothing(task, models, tmp_path):
    alone = untimed(read_steps(train(task, tmp_path / "alone")))
    settings = f"teacher.model={models('teacher')}", "rollout.sleep=true"
    watched = read_steps(train(task, tmp_path / "watched", *settings))
    for step, row in alone.items():
        assert {key: watched[step][key] for key in row} == row
    assert watched[2]["gkd/teacher_student_gap"] < 0 < watched[2]["gkd/topk_overlap"]


def test_gaps_split_by_turn_and_can_be_recomputed_from_the_trajectories(task, models, tmp_path):
    settings = f"teacher.model={models('teacher')}", "rollout={env: retry, max_turns: 3}", DISTIL
    run = train(task, tmp_path / "run", *settings, "rollout.max_new_tokens=8", "data.shuffle=false")
    row, samples = read_steps(run)[1], read_samples(run, 1)
    teacher, tokens = open_model(models("teacher")), []
    for s in samples:
        expected = plain_scores(teacher, s["prompt_ids"], s["response_ids"])[0].tolist()
        assert s["teacher_logprobs"] == pytest.approx(expected, abs=1e-4)
        assert [m["role"] for m in s["messages"]] == ["user", "assistant"] * s["num_turns"]
        outcome = "correct" if s["correct"] else "incorrect"
        for i in np.flatnonzero(s["loss_mask"]):
            turn = f"turn_{s['turn'][i]}/"
            splits = ["", turn, f"{outcome}/", f"{outcome}/{turn}"]
            splits += [f"geometry/{split}" for split in splits if s["category"] == "geometry"]
            tokens += [(split, s, i) for split in splits]
    names = {"teacher_student_gap": "teacher_gap", "loss": "divergence"}
    names |= {name: name for name in ("topk_overlap", "forward_kl", "teacher_entropy")}
    expected = {
        f"gkd/{split}{key}": fmean(s[column][i] for own, s, i in tokens if own == split)
        for split in {split for split, _, _ in tokens}
        for key, column in names.items()
    }
    expected["num_turns"] = fmean(s["num_turns"] for s in samples)
    expected["timing_s/agent_loop/tool_calls/mean"] = fmean(s["tool_seconds"] for s in samples)
    expected["optimization/loss"] = expected["gkd/loss"]
    assert "gkd/geometry/incorrect/turn_2/loss" in expected and row[MISMATCH] < 1e-4
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("source", ["data", "teacher"])
def test_off_policy_steps_have_no_reward_and_no_mismatch(task, models, tmp_path, source):
    settings = [f"teacher.model={models('teacher')}", DISTIL, "objective.on_policy_fraction=0.5"]
    settings += [
        "train.zero_stage=3",
        "data.eval=null",
        "objective.kl_coef=0.1",
        "rollout.sleep=true",
    ]
    settings += ["data.completion_key=answer"] * (source == "data")
    run = train(task, tmp_path / "run", *settings)
    on, off = read_steps(run)[1], read_steps(run)[2]
    for key in (MISMATCH, "rollout_corr/kl", "reward/raw_reward", "reward/unjudged", "num_turns"):
        assert key in on and key not in off
    assert "optimization/kl_loss" in on and "optimization/kl_loss" not in off
    assert (on["gkd/on_policy"], off["gkd/on_policy"]) == (1, 0)
    assert off["optimization/loss"] == pytest.approx(off["gkd/loss"]) and off["gkd/loss"] > 0
    samples = read_samples(run, 2)
    if source == "data":
        assert [s["response"] for s in samples] == [s["answer"] for s in samples] and len(
            samples
        ) == 5
    else:  # on the teacher's own samples, the gap is positive
        assert on["gkd/teacher_student_gap"] < 0 < off["gkd/teacher_student_gap"]


@pytest.fixture
def own_env(task, tmp_path):
    """Rows with no prompt and no reward: the environment supplies both."""
    (tmp_path / "env.py").write_text(ENV)
    (tmp_path / "goals.jsonl").write_text("\n".join(json.dumps({"goal": n}) for n in range(5)))
    data = f"data={{train: {tmp_path}/goals.jsonl, eval: null, shuffle: false}}"
    return [
        *task,
        data,
        "reward.name=null",
        f"rollout={{env: '{tmp_path}/env.py:Count', max_turns: 3}}",
    ]


def test_an_environment_of_ones_own_with_self_distillation(own_env, models, tmp_path, capfd):
    run = train(
        own_env, tmp_path / "run", "teacher.self_distill=true", "objective.distill_weight=1"
    )
    row, samples, model = read_steps(run)[1], read_samples(run, 1), open_model(models())
    assert [s["num_turns"] for s in samples[::4]] == [0, 1, 2, 3, 3]
    assert len({s["prompt"] for s in samples[4:8]}) > 1 and row[MISMATCH] < 1e-4
    assert (row["rollout/tool_errors"], row["reward/errors"]) == (4, 0)
    assert row["response_stats/out_of_turns_frac"] == row["response_stats/env_failed_frac"] == 0.2
    assert capfd.readouterr().out.count("An episode failed on row 0") == 1
    for s in samples[4:]:
        expected = plain_scores(model, s["teacher_prompt_ids"], s["response_ids"])[0].tolist()
        assert s["teacher_logprobs"] == pytest.approx(expected, abs=1e-4)

    groups = [[bool(s["correct"]) for s in samples[i : i + 4]] for i in range(0, 20, 4)]
    shown = fmean(sum(group) > own for group in groups for own in group)
    expected = {
        "success_group_fraction": fmean(map(any, groups)),
        "correct_sample_fraction": np.mean(groups),
        "success_sample_fraction": shown,
        "feedback_available_fraction": 0.8,
        "feedback_used_fraction": 0.8 - shown,
        "reprompt_sample_fraction": 0.8,
        "empty_target_batch": 0.2,
        "dynamic_weighting_enabled": 0,
    }
    assert 0 < shown < 0.8
    assert {name: row[f"self_distillation/{name}"] for name in expected} == pytest.approx(expected)


def test_an_environment_that_rewards_success_alone_scores_the_rest_0(own_env, tmp_path):
    only_success = ENV.replace(', "feedback"', ' or None, "feedback"')
    (tmp_path / "env.py").write_text(only_success)
    run = train(own_env, tmp_path / "run", "rollout.engine=transformers", "train.steps=1")
    samples = read_samples(run, 1)[4:]
    said = [
        s["prompt"].count("!") < int(s["instance_id"]) % 3
        and any(m["content"].strip() for m in s["messages"][1::2])
        for s in samples
    ]
    assert [s["score"] for s in samples] == said and 0 < sum(said) < 16
    assert read_steps(run)[1]["reward/accuracy"] == pytest.approx(fmean(said))


def test_a_step_whose_every_episode_fails_is_skipped(own_env, tmp_path, capfd):
    settings = "rollout.prompts_per_step=1", "objective.kl_coef=0.1", "train.zero_stage=3"
    steps = read_steps(train(own_env, tmp_path / "run", *settings))
    assert steps[1]["optimization/skipped_updates"] == 1 and steps[2][MISMATCH] < 1e-4
    assert main(["train", "grpo", *own_env, "--dry-run"]) == 2
    assert "raised RuntimeError: broken row" in capfd.readouterr().err


def test_self_distillation_logs_the_reference_runs_keys_and_resumes(task, tmp_path):
    settings = "teacher.self_distill=true", DISTIL, "rollout={env: retry, engine: transformers}"
    row = read_steps(train(task, tmp_path / "turns", *settings))[2]
    reference = VERL_KEYS
    wanted = {key for key in reference if "self_distillation/" in key or "tool_calls" in key}
    assert len(wanted) == 12 and wanted <= row.keys()
    assert row["actor/pg_loss"] == row["optimization/distill_loss"] > 0

    settings += "rollout.env=null", "train={save_every: 1, steps: 3}"
    whole = train(task, tmp_path / "whole", *settings)
    cut = train(task, tmp_path / "cut", *settings, f"run.resume={whole}/checkpoints/step_000001")
    assert untimed(read_steps(cut))[3] == untimed(read_steps(whole))[3]


def test_two_ranks_give_the_many_turn_run_of_one(task, models, tmp_path):
    settings = f"teacher.model={models('teacher')}", DISTIL, "train.zero_stage=3", "run.wandb=off"
    settings += "rollout={env: retry, max_new_tokens: 8}", "objective.on_policy_fraction=0.5"
    one = read_steps(train(task, tmp_path / "one", *settings))
    torchrun("glassloop", "train", "grpo", *task, *settings, f"run.dir={tmp_path}/two")
    for step, row in read_steps(tmp_path / "two").items():
        keys = [key for key in one[step] if "gkd/" in key or "turns" in key]
        assert {k: row[k] for k in keys} == pytest.approx({k: one[step][k] for k in keys}, abs=5e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["teacher.self_distill=true", "reward.name=null"], "nothing to show its teacher"),
        (["teacher.self_distill=true"], "Off-policy steps have no rewards"),
        (["objective.off_policy_source=data"], "Row 0 of rows has no completion"),
        (
            ["data.completion_key=answer", "rollout.env=calculator"],
            "without the prompt and the tools",
        ),
        (["model.name={roomy}", "rollout.max_new_tokens=600"], "teacher's context of 512"),
    ],
)
def test_what_could_teach_nothing_is_refused(task, models, tmp_path, settings, message):
    teacher = [] if "self_distill" in settings[0] else [f"teacher.model={models('teacher')}"]
    settings = [setting.format(roomy=models("roomy")) for setting in settings]
    with pytest.raises(glassloop.UserError, match=message):
        train(
            task, tmp_path / "run", DISTIL, "objective.on_policy_fraction=0.5", *teacher, *settings
        )
    assert not (tmp_path / "run").exists()


def test_a_failing_programs_feedback_reaches_the_teacher(task, models, tmp_path, monkeypatch):
    """A random model writes no code, so its turns are read as a tool call and as a program."""
    try:
        Sandbox(SandboxConfig())
    except glassloop.UserError as error:
        pytest.skip(str(error))
    call = '<tool_call>{"name": "python", "arguments": {"code": "6 * 7"}}</tool_call>'
    texts = iter([call, "```python\ndef f(): return 41\n```"])
    monkeypatch.setattr(ChatTokenizer, "response_text", lambda *_: next(texts, ""))
    (tmp_path / "code.json").write_text('{"prompt": "Write f.", "tests": ["assert f() == 42"]}')
    settings = f"data={{train: {tmp_path}/code.json, eval: null}}", f"model.name={models('roomy')}"
    settings += "rollout={env: python, prompts_per_step: 1, samples_per_prompt: 1}", "train.steps=1"
    run = train(
        task, tmp_path / "run", *settings, "reward.name=code", "teacher.self_distill=true", DISTIL
    )
    (s,) = read_samples(run, 1)
    assert s["messages"][2] == {"role": "tool", "content": "42"} and s["score"] == 0
    assert "assert f() == 42" in make_tokenizer().decode(s["teacher_prompt_ids"])
    assert read_steps(run)[1]["optimization/grad_norm"] > 0
