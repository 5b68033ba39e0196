"""Groups that outlive their step, on the real engines."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from support.runs import (
    assert_same_run,
    read_samples,
    read_steps,
    torchrun,
    train,
    untimed,
    weights,
    write_task,
)
from support.tiny import END, EOS, open_model, plain_scores

import glassloop

pytestmark = pytest.mark.slow

STEPS, GROUPS, LIMIT = 7, 4, 150
# A random model then stops after some 50 tokens on average, and now and then not at all.
SETTINGS = [
    f"rollout={{carry_over: true, spare_prompts: 3, max_staleness: 2, prompts_per_step: {GROUPS}}}",
    f"rollout={{samples_per_prompt: 2, max_new_tokens: {LIMIT}, stop: [a, e, Z]}}",
    f"train={{steps: {STEPS}, lr: 3e-3, save_every: 1, eval_every: 3}}",
    "eval.max_new_tokens=4",
]
ENVIRONMENT = """
import time

class Slow:
    def __init__(self, row):
        self.row, self.turns = row, 0
    def reset(self):
        return []
    def step(self, text):
        self.turns += 1
        time.sleep(0.4 * (self.row["answer"] % 5 == 0))
        return "again", self.turns == 2, {"reward": len(text) % 2}
    def close(self):
        with open(__file__ + ".closed", "a") as file:
            file.write("x")
"""


@pytest.fixture(scope="module")
def task(tmp_path_factory, models):
    rows = [{"prompt": f"Row {i}", "answer": i} for i in range(60)]
    own = write_task(tmp_path_factory.mktemp("task"), rows)
    return [f"model.name={models()}", *own, *SETTINGS, "data.shuffle=false"]


@pytest.fixture(scope="module", params=["vllm", "transformers"])
def run(request, task, tmp_path_factory):
    return train(task, tmp_path_factory.mktemp("run"), f"rollout.engine={request.param}")


def trained(run, steps=STEPS):
    return [sample for step in range(1, steps + 1) for sample in read_samples(run, step)]


def assert_each_row_once(run, steps=STEPS):
    rows = Counter(int(sample["instance_id"]) for sample in trained(run, steps))
    assert rows == dict.fromkeys(range(steps * GROUPS), 2)


def assert_own_logprobs(run, first_model):
    """Each token's, under the checkpoint that its version names."""
    folders = [first_model, *sorted((run / "checkpoints").iterdir())]
    versions, mixed = [open_model(folder) for folder in folders], 0
    for s in trained(run):
        own, kept = np.array(s["policy_version"]), np.array(s["loss_mask"])
        assert (np.diff(own) >= 0).all() and s["step"] - 3 <= own[0] <= own[-1] < s["step"]
        mixed += own[0] != own[-1]
        for version in {*own, s["step"] - 1}:
            with torch.no_grad():
                found = plain_scores(versions[version], s["prompt_ids"], s["response_ids"], 1.3)[0]
            at = (own == version) & kept
            assert np.array(s["rollout_logprobs"])[at] == pytest.approx(found.numpy()[at], abs=1e-4)
            if version == s["step"] - 1:
                assert s["old_logprobs"] == pytest.approx(found.tolist(), abs=1e-4)
    assert mixed > 3


def test_no_group_is_dropped_or_cut_for_being_slow(run):
    assert_each_row_once(run)
    samples = trained(run)
    assert {len(read_samples(run, step)) for step in range(1, STEPS + 1)} == {2 * GROUPS}
    assert len({s["group_id"] for s in samples}) == STEPS * GROUPS
    for s in samples:  # the prompt holds stop texts too, and a cut often falls inside a character
        stopped = s["response_ids"][-1] in (EOS, END) or s["response"][-1] in "aeZ"
        assert s["finish_reason"] == ("stop" if stopped else "length")
        assert stopped or len(s["response_ids"]) == LIMIT


def test_each_token_keeps_the_logprob_that_it_was_sampled_with(run, models):
    assert_own_logprobs(run, models())


def test_staleness_is_logged_and_kept_apart_from_mismatch(run):
    steps = read_steps(run)
    for step in range(1, STEPS + 1):
        ages = step - 1 - np.concatenate([s["policy_version"] for s in read_samples(run, step)])
        expected = {
            "rollout/staleness/mean": ages.mean(),
            "rollout/staleness/max": ages.max(),
            "rollout/stale_token_frac": (ages > 0).mean(),
        }
        assert {key: steps[step][key] for key in expected} == pytest.approx(expected)
        assert steps[step]["train_inference_mismatch/fresh_logprob_abs_diff"] < 1e-4
    assert steps[2]["train_inference_mismatch/train_rollout_logprob_abs_diff"] > 1e-3


def test_a_step_waits_for_a_group_at_the_bound(task, tmp_path):
    for bound in (1, 5):
        settings = f"rollout={{max_staleness: {bound}, stop: [a, e, i, o, u], max_new_tokens: 400}}"
        steps = read_steps(train(task, tmp_path / str(bound), settings, "rollout.spare_prompts=4"))
        oldest = max(steps[step]["rollout/staleness/max"] for step in range(1, STEPS + 1))
        assert oldest == 1 if bound == 1 else 1 < oldest <= bound


def test_a_seed_repeats(run, task, tmp_path):
    engine = "vllm" if "engine: vllm" in (run / "config.yaml").read_text() else "transformers"
    again = train(task, tmp_path, f"rollout.engine={engine}")
    assert untimed(read_steps(again)) == untimed(read_steps(run))
    assert torch.equal(weights(again / "model"), weights(run / "model"))


@pytest.mark.parametrize("step", [2, 3])
def test_resuming_goes_on_with_the_unfinished_rollouts(run, tmp_path, step):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model"))
    for later in range(step + 1, STEPS + 1):
        shutil.rmtree(tmp_path / f"checkpoints/step_{later:06d}")
    stored = json.loads((tmp_path / f"checkpoints/step_{step:06d}/rollouts.json").read_text())
    assert len(stored) == 3 and all(group["parts"] for group in stored)
    glassloop.train(
        glassloop.load_config(run / "config.yaml", [f"run.dir={tmp_path}", "run.resume=true"])
    )
    assert_same_run(tmp_path, run)


def test_resuming_without_carry_over_loses_no_row(task, tmp_path):
    train(task, tmp_path, "rollout.engine=transformers", "train.steps=4")
    checkpoint = tmp_path / "checkpoints/step_000002"
    assert len(json.loads((checkpoint / "state.json").read_text())["carried"]) == 3
    for later in ("step_000003", "step_000004"):
        shutil.rmtree(checkpoint.with_name(later))
    settings = "run.resume=true", "rollout.carry_over=false", "train.steps=4"
    assert_each_row_once(train(task, tmp_path, "rollout.engine=transformers", *settings), 4)


def test_it_works_with_sleep_and_refills(task, tmp_path):
    run = train(task, tmp_path, "rollout={sleep: true, max_refills: 1}", "train.steps=4")
    rows = Counter(int(sample["instance_id"]) for sample in trained(run, 4))
    assert len(rows) > 4 * GROUPS and rows == dict.fromkeys(range(len(rows)), 2)
    assert sum(not sample["discarded"] for sample in trained(run, 4)) == 4 * GROUPS * 2


def test_episodes_wait_for_their_environment_across_steps(task, models, tmp_path):
    (tmp_path / "env.py").write_text(ENVIRONMENT)
    settings = f"rollout={{env: '{tmp_path}/env.py:Slow', max_episode_tokens: 400}}"
    run = train(task, tmp_path / "run", settings, "data.eval=null")
    assert_each_row_once(run)
    assert_own_logprobs(run, models())
    assert {sample["num_turns"] for sample in trained(run)} == {2}
    assert len((tmp_path / "env.py.closed").read_text()) == STEPS * GROUPS * 2


@pytest.fixture(scope="module")
def three_turns(task, tmp_path_factory):
    """A run of such episodes, its settings, and its environment's source."""
    folder = tmp_path_factory.mktemp("three_turns")
    (folder / "env.py").write_text(source := ENVIRONMENT.replace("turns == 2", "turns == 3"))
    settings = f"rollout={{env: '{folder}/env.py:Slow', max_episode_tokens: 480}}", "data.eval="
    return train(task, folder / "run", *settings), settings, source


@pytest.mark.parametrize("reply", ["again", "other"])
def test_resumed_episodes_keep_their_turns_while_the_replies_are_the_same(
    task, three_turns, models, tmp_path, reply
):
    whole, settings, source = three_turns
    run = shutil.copytree(whole, tmp_path / "run")
    for later in range(3, STEPS + 1):
        shutil.rmtree(run / f"checkpoints/step_{later:06d}")
    stored = json.loads((run / "checkpoints/step_000002/rollouts.json").read_text())
    parts = {part["id"]: part["token_ids"] for group in stored for part in group["parts"]}
    (tmp_path / "new_env.py").write_text(source.replace('"again"', repr(reply)))
    train(task, run, *settings, f"rollout.env={tmp_path}/new_env.py:Slow", "run.resume=true")
    assert_each_row_once(run)
    assert_own_logprobs(run, models())
    kept = Counter()
    for s in trained(run):
        for turn in (0, 1):
            if ids := parts.get(f"{s['group_id']}/{s['repetition_id']}/{turn}"):
                at = (np.array(s["turn"]) == turn) & s["loss_mask"]
                old = np.array(s["policy_version"])[at][0] < 2
                assert old == (turn == 0 or reply == "again")
                assert not old or np.array(s["response_ids"])[at][: len(ids)].tolist() == ids
                kept[turn] += 1
    assert kept[0] and kept[1]


def test_on_two_ranks(task, models, tmp_path):
    settings = "train.zero_stage=3", "run.wandb=off", f"run.dir={tmp_path}"
    torchrun("glassloop", "train", "grpo", *task, *settings)
    assert_each_row_once(tmp_path)
    assert_own_logprobs(tmp_path, models())
    whole = shutil.copytree(tmp_path, tmp_path / "whole")
    for later in range(4, STEPS + 1):
        shutil.rmtree(tmp_path / f"checkpoints/step_{later:06d}")
    torchrun("glassloop", "train", "grpo", *task, *settings, "run.resume=true")
    assert_same_run(tmp_path, whole)
    anew = f"model.name={tmp_path}/checkpoints/step_000007", "train={steps: 1, lr: 0}"
    assert torch.equal(
        weights(train(task, tmp_path / "anew", *anew) / "model"), weights(whole / "model")
    )

    # One rank at another stage takes over both ranks' groups, and keeps their tokens.
    for later in range(4, STEPS + 1):
        shutil.rmtree(tmp_path / f"checkpoints/step_{later:06d}")
    carried = json.loads((tmp_path / "checkpoints/step_000003/rollouts.json").read_text())
    assert {group["rank"] for group in carried} == {0, 1}
    train(task, tmp_path, "train.zero_stage=2", "run.resume=true")
    assert_each_row_once(tmp_path)
    assert_own_logprobs(tmp_path, models())
    ours, theirs = (
        {
            (s["group_id"], s["repetition_id"]): s["response_ids"][:early]
            for s in trained(run)
            if s["step"] > 3 and (early := sum(version < 3 for version in s["policy_version"]))
        }
        for run in (tmp_path, whole)
    )
    assert ours == theirs and {key for key, _ in ours} == {group["id"] for group in carried}


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_a_response_in_a_loop_is_ended(task, tmp_path, engine):
    """Nearly greedy, a random model soon repeats itself."""
    settings = "rollout={temperature: 0.01, loop_tokens: 32, stop: [], carry_over: false}"
    run = train(task, tmp_path, settings, f"rollout.engine={engine}", "train.steps=1")
    samples, row = read_samples(run, 1), read_steps(run)[1]
    loops = [s["response_ids"] for s in samples if s["finish_reason"] == "loop"]
    assert loops and all(len(ids) % 32 == 0 and len(set(ids[-32:])) <= 8 for ids in loops)
    assert row["response_stats/loop_frac"] == len(loops) / len(samples)
    assert row["response_stats/truncated_frac"] <= 1 - len(loops) / len(samples)
