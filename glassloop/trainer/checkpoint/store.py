"""Checkpoints, and models that transformers and vLLM can load."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from glassloop import files
from glassloop.errors import UserError
from glassloop.trainer.checkpoint.shortage import cannot_write, check_room
from glassloop.trainer.checkpoint.state import NAME, State
from glassloop.trainer.model import lora
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.teachers.base import Teacher

ROLLOUTS, HISTORIES = "rollouts.json", "histories.json"


def checkpoint_path(run_folder: Path, step: int) -> Path:
    return run_folder / "checkpoints" / f"step_{step:06d}"


def save_checkpoint(
    policy: Policy,
    teacher: Teacher | None,
    state: State,
    run_folder: Path,
    rollouts: Sequence[Any] = (),
    histories: Mapping[int, Any] | None = None,
) -> None:
    """Save the master weights as a model or an adapter, with DeepSpeed's shards and the state."""
    target = checkpoint_path(run_folder, state.step)
    with _writing(policy, target) as folder:
        _write_model(policy, target, masters=True)
        policy.optimizer.save(folder)
        if teacher:
            teacher.save(folder)
        policy.cluster.gather(None)
        if policy.cluster.rank == 0:
            (folder / ROLLOUTS).write_text(json.dumps(rollouts))
            (folder / HISTORIES).write_text(json.dumps(histories or {}))
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            sizes = {str(path.relative_to(folder)): path.stat().st_size for path in paths}
            (folder / NAME).write_text(json.dumps(asdict(replace(state, files=sizes)), indent=1))


def load_checkpoint(policy: Policy, teacher: Teacher | None, checkpoint: Path) -> None:
    policy.optimizer.load(checkpoint)
    if teacher:
        teacher.restore(checkpoint)


def save_model(policy: Policy, target: Path, masters: bool = False, card: str = "") -> None:
    """Save the weights that the engine last had, or the float32 masters (LoRA's adapter alone)."""
    with _writing(policy, target) as folder:
        _write_model(policy, target, masters)
        if card and policy.cluster.rank == 0:
            (folder / "README.md").write_text(card, "utf-8")


def try_saving(policy: Policy, run_folder: Path, resuming: bool) -> None:
    """At start-up, save a model with no weights, and see that there is room for the weights."""
    leader, checkpoints = policy.cluster.rank == 0, run_folder / "checkpoints"
    # The checkpoints may be a link to another disk.
    linked = policy.cluster.gather(os.path.lexists(checkpoints))[0]
    for parent in [run_folder, *[checkpoints] * linked]:
        target = parent / ".trial.partial"
        try:
            with _writing(policy, target):
                for masters in {False, policy.adapted}:
                    _write_files(policy, target, None, masters)
        except UserError as error:
            raise UserError(f"This run could not be saved, so it has not begun. {error}") from None
        if leader:
            shutil.rmtree(target)

    def check() -> None:
        layout, itemsize = policy.original.layout.values(), policy.model.dtype.itemsize
        towers = sum(tensor.nbytes for tensor in policy.original.towers.values())
        check_room(
            run_folder, "The trained model", towers + sum(map(Tensor.numel, layout)) * itemsize
        )
        if policy.config.train.save_every or resuming:
            # A trained weight is in the model, and in the shards with two moments, all in float32.
            size = 16 * policy.trained_weights
            check_room(checkpoints if linked else run_folder, "A checkpoint", size)

    policy.cluster.gather_or_raise(check if leader else lambda: None)


def read_json(path: Path) -> Any:
    """One of a checkpoint's own files, or None if an older version did not write it."""
    try:
        return json.loads(path.read_text()) if path.exists() else None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error}. Use another checkpoint.") from None


@contextmanager
def _writing(policy: Policy, target: Path) -> Iterator[Path]:
    """All ranks write in a hidden folder, which gets its name once all of it is on the disk."""
    folder, cluster = files.partial_folder(target), policy.cluster
    try:
        yield folder
        cluster.gather(None)
        files.sync(folder, *folder.rglob("*"))
        cluster.gather(None)
        if cluster.rank == 0:
            files.publish_folder(target)
        cluster.gather(None)
    except Exception as error:  # torch and safetensors report a full disk in types of their own
        failure = error if isinstance(error, UserError) else cannot_write(target, error)
        shutil.rmtree(folder, ignore_errors=True)
        raise failure from None


def _write_model(policy: Policy, target: Path, masters: bool) -> None:
    """Every rank takes part in gathering the tensors, and the first writes them."""
    tensors = policy.optimizer.master_weights(policy.model) if masters else policy.weights()
    leader = policy.cluster.rank == 0
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in tensors if leader}
    _write_files(policy, target, weights, masters)


def _write_files(
    policy: Policy, target: Path, weights: dict[str, Tensor] | None, masters: bool
) -> None:
    folder = files.partial_folder(target)

    def write() -> None:
        try:
            shutil.rmtree(folder, ignore_errors=True)
            if masters and policy.adapted:
                lora.write_adapter(policy.model, weights or {}, folder)
            else:
                policy.original.write_model(policy.model, weights, folder)
            policy.original.write_processor(folder)
            policy.tokenizer.save_pretrained(folder)
        except Exception as error:
            raise cannot_write(target, error) from None

    policy.cluster.gather_or_raise(write if policy.cluster.rank == 0 else lambda: None)
