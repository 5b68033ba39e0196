"""A run that is stopped goes on as if it had not been."""

import json
import shutil
import signal
import subprocess
import sys
import zipfile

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
    wandb_history,
    wandb_records,
    write_task,
)

from glassloop import UserError
from glassloop.scripts.cli import main
from glassloop.trainer.checkpoint import checksums
from glassloop.trainer.checkpoint.checkpointer import Checkpointer
from glassloop.trainer.checkpoint.folder import temporary_steps
from glassloop.trainer.checkpoint.state import DamagedCheckpoint, read_state
from glassloop.trainer.model.zero import ZeroModel

pytestmark = pytest.mark.slow

# An epoch has three steps. The teacher's average and the schedule both carry state.
SETTINGS = [
    "rollout={prompts_per_step: 4, max_new_tokens: 12}",
    "teacher.self_distill=true",
    "objective={distill_weight: 0.5, kl_coef: 0.01}",
    "train={steps: 5, schedule: cosine, warmup_steps: 1, eval_every: 2}",
    "run.resume=true",
]


@pytest.fixture(scope="module")
def task(tmp_path_factory, models):
    return [f"model.name={models()}", *write_task(tmp_path_factory.mktemp("task")), *SETTINGS]


@pytest.fixture(scope="module")
def whole(task, tmp_path_factory):
    return train(task, tmp_path_factory.mktemp("whole"), "train.save_every=1")


@pytest.fixture
def copy(whole, tmp_path):
    """As a kill just before the final model would leave it."""
    return shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("model"))


def new_prompt(run, step):
    """One that this step has, and the step before has not."""
    now, before = ({s["instance_id"] for s in read_samples(run, n)} for n in (step, step - 1))
    return f"Row {min(now - before)}"


def test_signals_save_the_last_whole_step(task, whole, tmp_path):
    """Before any step, inside an epoch, in a validation, and at an epoch's edge."""
    handler, numbers = signal.getsignal(signal.SIGINT), [signal.SIGTERM, signal.SIGINT] * 2
    late = tmp_path / "late"
    for saved, prompt in enumerate(
        ["Held 0", new_prompt(whole, 2), "Held 0", new_prompt(whole, 4)]
    ):
        # The second signal comes once sampling is over, and only this grade is awaited.
        stop = f"time.sleep({2 * (saved == 1)}); os.kill(trainer, {numbers[saved]})"
        set_trap(task, prompt, f"{stop}; time.sleep(20); open('{late}', 'w')")
        settings = "run.wandb=offline", "train.keep_checkpoints=1", "reward.timeout_s=60"
        with pytest.raises((SystemExit, KeyboardInterrupt)[saved % 2]) as ended:
            train(task, tmp_path, *settings)
        assert ended.value.args == (() if saved % 2 else (143,))
        assert saved_steps(tmp_path) == [saved] and not late.exists()
    train(task, tmp_path, "run.wandb=offline")
    assert_same_run(tmp_path, whole)
    assert not (tmp_path / "replaced").exists()
    assert signal.getsignal(signal.SIGINT) is handler

    starts = [record.run for record in wandb_records(tmp_path) if record.HasField("run")]
    assert len(starts) == 5 and len({run.run_id for run in starts}) == 1
    logged = [row["step"] for row in wandb_history(tmp_path) if "timing_s/step" in row]
    assert logged == [1, 2, 3, 4, 5]


def test_a_second_ctrl_c_does_not_wait(task, tmp_path, monkeypatch):
    """It comes while the weights are being gathered for the save."""
    set_trap(task, "Held 0", "os.kill(trainer, 2)")
    monkeypatch.setattr(ZeroModel, "master_weights", lambda *_: signal.raise_signal(signal.SIGINT))
    assert main(command(task, tmp_path, "rollout.engine=transformers")) == 130
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_validation_after_its_checkpoint_is_not_logged_twice(task, whole, copy):
    for step in (3, 4, 5):
        shutil.rmtree(copy / f"checkpoints/step_{step:06d}")
    state = copy / "checkpoints/step_000002/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"validated": False}))
    state.with_name("checksums.json").unlink()
    assert_same_run(train(task, copy), whole)


def test_a_cut_off_checkpoint_gives_way_to_the_one_before(task, whole, copy, capfd):
    newest = copy / "checkpoints/step_000005"
    shard = next(newest.glob("zero/*optim_states.pt"))
    shard.write_bytes(shard.read_bytes()[:1000])
    (copy / "checkpoints/step_000004/model.safetensors").unlink()
    (copy / "checkpoints/step_000003/state.json").write_text('{"step": 3, "da')
    (copy / "checkpoints/.step_000006.partial").mkdir()
    with pytest.raises(UserError, match=r"step_000005 is damaged: zero/.* has 1000 of its"):
        train(task, copy.parent / "new", f"run.resume={newest}")
    train(task, copy, "train={save_every: 2, keep_checkpoints: 2}")
    out = capfd.readouterr().out
    assert out.count("Falling back") == 3 and "Going on after step 2" in out
    assert_same_run(copy, whole)
    (aside,) = (copy / "replaced").iterdir()
    assert saved_steps(copy) == [4, 5] and saved_steps(aside) == [3, 4, 5]


def flip_a_bit(path):
    """In a zip archive, it lies in the largest tensor."""
    data = bytearray(path.read_bytes())
    at = len(data) // 2
    if zipfile.is_zipfile(path):
        largest = max(zipfile.ZipFile(path).infolist(), key=lambda part: part.file_size)
        at = largest.header_offset + largest.file_size // 2
    data[at] ^= 1
    path.write_bytes(data)


def test_damage_that_keeps_the_size_gives_way_too(task, whole, copy, capfd):
    """The checkpoint of step 4 is as an older version wrote it, without checksums."""
    third, fourth, fifth = (copy / f"checkpoints/step_00000{step}" for step in (3, 4, 5))
    flip_a_bit(fifth / "zero/teacher_rank0.safetensors")
    flip_a_bit(next(fourth.glob("zero/*optim_states.pt")))
    (fourth / "checksums.json").unlink()
    text = (third / "state.json").read_text()
    (third / "state.json").write_text(text.replace('"data_position": 12', '"data_position": 13'))
    with pytest.raises(UserError, match=r"step_000005 is damaged: zero/teacher.* has changed"):
        train(task, copy.parent / "new", f"run.resume={fifth}")
    train(task, copy)
    out = capfd.readouterr().out
    assert out.count("Falling back") == 3 and "Going on after step 2" in out
    assert_same_run(copy, whole)
    assert len(list(copy.glob("replaced/*/checkpoints/step_*/state.json"))) == 3


def test_every_file_of_a_checkpoint_is_checked(copy, capfd):
    checkpoint = copy / "checkpoints/step_000005"
    names = checksums.in_order(read_state(checkpoint).files)
    paths = [path for path in checkpoint.rglob("*") if path.is_file()]
    assert len(paths) > 10
    for path in paths:
        flip_a_bit(path)
        with pytest.raises(DamagedCheckpoint):
            checksums.verify(checkpoint, names)
        flip_a_bit(path)
        checksums.verify(checkpoint, names)
    flip_a_bit(checkpoint / "model.safetensors")
    uses = [["export", checkpoint, copy / "out"], ["eval", checkpoint], ["eval", copy]]
    uses += [["train", "gkd", f"{key}={checkpoint}"] for key in ("model.name", "teacher.model")]
    for arguments in uses:
        assert main(list(map(str, arguments))) == 2
        assert "model.safetensors has changed" in capfd.readouterr().err


def test_an_older_checkpoint_may_hold_files_that_are_no_zip_archives(tmp_path):
    torch.save(torch.ones(9), tmp_path / "own.pt", _use_new_zipfile_serialization=False)
    checksums.verify(tmp_path, ["own.pt"])
    (tmp_path / "own.pt").write_bytes(bytes(500))
    with pytest.raises(DamagedCheckpoint):
        checksums.verify(tmp_path, ["own.pt"])


def test_temporary_checkpoints_replace_only_each_other(task, whole, tmp_path, monkeypatch):
    seen, save = [], Checkpointer.save

    def save_and_look(*args, **options):
        save(*args, **options)
        seen.append((saved_steps(tmp_path), temporary_steps(tmp_path)))
        if len(seen) == 4:
            raise ZeroDivisionError  # as a crash would

    monkeypatch.setattr(Checkpointer, "save", save_and_look)
    settings = "train={save_every_minutes: 1e-9, keep_checkpoints: 1}"
    with pytest.raises(ZeroDivisionError):
        train(task, tmp_path, settings, "train.save_every=3")
    assert seen == [([1], [1]), ([2], [2]), ([3], []), ([3, 4], [4])]
    assert_same_run(train(task, tmp_path, "train.save_every=3"), whole)
    assert seen[4:] == [([3, 5], [])] and not (tmp_path / "replaced").exists()


def test_a_checkpoint_of_a_newer_format_is_not_passed_over(task, copy):
    (copy / "checkpoints/step_000005/state.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="newer glassloop"):
        train(task, copy)


def test_a_finished_run_can_be_requeued_and_extended(task, tmp_path):
    settings = "rollout.engine=transformers", "data.eval=null"
    run = train(task, tmp_path / "run", *settings, "train.steps=2")
    before = shutil.copytree(run, tmp_path / "before")
    assert_same_run(train(task, run, *settings, "train.steps=2"), before)
    steps = read_steps(train(task, run, *settings, "train={steps: 3, lr: 0.5, schedule: constant}"))
    assert list(steps) == [1, 2, 3] and steps[3]["actor/lr"] == 0.5


@pytest.mark.parametrize(
    "change", ["run.seed=1", "data.shuffle=false", "data.train", "model.dtype=bfloat16"]
)
def test_what_resuming_cannot_honour_is_refused_by_name(task, whole, copy, change):
    if change == "data.train":
        rows = [{"prompt": f"Other {i}"} for i in range(12)]
        change = write_task(copy.parent, rows)[0]
    key = change.partition("=")[0]
    with pytest.raises(UserError, match=f"Cannot resume with another {key}: .*model.name="):
        train(task, copy, change, "rollout.engine=transformers")
    for name in ("config.yaml", "metrics.jsonl"):
        assert (copy / name).read_bytes() == (whole / name).read_bytes()


def test_the_model_and_the_data_may_move(task, whole, copy, models):
    shutil.rmtree(copy / "checkpoints/step_000005")
    moved = write_task(copy.parent)[0], f"model.name={copy.parent}/moved"
    shutil.copytree(models(), copy.parent / "moved")
    assert_same_run(train(task, copy, *moved), whole)


def test_two_runs_cannot_share_a_folder(task, tmp_path):
    """The second is started from inside the first."""
    arguments = command(task, tmp_path / "run", "rollout.engine=transformers", "train.steps=1")
    second = [sys.executable, "-m", "glassloop", *arguments]
    code = f"import subprocess; subprocess.run({second}, stderr=open('{tmp_path}/said', 'w'))"
    set_trap(task, "Held 0", code)
    assert main(arguments) == 0
    assert "Another run is using" in (tmp_path / "said").read_text()
    assert subprocess.run([*second, "--dry-run"], capture_output=True).returncode == 0
