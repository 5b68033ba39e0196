"""Checkpoints, and models that transformers and vLLM can load."""

import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassloop.errors import UserError

if TYPE_CHECKING:
    from glassloop.trainer.policy import Policy

FORMAT_VERSION = 1


@dataclass(frozen=True)
class State:
    """What resuming needs beside DeepSpeed's files. Seeds and the schedule follow from the step."""

    step: int
    data_position: int
    ranks: int
    zero_stage: int
    validated: bool = True  # false if the step's validation is still to be run
    carried: Sequence[int] = ()  # the rows of unfinished groups, which are sampled afresh
    format_version: int = FORMAT_VERSION


def read_state(checkpoint: Path) -> State:
    try:
        state = json.loads((checkpoint / "state.json").read_text())
        if state["format_version"] > FORMAT_VERSION:
            raise UserError(f"{checkpoint} was written by a newer glassloop. Upgrade to read it.")
        return State(**state)
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{checkpoint} is not a checkpoint: it has no readable state.json. Name a folder "
            "such as RUN_DIR/checkpoints/step_000010, which train.save_every writes."
        ) from None


def save_checkpoint(policy: "Policy", tokenizer: Any, state: State, run_folder: Path) -> None:
    """A transformers model of the master weights, with DeepSpeed's shards and the state."""
    target = run_folder / "checkpoints" / f"step_{state.step:06d}"
    _write_model(policy, policy.zero.master_weights(policy.model), tokenizer, _partial(target))
    policy.save(_partial(target))
    policy.cluster.gather(None)
    if policy.cluster.rank == 0:
        (_partial(target) / "state.json").write_text(json.dumps(asdict(state)))
        _publish(target)


def save_model(policy: "Policy", tokenizer: Any, target: Path) -> None:
    """The weights as the engine last had them, in the dtype of training."""
    _write_model(policy, policy.weights(), tokenizer, _partial(target))
    if policy.cluster.rank == 0:
        _publish(target)


def export(checkpoint: Path, target: Path, dtype: str) -> None:
    """A checkpoint's model alone, without the optimizer."""
    read_state(checkpoint)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} is not empty. Name a new folder.")
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model = AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=dtype, trust_remote_code=False
        )
        tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
    except (SafetensorError, ValueError) as error:
        raise UserError(f"Cannot read the model in {checkpoint}: {error}") from None
    model.save_pretrained(target)
    tokenizer.save_pretrained(target)


def _write_model(
    policy: "Policy", tensors: Iterable[tuple[str, Any]], tokenizer: Any, folder: Path
) -> None:
    """Every rank takes part in gathering the tensors, and the first writes them."""
    leader = policy.cluster.rank == 0
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in tensors if leader}
    if leader:
        shutil.rmtree(folder, ignore_errors=True)
        policy.model.save_pretrained(folder, state_dict=weights)
        tokenizer.save_pretrained(folder)
    policy.cluster.gather(None)


def _partial(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def _publish(target: Path) -> None:
    """A folder gets its name only when it is whole."""
    shutil.rmtree(target, ignore_errors=True)
    _partial(target).rename(target)
