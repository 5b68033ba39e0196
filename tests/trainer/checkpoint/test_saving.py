"""A saved model has the original's settings, and start-up finds what would stop a save."""

import errno
import json
import re
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from support.runs import read_steps, saved_steps, train, weights, write_task
from support.tiny import open_model
from transformers import PreTrainedTokenizerBase

from glassloop import UserError
from glassloop.scripts.cli import main
from glassloop.trainer.checkpoint.checkpointer import Checkpointer
from glassloop.trainer.checkpoint.folder import move_aside
from glassloop.trainer.checkpoint.shortage import cannot_write

pytestmark = pytest.mark.slow

SETTINGS = ["rollout={engine: transformers, prompts_per_step: 2, max_new_tokens: 10}"]
SETTINGS += ["train={steps: 1, save_every: 1}", "metrics.report=false", "data.eval=null"]


@pytest.fixture
def task(tmp_path, models):
    return [f"model.name={models()}", *write_task(tmp_path), *SETTINGS]


def read(folder, name):
    return json.loads((folder / name).read_text())


def with_settings(model, folder, **settings):
    shutil.copytree(model, folder)
    (folder / "config.json").write_text(json.dumps(read(folder, "config.json") | settings))
    return folder


def saved_models(run, tmp_path):
    assert main(["export", str(run / "checkpoints/step_000001"), f"{tmp_path}/out"]) == 0
    return run / "model", tmp_path / "out"


@pytest.mark.parametrize(("file", "rank"), [("generation_config.json", 0), ("config.json", 4)])
def test_sampling_defaults_without_do_sample_are_saved(models, task, tmp_path, file, rank):
    defaults = {"temperature": 0.7, "top_p": 0.8, "length_penalty": 2.0}
    source = with_settings(
        models(), tmp_path / "source", **defaults if file == "config.json" else {}
    )
    (source / "generation_config.json").unlink()
    if file == "generation_config.json":
        (source / file).write_text(json.dumps(defaults))
    run = train(task, tmp_path / "run", f"model={{name: '{source}', lora_rank: {rank}}}")
    for folder in saved_models(run, tmp_path):
        found = open_model(folder).generation_config
        assert {key: getattr(found, key) for key in defaults} == defaults and not found.do_sample


def test_a_config_s_extra_outputs_change_nothing_and_are_saved(models, task, tmp_path, capfd):
    plain = train(task, tmp_path / "plain", f"model.name={models('moe')}")
    assert "auxiliary" not in capfd.readouterr().out
    settings = {"output_router_logits": True, "router_aux_loss_coef": 10.0}
    settings |= {"output_attentions": True, "output_hidden_states": True}
    source = with_settings(models("moe"), tmp_path / "source", **settings)
    run = train(task, tmp_path / "run", f"model.name={source}")
    assert "auxiliary load-balancing loss is not applied" in capfd.readouterr().out
    assert read_steps(run)[1]["optimization/grad_norm"] > 0
    assert (weights(run / "model") - weights(plain / "model")).abs().max() < 1e-6
    for folder in saved_models(run, tmp_path):
        assert read(folder, "config.json").items() >= settings.items()


def assert_refused_at_start_up(task, run, message):
    with pytest.raises(UserError, match=message):
        train(task, run)
    assert not (run / "metrics.jsonl").exists() and not list(run.glob(".*partial"))


def test_a_tokenizer_that_cannot_be_saved_is_found_at_start_up(task, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise TypeError("it cannot be serialised")

    monkeypatch.setattr(PreTrainedTokenizerBase, "save_pretrained", refuse)
    assert_refused_at_start_up(task, tmp_path / "run", "has not begun.*cannot be serialised")


def test_a_broken_link_for_the_checkpoints_is_found_at_start_up(task, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "unmounted")
    assert_refused_at_start_up(task, tmp_path / "run", "has not begun.*run/checkpoints")


@pytest.mark.parametrize(("size", "what"), [(3, "The trained model"), (15, "A checkpoint")])
def test_a_disk_without_room_is_found_at_start_up(models, task, tmp_path, monkeypatch, size, what):
    usage = shutil.disk_usage(tmp_path)._replace(free=size * len(weights(models())))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_refused_at_start_up(task, tmp_path / "run", f"{what} needs at least")


ALWAYS = "train={steps: 4, save_every: 0, save_every_minutes: 1e-9}"


@pytest.mark.parametrize(
    ("error", "failing", "left"),
    [(OSError(errno.EDQUOT, "Quota exceeded"), 1, [4]), (MemoryError(), 4, [])],
)
def test_a_temporary_checkpoint_that_fails_does_not_end_the_run(
    cluster, models, tmp_path, monkeypatch, capfd, error, failing, left
):
    """DeepSpeed's write fails on one rank. A finished run keeps none but that of its last step."""
    folder, save = cluster.gather(tmp_path)[0], torch.save
    task = cluster.gather(write_task(folder) if cluster.rank == 0 else None)[0]

    def save_or_fail(state, path, **options):
        if f"step_00000{failing}" in path and cluster.rank == cluster.size - 1:
            raise error
        save(state, path, **options)

    monkeypatch.setattr(torch, "save", save_or_fail)
    run = train([f"model.name={models()}", *task, *SETTINGS], folder / "run", ALWAYS)
    warned = re.findall(r"Step (\d) gets no temporary", capfd.readouterr().out)
    assert warned == [str(failing)] * (cluster.rank == 0)
    assert saved_steps(run) == left and (run / "model").exists()


def test_a_temporary_checkpoint_leaves_room_for_the_last(models, task, tmp_path, monkeypatch):
    """The disk has room for one checkpoint and the model, but not for two."""
    usage, room = shutil.disk_usage(tmp_path), 36 * len(weights(models()))

    def with_little_room(_):
        return usage._replace(
            free=room - sum(p.stat().st_size for p in tmp_path.rglob("step_*/**/*"))
        )

    monkeypatch.setattr(shutil, "disk_usage", with_little_room)
    run = train(task, tmp_path / "run", ALWAYS, "run.resume=true")
    assert [step for step, row in read_steps(run).items() if "timing_s/save_checkpoint" in row] == [
        4
    ]


def test_a_temporary_checkpoint_removes_no_other(task, tmp_path, monkeypatch):
    """There are more of them than train.keep_checkpoints allows, as there are after a fault."""
    run = train(task, tmp_path / "run", "train.steps=2")
    monkeypatch.setattr(Checkpointer, "saving_at_the_end", lambda _: nullcontext())
    train(task, run, ALWAYS, "train.keep_checkpoints=1", "run.resume=true")
    assert saved_steps(run) == [1, 2, 3]


def test_checkpoints_on_another_disk_are_set_aside_there(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        (tmp_path / "checkpoints").symlink_to(disk := Path(name))
        for step in (1, 2):
            (disk / f"step_{step}").mkdir()
        aside = move_aside(tmp_path, list(tmp_path.glob("checkpoints/*")))
        assert saved_steps(aside) == [1, 2] and not list(disk.glob("step_*"))


@pytest.mark.parametrize(
    ("error", "full"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), True),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), True),
        (SafetensorError("I/O error: No space left on device (os error 28)"), True),
        (OSError(errno.EACCES, "Permission denied"), False),
        (SafetensorError("I/O error: File too large (os error 27)"), False),
        (RuntimeError("unexpected pos 64 vs 0"), False),
        (ValueError("GenerationConfig is invalid"), False),
    ],
)
def test_only_a_full_disk_is_blamed(tmp_path, error, full):
    said = str(cannot_write(tmp_path / "model", error))
    assert str(error) in said and ("disk is full" in said) == ("Make room" in said) == full
