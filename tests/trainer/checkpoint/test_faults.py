"""Faults in real processes. benchmarks/kills.py has kill -9, and test_nodes.py a rank's death."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from functools import cache

import pytest
import torch
from support.runs import (
    assert_same_run,
    command,
    read_samples,
    read_steps,
    saved_steps,
    set_trap,
    train,
    weights,
    write_task,
)

from glassloop import UserError
from glassloop.scripts.cli import main

pytestmark = pytest.mark.slow

# Step n trains on the rows 2n - 2 and 2n - 1.
SETTINGS = [
    "rollout={engine: transformers, prompts_per_step: 2, max_new_tokens: 12}",
    "data={shuffle: false, eval: null}",
    "train.steps=6",
]


@pytest.fixture
def task(tmp_path, models):
    return [f"model.name={models()}", *write_task(tmp_path), *SETTINGS]


@pytest.fixture(scope="module")
def whole(tmp_path_factory, models):
    """`whole(*settings)` is the run of the same task that meets no fault."""
    task = [f"model.name={models()}", *write_task(tmp_path_factory.mktemp("task")), *SETTINGS]
    return cache(lambda *settings: train(task, tmp_path_factory.mktemp("whole"), *settings))


def launch(arguments, *before, **variables):
    return subprocess.run(
        [*before, sys.executable, "-m", "glassloop", *arguments],
        capture_output=True,
        text=True,
        timeout=300,
        env={k: v for k, v in os.environ.items() if k != "WANDB_SERVICE"} | variables,
    )


def on_a_small_disk(arguments, disk, kept):
    """Runs with a 32 MiB file system at `disk`, and copies what it leaves there to `kept`."""
    disk.mkdir()
    mount = ["bwrap", "--dev-bind", "/", "/", "--size", str(2**25), "--tmpfs", str(disk)]
    if not shutil.which("bwrap") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("bubblewrap cannot mount a file system here")
    script = f'"$@"; status=$?; cp -r {shlex.join(map(str, [disk / "run", kept]))}; exit $status'
    return launch(arguments, *mount, "sh", "-c", script, "-")


def fill(disk, spare=0):
    size = f"os.statvfs('{disk}').f_bavail * os.statvfs('{disk}').f_frsize - {spare}"
    return f"os.posix_fallocate(os.open('{disk}/filler', os.O_CREAT | os.O_RDWR), 0, {size})"


# Room for nothing; for the metrics; and for the model too, but not the optimizer.
@pytest.mark.parametrize("spare", [0, 200_000, 700_000])
def test_a_full_disk_ends_the_run_and_spoils_nothing(task, whole, tmp_path, spare):
    disk, settings = tmp_path / "disk", ["train={save_every: 2, keep_checkpoints: 1}"]
    settings += ["metrics.report=false"]
    set_trap(task, "Row 6", fill(disk, spare))
    result = on_a_small_disk(command(task, disk / "run", *settings), disk, tmp_path / "kept")
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "Cannot write" in result.stderr and "Make room" in result.stderr
    assert saved_steps(tmp_path / "kept") == [2]
    resumed = train(task, tmp_path / "kept", *settings, "run.resume=true")
    assert_same_run(resumed, whole(*settings))


def test_a_disk_that_is_full_for_a_while_loses_no_result(task, whole, tmp_path):
    disk = tmp_path / "disk"
    set_trap(task, "Row 2", fill(disk))
    set_trap(task, "Row 8", f"os.truncate('{disk}/filler', 0)")
    result = on_a_small_disk(command(task, disk / "run"), disk, tmp_path / "kept")
    assert result.returncode == 0 and result.stdout.count("They are kept for now") == 1
    assert_same_run(tmp_path / "kept", whole())


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_gradients_that_are_not_finite_are_skipped_until_three_come_in_a_row(
    models, tmp_path, stage
):
    huge = [False, True, True, False, True, True, True, False]
    write_task(tmp_path, [{"prompt": "a", "answer": 3e38 if on else 1} for on in huge])
    (tmp_path / "huge.py").write_text(
        "def f(response, answer, row): return answer * (sum(response.encode()) % 7 - 3)"
    )
    task = [f"model.name={models()}", f"data.train={tmp_path}/rows.jsonl", *SETTINGS]
    settings = [f"reward.name={tmp_path}/huge.py:f", "objective.normalize_advantages=false"]
    settings += [f"train={{steps: 8, lr: 0.01, save_every: 4, zero_stage: {stage}}}"]
    with pytest.raises(UserError, match=r"(?s)not finite for 3 steps in a row.*Step 7 is saved"):
        train(task, tmp_path / "run", *settings, "rollout.prompts_per_step=1")
    steps = read_steps(tmp_path / "run")
    assert [row["optimization/nonfinite_updates"] for row in steps.values()] == huge[:7]
    sound, last = (weights(tmp_path / f"run/checkpoints/step_00000{n}") for n in (4, 7))
    assert torch.equal(sound, last) and not torch.equal(last, weights(models()))


def test_running_out_of_memory_names_the_settings_that_help(task, models, tmp_path):
    """A chunk's logits take 400 MB. After sampling, the process is allowed 150 MB more."""
    limit = "psutil.Process(trainer).memory_info().vms + 150_000_000"
    set_trap(
        task,
        "Row 1",
        f"import psutil, resource; resource.prlimit(trainer, resource.RLIMIT_AS, ({limit}, -1))",
    )
    settings = f"model.name={models('wide')}", "rollout={max_new_tokens: 64, temperature: 2}"
    result = launch(command(task, tmp_path / "run", *settings))
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "Out of memory in the trainer" in result.stderr
    assert "a lower train.head_chunk_tokens (now 512)" in result.stderr


@pytest.mark.parametrize("number", [9, 19], ids=["dies", "hangs"])
def test_training_outlives_wandb(task, whole, tmp_path, number):
    service = "[p for p in psutil.Process(trainer).children() if p.name() == 'wandb-core']"
    set_trap(task, "Row 4", f"import psutil; ({service})[0].send_signal({number})")
    impatient = "from glassloop.metrics.sinks import wandb_sink; wandb_sink.ANSWER_S = 3; "
    rest = "import sys; from glassloop.scripts.cli import main; sys.exit(main(sys.argv[4:]))"
    start = [sys.executable, "-c", impatient + rest]
    result = launch(command(task, tmp_path / "run", "run.wandb=offline"), *start)
    assert result.returncode == 0 and result.stdout.count("Cannot write to wandb") == 1
    assert "Traceback" not in result.stderr
    assert_same_run(tmp_path / "run", whole())


@pytest.mark.cpu_vllm
def test_no_key_reaches_a_file_or_the_terminal(task, tmp_path):
    keys = {"WANDB_API_KEY": "a1b2" * 10, "HF_TOKEN": "hf_" + "Zq" * 17, "JUDGE_KEY": "sk-0123abcd"}
    set_trap(task, "Row 0", f"raise OSError([os.environ[name] for name in {list(keys)}])")
    settings = "run.wandb=offline", "rollout.engine=vllm", "train={steps: 1, save_every: 1}"
    result = launch(command(task, tmp_path / "run", *settings), **keys)
    assert result.returncode == 0 and "'$JUDGE_KEY'" in result.stdout
    texts = [result.stdout, result.stderr, repr(read_samples(tmp_path / "run", 1))]
    texts += [p.read_text("latin-1") for p in (tmp_path / "run").rglob("*") if p.is_file()]
    assert len(texts) > 20 and not [key for key in keys.values() for text in texts if key in text]


def test_a_model_s_own_code_runs_only_when_asked_for(task, models, tmp_path, capfd):
    folder, ran = shutil.copytree(models(), tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"open('{ran}', 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig): model_type = 'own'\n"
        "class Model(LlamaForCausalLM): config_class = Config\n"
    )
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": names})
    )
    for key in ("model.name", "teacher.model"):
        assert main(command(task, tmp_path / "run", f"{key}={folder}")) == 2
        assert "model.trust_remote_code=true" in capfd.readouterr().err and not ran.exists()
    settings = f"model={{name: '{folder}', trust_remote_code: true}}", "train.save_every=6"
    modules = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    assert launch(command(task, tmp_path / "run", *settings), **modules).returncode == 0
    ran.unlink()
    export = ["export", f"{tmp_path}/run/checkpoints/step_000006", f"{tmp_path}/out"]
    assert main(export) == 2 and "--trust-remote-code" in capfd.readouterr().err
    assert not ran.exists()
    assert launch([*export, "--trust-remote-code"], **modules).returncode == 0 and ran.exists()
