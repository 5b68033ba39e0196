"""The examples run, and agree with the trainers that they attach to."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT
from support.runs import read_samples, read_steps, write_task
from support.tiny import make_groups, make_tokenizer
from support.updates import ADVANTAGES, assert_plain_gradient, start
from transformers import AutoModelForSequenceClassification

from glassloop.scripts.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture
def run(models, tmp_path, monkeypatch):
    """Runs the first command of an example's docstring, with a tiny model on a tiny task."""
    monkeypatch.chdir(ROOT)

    def run(name, *more):
        line = re.search("^glassloop (.*)", (ROOT / "examples" / name).read_text(), re.M)[1]
        command, recipe, *own = shlex.split(line)
        tiny = [f"model.name={models('roomy')}", *write_task(tmp_path), "data.eval=null"]
        tiny += ["rollout={engine: transformers, max_new_tokens: 14}", "train.steps=2"]
        assert (
            main([command, recipe, *tiny, *own, *more, f"run={{dir: {tmp_path}/r, wandb: off}}"])
            == 0
        )
        return tmp_path / "r"

    return run


def test_the_reward(run):
    for sample in read_samples(run("reward.py"), 1):
        words = len(sample["response"].split())
        assert sample["score"] == pytest.approx(sample["correct"] - words / 50)
    brief = runpy.run_path("examples/reward.py")["brief"]
    assert brief("It is 7.", 7, {})["correct"] and not brief("It is 17.", 7, {})["correct"]


def test_the_tool(run):
    for sample in read_samples(run("tool_env.py"), 1):
        assert "Add two whole numbers" in sample["prompt"] and sample["score"] is not None
    env = runpy.run_path("examples/tool_env.py")["with_tools"]({})
    replies, done, _ = env.step('<tool_call>{"name": "add", "arguments": {"a": 2, "b": "40"}}')
    assert replies[0]["content"] == "42" and not done


def test_the_policy_loss(run, cluster, models, monkeypatch):
    assert read_steps(run("policy_loss.py"))[2]["optimization/grad_norm"] > 0
    monkeypatch.setattr("support.plain.sample_losses", lambda cur, *rest: -rest[4] * cur)  # r is 1
    settings = "objective={policy_loss: 'examples/policy_loss.py:cispo', importance: none}"
    assert_plain_gradient(*start(cluster, models(), settings), make_groups(ADVANTAGES))


def test_the_advantage_estimator(run):
    samples = read_samples(run("advantage.py"), 1)
    assert any(sample["advantage"] for sample in samples)
    for own in samples:
        others = [s["reward"] for s in samples if s["group_id"] == own["group_id"] and s is not own]
        assert own["advantage"] == pytest.approx(own["reward"] - np.mean(others))


def test_training_on_high_entropy_tokens(run):
    samples = read_samples(run("step_advantage.py"), 1)
    entropies = sorted(entropy for sample in samples for entropy in sample["entropy"])
    used = [e for s in samples for e, a in zip(s["entropy"], s["advantages"], strict=True) if a]
    assert used and min(used) >= entropies[int(0.79 * len(entropies))]


def test_reinforce_pp(run):
    estimator = "objective.step_advantage=examples/step_advantage.py:reinforce_pp"
    samples = read_samples(run("step_advantage.py", estimator, "metrics.reference_kl=true"), 2)
    returns = np.array(
        [
            s["reward"] - 0.01 * (sum(s["old_logprobs"][t:]) - sum(s["ref_logprobs"][t:]))
            for s in samples
            for t in range(len(s["response_ids"]))
        ]
    )
    found = np.concatenate([sample["advantages"] for sample in samples])
    assert found == pytest.approx((returns - returns.mean()) / returns.std(), abs=1e-4)


def test_the_reward_model(run, models, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(models("roomy"), num_labels=1)
    model.save_pretrained(tmp_path / "judge")
    (tokenizer := make_tokenizer()).save_pretrained(tmp_path / "judge")
    for sample in read_samples(run("reward_model.py", f"reward.args.model={tmp_path}/judge"), 1):
        text = tokenizer.decode(sample["response_ids"], skip_special_tokens=True)
        said = f"{sample['prompt']} {text}\n"
        alone = model(**tokenizer(said, add_special_tokens=False, return_tensors="pt")).logits
        assert sample["score"] == pytest.approx(alone.item(), abs=1e-4)


def test_the_metrics(run):
    folder = run("metric.py")
    row, samples = read_steps(folder)[2], read_samples(folder, 2)
    right = [sample["response_ids"] for sample in samples if sample["correct"]]
    shares = [len(set(ids)) / len(ids) for ids in right]
    assert row["custom/correct/distinct"] == pytest.approx(np.mean(shares))
    sure = np.concatenate([sample["entropy"] for sample in samples]) < 0.5
    assert row["custom/sure"] == pytest.approx(sure.mean()) and "custom/late/sure" in row


def test_the_rule(run, capfd):
    folder = run("rule.py")
    assert "[warning] too_curt at step 2" in capfd.readouterr().out
    assert "answers without reasoning" in (folder / "report.html").read_text()
    for flags in ([], ["--rule", "examples/rule.py:too_curt"], []):
        saved = (folder / "findings.json").exists()
        assert main(["diagnose", str(folder), *flags]) == 0
        assert ("too_curt at step 2" in capfd.readouterr().out) == (saved or bool(flags))
        (folder / "findings.json").unlink(missing_ok=True)


def test_training_from_python(models, tmp_path, monkeypatch, capfd):
    tiny = [f"model.name={models()}", *write_task(tmp_path), "train.steps=1", "run.wandb=off"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", *tiny, "rollout.engine=transformers"])
    runpy.run_path(str(ROOT / "examples" / "from_python.py"), run_name="__main__")
    assert capfd.readouterr().out.count("{'val-core/held/acc/mean@1'") == 2
    rates = {read_steps(folder)[1]["actor/lr"] for folder in (tmp_path / "runs").iterdir()}
    assert rates == {3e-6, 1e-5}


def test_the_metrics_attach_to_trl(models, tmp_path, capsys):
    example = ROOT / "examples" / "trl_metrics.py"
    # Runs in this process have made it a rank; the example is a process alone.
    environment = {k: v for k, v in os.environ.items() if not k.endswith(("RANK", "WORLD_SIZE"))}
    command = [sys.executable, example, models("untied"), tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    steps = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"][:2]
    for row in steps:
        assert row["reward/raw_reward"] == pytest.approx(row["reward"])
        assert row["optimization/entropy"] == pytest.approx(row["entropy"], rel=1e-4)
        assert row["response_stats/response_len"] == row["completions/mean_length"]
        assert row["reward/signal_group_frac"] == 1 - row["frac_reward_zero_std"]
        assert row["reward/before/count_frac"] == 0.5

    # TRL's own keys alone: a random model writes to the limit.
    state = json.loads((path := tmp_path / "trainer_state.json").read_text())
    own = r"[a-z_]+|(completions|rewards|clip_ratio)/.*"
    rows = [{k: v for k, v in row.items() if re.fullmatch(own, k)} for row in state["log_history"]]
    path.write_text(json.dumps(state | {"log_history": rows}))
    assert main(["diagnose", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    (finding,) = found["findings"]
    assert finding["rule"] == "truncation" and "completions/clipped_ratio" in finding["evidence"]
    assert "mismatch" in found["unjudged"] and "no_signal" not in found["unjudged"]
