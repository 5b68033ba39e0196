"""Checkpoints, and models that transformers and vLLM can load."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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
    target = run_folder / "checkpoints" / f"step_{state.step:06d}"
    if policy.cluster.rank == 0:
        shutil.rmtree(_partial(target), ignore_errors=True)
    policy.cluster.gather(None)
    policy.zero.save(_partial(target))
    policy.cluster.gather(None)
    if policy.cluster.rank == 0:
        for part in (policy.model.config, policy.model.generation_config, tokenizer):
            part.save_pretrained(_partial(target))
        (_partial(target) / "state.json").write_text(json.dumps(asdict(state)))
        _partial(target).rename(target)


def save_model(policy: "Policy", tokenizer: Any, target: Path) -> None:
    """The weights as the engine last had them, in the dtype of training."""
    leader = policy.cluster.rank == 0
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in policy.weights() if leader}
    if leader:
        with _appearing_whole(target) as folder:
            policy.model.save_pretrained(folder, state_dict=weights)
            tokenizer.save_pretrained(folder)


def export(checkpoint: Path, target: Path, dtype: str) -> None:
    """A checkpoint's master weights as a transformers model."""
    read_state(checkpoint)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} is not empty. Name a new folder.")
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        AutoConfig,
        AutoTokenizer,
        GenerationConfig,
    )

    from glassloop.trainer.zero import read_master_weights

    # The trained module holds the model under `model`, and its head a second time under `head`.
    stored = read_master_weights(checkpoint)
    weights = {k.removeprefix("model."): v for k, v in stored.items() if k.startswith("model.")}
    config = AutoConfig.from_pretrained(checkpoint)
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{checkpoint} is damaged: it lacks {missing[0]}. Export another one.")
    model.generation_config = GenerationConfig.from_pretrained(checkpoint)
    with _appearing_whole(target.resolve()) as folder:
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(checkpoint).save_pretrained(folder)


def _partial(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


@contextmanager
def _appearing_whole(target: Path) -> Iterator[Path]:
    shutil.rmtree(_partial(target), ignore_errors=True)
    yield _partial(target)
    shutil.rmtree(target, ignore_errors=True)
    _partial(target).rename(target)
