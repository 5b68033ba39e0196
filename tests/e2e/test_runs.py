"""Whole runs of a tiny model on real vLLM, DeepSpeed and wandb."""

import gzip
import json
import math
import re
import shutil
import subprocess
import sys
from statistics import fmean, stdev

import numpy as np
import pytest
import torch
from support.runs import (
    VERL_KEYS,
    read_rows,
    read_samples,
    read_steps,
    torchrun,
    train,
    untimed,
    wandb_history,
    wandb_records,
    weights,
    write_task,
)
from support.tiny import END, EOS, open_model, plain_scores
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import glassloop
from glassloop.scripts.cli import main

pytestmark = pytest.mark.slow

FULL = [
    "objective.kl_coef=0.01",
    "train={save_every: 2, eval_every: 2, updates_per_step: 2, profile_steps: 3}",
    "reward.overlong_buffer=8",
    "eval.samples_per_prompt=16",
    "metrics={table_every: 4, tensorboard: true}",
    "run.wandb=offline",
]
MISMATCH = "train_inference_mismatch/train_rollout_logprob_abs_diff"


@pytest.fixture(scope="module")
def task(tmp_path_factory, models):
    return [f"model.name={models()}", *write_task(tmp_path_factory.mktemp("task"))]


@pytest.fixture(scope="module")
def launched(task, tmp_path_factory):
    """One run with most things on, as a user would start it."""
    folder = tmp_path_factory.mktemp("full") / "run"
    command = [sys.executable, "-m", "glassloop", "train", *task, *FULL, f"run.dir={folder}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return folder, result


@pytest.fixture
def run(launched):
    return launched[0]


def again(run, folder, *overrides):
    return glassloop.train(
        glassloop.load_config(run / "config.yaml", [f"run.dir={folder}", *overrides])
    )


@pytest.mark.cpu_vllm
def test_the_console_has_a_line_a_step_and_no_noise(launched):
    lines = launched[1].stdout.splitlines()
    lines = [line for line in lines if not re.match(r"\[(info|warning)\] |  [A-Z][a-z ]+: ", line)]
    assert launched[1].stderr == "" and len(lines) == 4 + 3 + 4 + 3 + 2
    assert all(re.match(r"val-core/.*: first .*, best .*, last", line) for line in lines[-5:-2])
    assert "The report is" in lines[-1]
    assert sum(bool(re.match(r"step \d/4  reward .* left", line)) for line in lines) == 4
    assert "sampling with vllm" in lines[1] and "fast path" in lines[2]


def test_the_engine_follows_the_trainer(run):
    steps = read_steps(run)
    assert all(steps[step][MISMATCH] < 1e-4 for step in range(1, 5))
    assert steps[4]["policy_shift/ref_kl"] > 0.1  # the weights did move
    assert [step for step in steps if "val-core/held/acc/mean@16" in steps[step]] == [0, 2, 4]


def test_the_policy_learns(task, tmp_path):
    settings = "rollout={max_new_tokens: 12, samples_per_prompt: 8}", "eval.samples_per_prompt=8"
    steps = read_steps(train(task, tmp_path, *settings, "train={steps: 25, lr: 0.01}"))
    before, after = (steps[step]["val-aux/held/score/mean@8"] for step in (0, 25))
    assert before < 0.4 and after > 0.8


def test_trajectories_hold_what_the_model_saw_and_wrote(run, models):
    model, samples = open_model(models()), read_samples(run, 1)
    assert [s["repetition_id"] for s in samples] == [0, 1, 2, 3] * 5
    for s in samples:
        assert (
            s["prompt"].startswith(f"<s>user: Row {s['instance_id']}")
            and s["answer"] == s["instance_id"]
        )
        assert s["messages"][-1] == {"role": "assistant", "content": s["response"]}
        assert (s["finish_reason"] == "stop") == (s["response_ids"][-1] in (EOS, END))
        size = len(s["response_ids"])
        assert s["loss_mask"] == [True] * size and s["policy_version"] == s["turn"] == [0] * size
        assert len(s["text_offsets"]) == size and s["text_offsets"][-1] <= len(s["response"])
        logprobs, entropy = plain_scores(model, s["prompt_ids"], s["response_ids"], 1.3)
        for name in ("rollout_logprobs", "old_logprobs", "ref_logprobs"):
            assert s[name] == pytest.approx(logprobs.tolist(), abs=1e-4)
        assert s["entropy"] == pytest.approx(entropy.tolist(), abs=1e-4)
        assert s["reward"] == pytest.approx(s["score"] - max(0, size - 16) / 8)
        rewards = [other["reward"] for other in samples if other["group_id"] == s["group_id"]]
        assert s["advantage"] == pytest.approx(
            (s["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-6)
        )
    everything = [s for step in range(1, 5) for s in read_samples(run, step)]
    assert len({s["group_id"] for s in everything}) == 20


def test_metrics_can_be_recomputed_from_the_trajectories(run):
    labels = {"geometry": "geometry", "a/b": "a%2Fb", "correct": "%63orrect", "数学": "数学"}
    for step in range(1, 5):
        row, samples = read_steps(run)[step], read_samples(run, step)
        for s in samples:
            s["gap"] = np.subtract(s["old_logprobs"], s["rollout_logprobs"])
        expected = {
            "critic/rewards/mean": fmean(s["reward"] for s in samples),
            "reward/vowels": fmean(dict(s["reward_extras"])["vowels"] for s in samples),
            "response_length/max": max(len(s["gap"]) for s in samples),
            "prompt_length/mean": fmean(len(s["prompt_ids"]) for s in samples),
            "rollout_corr/kl": -np.concatenate([s["gap"] for s in samples]).mean(),
        }
        splits = {"": samples}
        for s in samples:
            category, outcome = labels[s["category"]], "correct" if s["correct"] else "incorrect"
            for name in (category, outcome, f"{category}/{outcome}"):
                splits.setdefault(name + "/", []).append(s)
        for name, members in splits.items():
            expected |= {
                f"reward/{name}raw_reward": fmean(s["score"] for s in members),
                f"response_stats/{name}response_len": fmean(sum(s["loss_mask"]) for s in members),
                f"response_stats/{name}truncated_frac": fmean(
                    s["finish_reason"] == "length" for s in members
                ),
                MISMATCH.replace("/", f"/{name}"): fmean(abs(s["gap"]).mean() for s in members),
                f"optimization/{name}entropy": fmean(h for s in members for h in s["entropy"]),
            }
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-6, abs=1e-12)


def test_every_reference_key_that_applies_is_logged(run):
    reference = VERL_KEYS
    logged = {key for row in read_rows(run) for key in row}
    # wandb's own; those of test_distill_runs.py; a GPU's memory; a built-in reward's number.
    elsewhere = r"^_|^self_distillation/|tool_calls|max_memory"
    wanted = {
        key.replace("*", "held").replace("incorrect_format", "vowels")
        for key in reference
        if not re.search(elsewhere, key)
    }
    assert len(wanted) > 200 and wanted - logged == set()


def test_timing_and_load_identities(run):
    row = read_steps(run)[2]
    tokens = 20 * (row["prompt_length/mean"] + row["response_length/mean"])
    assert row["perf/total_num_tokens"] == row["global_seqlen/mean"] == pytest.approx(tokens)
    assert row["perf/throughput"] == pytest.approx(tokens / row["timing_s/step"])
    phases = ("gen", "reward", "old_log_prob", "adv", "update_actor")
    assert (
        row["perf/time_per_step"]
        == row["timing_s/step"]
        >= sum(row[f"timing_s/{p}"] for p in phases)
    )
    per_token = 1000 * row["timing_s/gen"] / (20 * row["response_length/mean"])
    assert row["timing_per_token_ms/gen"] == pytest.approx(per_token)
    assert (row["training/global_step"], row["train/step"], row["training/epoch"]) == (2, 4, 0)
    assert "timing_s/start_profile" not in row and read_steps(run)[3]["training/epoch"] == 1


def test_the_profiler_writes_a_trace(run):
    (path,) = (run / "profiles").iterdir()
    names = {
        event.get("name") for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    }
    assert path.name.startswith("step_000003") and {"gen", "update_actor"} <= names


def assert_wandb_has_every_row(folder):
    history = [row for row in wandb_history(folder) if "format_version" in row]
    rows = read_rows(folder)
    assert len(history) == len(rows) > 0
    for row, stored in zip(rows, history, strict=True):
        assert {key: stored.get(key) for key in row} == row


def test_wandb_holds_the_same_values_with_axes_config_and_tables(run):
    assert_wandb_has_every_row(run)
    records = list(wandb_records(run))
    axes = {r.metric.glob_name: r.metric.step_metric for r in records if r.HasField("metric")}
    assert (axes["policy_shift/*"], axes["reward/*"], axes["val-core/*"]) == (
        "train/step",
        "rollout/step",
        "step",
    )
    config = {
        item.key: item.value_json
        for r in records
        if r.HasField("run")
        for item in r.run.config.update
    }
    assert json.loads(config["objective"])["kl_coef"] == 0.01
    tables = [
        json.loads(path.read_text())
        for path in run.glob("wandb/offline-*/files/media/table/trajectories*")
    ]
    rows = [
        dict(zip(table["columns"], row, strict=True)) for table in tables for row in table["data"]
    ]
    keys = ("step", "instance_id", "repetition_id", "response", "reward")
    stored = read_samples(run, 1) + read_samples(run, 4)
    assert sorted([row[k] for k in keys] for row in rows) == sorted(
        [s[k] for k in keys] for s in stored
    )


def test_tensorboard_holds_them_too(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("optimization/grad_norm")
    expected = {
        step: row["optimization/grad_norm"] for step, row in read_steps(run).items() if step
    }
    assert {event.step: event.value for event in events} == pytest.approx(expected)


def test_the_saved_config_repeats_the_run_and_another_seed_does_not(run, tmp_path):
    same = again(run, tmp_path / "same", "run.wandb=off")
    assert untimed(read_steps(same)) == untimed(read_steps(run))
    assert torch.equal(weights(same / "model"), weights(run / "model"))
    others = [
        again(
            run,
            tmp_path / str(seed),
            f"run={{seed: {seed}, wandb: off}}",
            "train.steps=1",
            "data={shuffle: false, eval: null}",
        )
        for seed in (0, 1)
    ]
    first, second = (
        {s["response"] for s in read_samples(folder, 1) if len(s["response"]) > 5}
        for folder in others
    )
    assert len(first) > 10 and not first & second


def test_resuming_from_an_older_checkpoint_loses_no_row(run, tmp_path):
    resumed = again(run, tmp_path / "run", f"run.resume={run}/checkpoints/step_000002")
    assert untimed(read_steps(resumed)) == {
        s: row for s, row in untimed(read_steps(run)).items() if s > 2
    }
    assert torch.equal(weights(resumed / "model"), weights(run / "model"))
    assert_wandb_has_every_row(resumed)


def test_resuming_in_place_repeats_only_what_the_checkpoint_lacks(task, models, tmp_path):
    settings = (
        "rollout.engine=transformers",
        "train.save_every=2",
        "data.eval=null",
        "run.resume=true",
    )
    whole = train(task, tmp_path / "whole", *settings)
    cut = train(task, tmp_path / "cut", *settings, "train.steps=2")
    with (cut / "metrics.jsonl").open("a") as file:  # as a kill during step 4 leaves it
        file.write('{"step": 2, "to{"step": 3}\n{"step": 3, "stale": 1}\n{"step": 4, "rew')
    before = [(cut / name).read_text() for name in ("config.yaml", "metrics.jsonl")]
    with pytest.raises(glassloop.UserError, match=r"Cannot resume with another model\.name"):
        train(task, cut, *settings, f"model.name={models('untied')}")
    assert [(cut / name).read_text() for name in ("config.yaml", "metrics.jsonl")] == before
    train(task, cut, *settings)
    assert [path.read_text() for path in cut.glob("replaced/*/metrics.jsonl")] == before[1:]
    assert untimed(read_steps(cut)) == untimed(read_steps(whole))
    assert [row["step"] for row in read_rows(cut)] == [1, 2, 2, 3, 4, 4]
    for change, message in [
        ("run.resume=false", "already holds a run"),
        (f"run.resume={cut}/checkpoints/step_000002", "already holds a run"),
    ]:
        with pytest.raises(glassloop.UserError, match=message):
            train(task, cut, *settings, change)


def test_resuming_with_no_checkpoint_starts_afresh_and_keeps_the_old_results(task, tmp_path):
    settings = "rollout.engine=transformers", "data.eval=null", "run.resume=true"
    old = read_rows(train(task, tmp_path, *settings, "train.steps=3", "run.resume=false"))
    with pytest.raises(glassloop.UserError, match="already holds a run"):  # it finished
        train(task, tmp_path, *settings)
    shutil.rmtree(tmp_path / "model")
    train(task, tmp_path, *settings, "train.steps=1")
    (aside,) = (tmp_path / "replaced").iterdir()
    assert read_rows(aside) == old and len(read_samples(aside, 3)) == 20
    assert len(read_steps(tmp_path)) == len(list((tmp_path / "trajectories").iterdir())) == 1


def test_export_and_eval(run, tmp_path, capfd):
    """vLLM, given the exported model, scores as the trainer's last weights do."""
    assert main(["export", str(run / "checkpoints/step_000004"), str(tmp_path / "out")]) == 0
    assert torch.equal(weights(tmp_path / "out"), weights(run / "model"))
    assert main(["export", str(run / "checkpoints/step_000004"), str(tmp_path / "out")]) == 2
    assert main(["export", str(run), str(tmp_path / "other")]) == 2
    assert "is not a checkpoint" in capfd.readouterr().err

    settings = (
        f"model.name={tmp_path}/out",
        f"run.dir={tmp_path}/eval",
        "eval={samples_per_prompt: 2, max_prompts: 3}",
    )
    assert main(["eval", str(run / "config.yaml"), *settings]) == 0
    samples, model = (
        read_samples(tmp_path / "eval", 0, "eval_trajectories"),
        open_model(run / "model"),
    )
    (row,) = read_rows(tmp_path / "eval")
    assert len(samples) == 6 and row["val-core/held/acc/mean@2"] == pytest.approx(
        fmean(s["correct"] for s in samples)
    )
    for s in samples:
        logprobs, _ = plain_scores(model, s["prompt_ids"], s["response_ids"], 1.3)
        assert s["rollout_logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)


def test_show_prints_a_group_as_plain_text(run, capfd):
    samples = read_samples(run, 2)
    assert any(re.search("[\x00-\x08\x1b]", s["response"]) for s in samples)
    assert main(["show", str(run), "--step", "2"]) == 0
    out = capfd.readouterr().out
    assert out.count("\n  repetition ") == 20 and not re.search("[\x00-\x08\x0b-\x1f]", out)
    assert main(["show", str(run), "--step", "2", "--instance", samples[0]["instance_id"]]) == 0
    shown = re.findall(r"\n  repetition (\d)  reward (\S+)", capfd.readouterr().out)
    assert shown == [(str(s["repetition_id"]), f"{s['reward']:g}") for s in samples[:4]]
    assert main(["show", str(run), "--eval"]) == 0 and "Held 4" in capfd.readouterr().out
    for wrong in (["--step", "9"], ["--instance", "none"]):
        assert main(["show", str(run), *wrong]) == 2


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_sleep_changes_nothing(task, tmp_path, engine):
    settings = (
        f"rollout.engine={engine}",
        "train={steps: 5, lr: 0.02, zero_stage: 3}",
        "data.eval=null",
    )
    asleep, awake = (
        read_steps(train(task, tmp_path / on, *settings, f"rollout.sleep={on}"))
        for on in ("true", "false")
    )
    assert untimed(asleep) == untimed(awake)
    assert max(row[MISMATCH] for row in asleep.values()) < 1e-4


@pytest.mark.cpu_vllm
def test_an_engine_that_a_sync_would_ruin_is_refused(task, models, tmp_path):
    """On a CPU vLLM repacks experts in place, and then loads new ones unpacked."""
    settings = f"model.name={models('moe')}", "train.steps=2", "data.eval=null"
    with pytest.raises(glassloop.UserError, match=r"set rollout\.engine=transformers"):
        train(task, tmp_path, *settings)
    run = train(task, tmp_path, *settings, "rollout.engine=transformers")
    assert read_steps(run)[2][MISMATCH] < 1e-4


def test_failing_rewards_are_counted_and_never_reach_the_weights(models, tmp_path, capfd):
    rows = [{"prompt": "a", "trouble": kind} for kind in ("raise", "hang", "nan", "none")] + [
        {"prompt": "b"}
    ]
    task = [f"model.name={models()}", *write_task(tmp_path, rows)]
    settings = (
        "rollout.engine=transformers",
        "train.steps=1",
        "reward.timeout_s=0.5",
        "data.eval=null",
    )
    run = train(task, tmp_path / "run", *settings)
    row, samples = read_steps(run)[1], read_samples(run, 1)
    assert (row["reward/errors"], row["reward/timeouts"], row["reward/unjudged"]) == (8, 4, 4)
    assert row["reward/raw_reward"] == fmean(s["score"] for s in samples if s["instance_id"] == "4")
    assert all(
        s["advantage"] == 0 and s["correct"] is None for s in samples if s["instance_id"] != "4"
    )
    assert 0 < row["optimization/grad_norm"] < math.inf and weights(run / "model").isfinite().all()
    out = capfd.readouterr().out
    assert "8 reward errors  4 reward timeouts" in out and out.count("The reward failed") == 1


def test_groups_are_told_apart_by_id_whatever_order_they_finish_in(models, tmp_path):
    """Each prompt has a constant reward, and the rows even share their id."""
    rows = [{"id": "same", "prompt": "ab"[i % 2], "trouble": i % 2} for i in range(6)]
    task = [f"model.name={models()}", *write_task(tmp_path, rows)]
    run = train(
        task, tmp_path / "run", "train.steps=1", "rollout.max_new_tokens=150", "data.eval=null"
    )
    samples = read_samples(run, 1)
    assert len({len(s["response_ids"]) for s in samples}) > 4 and {
        s["reward"] for s in samples
    } == {0, 1}
    assert {s["advantage"] for s in samples} == {0} and read_steps(run)[1][
        "optimization/skipped_updates"
    ] == 1
    assert torch.equal(weights(run / "model"), weights(models()))


@pytest.mark.parametrize(("useful_rows", "refills", "trained_useful"), [(6, 8, 5), (0, 2, 0)])
def test_refills_replace_flat_groups_up_to_a_bound(
    models, tmp_path, useful_rows, refills, trained_useful
):
    rows = [{"prompt": str(i)} | ({} if i < useful_rows else {"trouble": 1}) for i in range(16)]
    task = [
        f"model.name={models()}",
        *write_task(tmp_path, rows),
        "data.eval=null",
        "train.steps=1",
    ]
    run = train(
        task, tmp_path / "run", "rollout.engine=transformers", f"rollout.max_refills={refills}"
    )
    row, samples = read_steps(run)[1], read_samples(run, 1)
    trained = [s for s in samples if not s["discarded"]]
    assert len(trained) == 20 and row["rollout/discarded_groups"] == len(samples) / 4 - 5 > 0
    assert len({s["group_id"] for s in trained if s["advantage"]}) == trained_useful
    assert row["rollout/sampled_raw_reward"] == pytest.approx(fmean(s["score"] for s in samples))
    tokens = sum(len(s["response_ids"]) for s in samples)
    assert row["timing_per_token_ms/gen"] == pytest.approx(1000 * row["timing_s/gen"] / tokens)
    assert useful_rows or len(samples) == 20 * (1 + refills)


def test_a_failing_sink_warns_once_and_training_goes_on(task, tmp_path, capfd):
    (tmp_path / "tensorboard").touch()  # a file where its folder should be
    settings = (
        "rollout.engine=transformers",
        "metrics={tensorboard: true, print_every: 4, max_categories: 2}",
    )
    run = train(task, tmp_path, *settings, "rollout.top_k=5", "train.fast_path=false")
    out = capfd.readouterr().out
    assert out.count("Cannot write to TensorBoard") == 1 and list(read_steps(run)) == [
        0,
        1,
        2,
        3,
        4,
    ]
    assert out.count("\n  repetition ") == 20 and out.count("the rest go under `other`") == 1
    assert "narrower distribution" in out and "because train.fast_path is off" in out


def test_two_ranks_give_the_run_of_one(run, tmp_path):
    """At ZeRO 3. Neither data set divides over the ranks."""
    folder = tmp_path / "run"
    output = torchrun(
        "glassloop",
        "train",
        run / "config.yaml",
        f"run.dir={folder}",
        "train={zero_stage: 3, steps: 2}",
    )
    assert output.count("step 2/2") == 1
    for step, kind in [(1, "trajectories"), (0, "eval_trajectories")]:
        one, two = (
            [(s["group_id"], s["response_ids"]) for s in read_samples(f, step, kind)]
            for f in (run, folder)
        )
        assert one == two
        long = [tuple(ids) for _, ids in two if len(ids) > 5]
        assert len(set(long)) == len(long) > 8
    one, two = (untimed(read_steps(f)) for f in (run, folder))
    for step in (0, 1):
        same = [key for key in one[step] if not key.startswith("global_seqlen")]
        assert {k: two[step][k] for k in same} == pytest.approx(
            {k: one[step][k] for k in same}, rel=2e-3, abs=1e-4
        )
    assert (
        two[2][MISMATCH] < 1e-4 and two[1]["global_seqlen/mean"] == one[1]["global_seqlen/mean"] / 2
    )
    assert (
        two[1]["global_seqlen/balanced_max"] + two[1]["global_seqlen/balanced_min"]
        == one[1]["global_seqlen/mean"]
    )
