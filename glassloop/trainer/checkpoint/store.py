"""Checkpoints, and models that transformers and vLLM can load."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from glassloop import files
from glassloop.errors import UserError
from glassloop.trainer.checkpoint import checksums
from glassloop.trainer.checkpoint.folder import TEMPORARY, temporary_steps
from glassloop.trainer.checkpoint.shortage import cannot_write, check_host_memory, check_room
from glassloop.trainer.checkpoint.state import NAME, State
from glassloop.trainer.model import lora
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.teachers.base import Teacher

T = TypeVar("T")

ROLLOUTS, HISTORIES = "rollouts.json", "histories.json"
OWN_FILES = NAME, ROLLOUTS, HISTORIES, TEMPORARY, checksums.NAME  # They are no part of the model.
_IS_TEMPORARY = "The run's next checkpoint replaces this one. To keep it, delete this file.\n"


def checkpoint_path(run_folder: Path, step: int) -> Path:
    return run_folder / "checkpoints" / f"step_{step:06d}"


def save_checkpoint(
    policy: Policy,
    teacher: Teacher | None,
    state: State,
    run_folder: Path,
    rollouts: Sequence[Any] = (),
    histories: Mapping[int, Any] | None = None,
    temporary: bool = False,
) -> None:
    """Save the master weights as a model or an adapter, with DeepSpeed's shards and the state."""
    target = checkpoint_path(run_folder, state.step)

    def write_state() -> list[str]:
        (folder / ROLLOUTS).write_text(json.dumps(rollouts))
        (folder / HISTORIES).write_text(json.dumps(histories or {}))
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        sizes = {str(path.relative_to(folder)): path.stat().st_size for path in paths}
        (folder / NAME).write_text(json.dumps(asdict(replace(state, files=sizes)), indent=1))
        if temporary:
            (folder / TEMPORARY).write_text(_IS_TEMPORARY)
        return checksums.in_order(sizes)

    with _writing(policy, target) as folder:
        _write_model(policy, target, masters=True)
        _raise_on_all(policy, target, policy.optimizer.save(folder))
        _on_all(policy, target, lambda: teacher.save(folder) if teacher else None)
        names = _on_first(policy, target, write_state)[policy.cluster.rank :: policy.cluster.size]
        shares = _on_all(policy, target, lambda: checksums.compute(folder, names))
        text = json.dumps(dict(sorted(pair for own in shares for pair in own.items())), indent=1)
        _on_first(policy, target, lambda: (folder / checksums.NAME).write_text(text))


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
        check_room(run_folder, "The trained model", _model_bytes(policy))
        if policy.config.train.save_every or resuming:
            check_room(checkpoints if linked else run_folder, "A checkpoint", _least_bytes(policy))

    policy.cluster.gather_or_raise(check if leader else lambda: None)


def check_spare_room(policy: Policy, run_folder: Path) -> None:
    """A temporary checkpoint must leave room for the one that replaces it, and for the model."""
    place = checkpoints if (checkpoints := run_folder / "checkpoints").exists() else run_folder

    def check() -> None:
        # At most, DeepSpeed's copy of the model and a teacher's average add 8 bytes to a weight.
        one = _least_bytes(policy) + 8 * policy.trained_weights + _tower_bytes(policy)
        size = one * (1 if temporary_steps(run_folder) else 2) + _model_bytes(policy)
        check_room(place, "With what the run saves later, it", size)
        check_host_memory(4 * policy.trained_weights)

    policy.cluster.gather_or_raise(check if policy.cluster.rank == 0 else lambda: None)


def read_json(path: Path) -> Any:
    """One of a checkpoint's own files, or None if an older version did not write it."""
    try:
        return json.loads(path.read_text()) if path.exists() else None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error}. Use another checkpoint.") from None


def _model_bytes(policy: Policy) -> int:
    weights = sum(map(Tensor.numel, policy.original.layout.values()))
    return int(_tower_bytes(policy) + weights * policy.model.dtype.itemsize)


def _tower_bytes(policy: Policy) -> int:
    return sum(tensor.nbytes for tensor in policy.original.towers.values())


def _least_bytes(policy: Policy) -> int:
    """A checkpoint has each trained weight twice, and its two moments, all in float32."""
    return int(16 * policy.trained_weights)


def _on_all(policy: Policy, target: Path, write: Callable[[], T]) -> list[T]:
    """Every rank's result. If one fails, all raise. `write` must not wait for another rank."""

    def attempt() -> T:
        try:
            return write()
        except Exception as error:  # torch and safetensors report a full disk in types of their own
            raise error if isinstance(error, UserError) else cannot_write(target, error) from None

    return policy.cluster.gather_or_raise(attempt)


def _raise_on_all(policy: Policy, target: Path, failures: list[Exception]) -> None:
    """For writes whose errors were held back, so that no other rank was left waiting."""

    def raise_first() -> None:
        if failures:
            raise failures[0]

    _on_all(policy, target, raise_first)


def _on_first(policy: Policy, target: Path, write: Callable[[], Any]) -> Any:
    return _on_all(policy, target, write if policy.cluster.rank == 0 else lambda: None)[0]


@contextmanager
def _writing(policy: Policy, target: Path) -> Iterator[Path]:
    """All ranks write in a hidden folder, which gets its name once all of it is on the disk."""
    folder = files.partial_folder(target)
    try:
        yield folder
        policy.cluster.gather(None)
        _on_all(policy, target, lambda: files.sync(folder, *folder.rglob("*")))
        _on_first(policy, target, lambda: files.publish_folder(target))
    except Exception:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _write_model(policy: Policy, target: Path, masters: bool) -> None:
    """Every rank takes part in gathering the tensors, and the first writes them."""
    tensors = policy.optimizer.master_weights(policy.model) if masters else policy.weights()
    weights, failures = dict[str, Tensor](), list[Exception]()
    for name, tensor in tensors:
        try:
            if policy.cluster.rank == 0 and not failures:
                weights[name] = tensor.to("cpu", copy=True)
        except (MemoryError, RuntimeError) as error:  # The other ranks go on gathering.
            failures.append(error)
    _raise_on_all(policy, target, failures)
    _write_files(policy, target, weights, masters)


def _write_files(
    policy: Policy, target: Path, weights: dict[str, Tensor] | None, masters: bool
) -> None:
    folder = files.partial_folder(target)

    def write() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        if masters and policy.adapted:
            lora.write_adapter(policy.model, weights or {}, folder)
        else:
            policy.original.write_model(policy.model, weights, folder)
        policy.original.write_processor(folder)
        policy.tokenizer.save_pretrained(folder)

    _on_first(policy, target, write)
