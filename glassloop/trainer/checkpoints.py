"""Checkpoints, and models that transformers and vLLM can load."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassloop import files
from glassloop.errors import UserError
from glassloop.trainer.shortage import cannot_write
from glassloop.trainer.state import NAME, State, read_state

if TYPE_CHECKING:
    from glassloop.trainer.policy import Policy

ROLLOUTS = "rollouts.json"


def save_checkpoint(
    policy: "Policy", tokenizer: Any, state: State, run_folder: Path, rollouts: Sequence[Any] = ()
) -> None:
    """A transformers model of the master weights, with DeepSpeed's shards and the state."""
    target = run_folder / "checkpoints" / f"step_{state.step:06d}"
    with _writing(policy, target) as folder:
        _write_model(policy, policy.zero.master_weights(policy.model), tokenizer, target)
        policy.save(folder)
        policy.cluster.gather(None)
        if policy.cluster.rank == 0:
            (folder / ROLLOUTS).write_text(json.dumps(rollouts))
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            sizes = {str(path.relative_to(folder)): path.stat().st_size for path in paths}
            (folder / NAME).write_text(json.dumps(asdict(replace(state, files=sizes)), indent=1))


def save_model(policy: "Policy", tokenizer: Any, target: Path) -> None:
    """The weights as the engine last had them, in the dtype of training."""
    with _writing(policy, target):
        _write_model(policy, policy.weights(), tokenizer, target)


def read_rollouts(checkpoint: Path) -> list[Any]:
    path = checkpoint / ROLLOUTS
    try:
        return json.loads(path.read_text()) if path.exists() else []
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error}. Use another checkpoint.") from None


def export(checkpoint: Path, target: Path, dtype: str, trust_remote_code: bool = False) -> None:
    """A checkpoint's model alone, without the optimizer."""
    read_state(checkpoint)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} is not empty. Name a new folder.")
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model = AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=dtype, trust_remote_code=trust_remote_code
        )
        tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=trust_remote_code)
    except (SafetensorError, ValueError, OSError) as error:
        cause = "it needs --trust-remote-code." if "trust_remote_code" in str(error) else error
        raise UserError(f"Cannot read the model in {checkpoint}: {cause}") from None
    try:
        model.save_pretrained(target)
        tokenizer.save_pretrained(target)
    except SafetensorError as error:  # its word for a full disk
        raise OSError(error) from None


@contextmanager
def _writing(policy: "Policy", target: Path) -> Iterator[Path]:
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


def _write_model(
    policy: "Policy", tensors: Iterable[tuple[str, Any]], tokenizer: Any, target: Path
) -> None:
    """Every rank takes part in gathering the tensors, and the first writes them."""
    leader, folder = policy.cluster.rank == 0, files.partial_folder(target)
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in tensors if leader}

    def write() -> None:
        try:
            shutil.rmtree(folder, ignore_errors=True)
            policy.model.save_pretrained(folder, state_dict=weights)
            tokenizer.save_pretrained(folder)
        except Exception as error:
            raise cannot_write(target, error) from None

    policy.cluster.gather_or_raise(write if leader else lambda: None)
