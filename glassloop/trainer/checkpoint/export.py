"""A checkpoint's model alone, without the optimizer."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoTokenizer

from glassloop.errors import UserError
from glassloop.rollout.tokenizer import needs_remote_code
from glassloop.trainer.checkpoint.checksums import verify_weights
from glassloop.trainer.checkpoint.state import read_state
from glassloop.trainer.checkpoint.store import OWN_FILES
from glassloop.trainer.model import lora
from glassloop.trainer.model.logprob_model import identity
from glassloop.trainer.model.original import open_model
from glassloop.trainer.model.towers import TOWERS


def export(
    checkpoint: Path, target: Path, dtype: str, trust: bool = False, base: str | None = None
) -> None:
    """An adapter is merged into its base, which is at `base` if it has moved."""
    fixed, stored = _open(checkpoint, target), None
    try:
        if stored := lora.base_of(checkpoint):
            model = _open_base(base or stored, fixed, trust)
            model = lora.merge_into(model, checkpoint, getattr(torch, dtype))
        else:
            model, _ = open_model(str(checkpoint), getattr(torch, dtype), trust)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=trust)
    except (SafetensorError, ValueError, OSError) as error:
        cause = str(error)
        if not trust and needs_remote_code(base or stored or str(checkpoint)):
            cause = "it needs --trust-remote-code."
        raise UserError(f"Cannot read the model in {checkpoint}: {cause}") from None
    try:
        model.original.write_model(model, model.state_dict(), target)
        model.original.write_processor(target)
        tokenizer.save_pretrained(target)
    except SafetensorError as error:  # its word for a failed write
        raise OSError(error) from None


def export_adapter(checkpoint: Path, target: Path) -> None:
    _open(checkpoint, target)
    if not (checkpoint / lora.CONFIG).exists():
        raise UserError(f"{checkpoint} holds full weights, and no adapter. Remove --adapter.")
    target.mkdir(parents=True, exist_ok=True)
    for path in checkpoint.iterdir():  # The tokenizer and the processor come along.
        if path.is_file() and path.name not in OWN_FILES:
            shutil.copy(path, target)


def _open(checkpoint: Path, target: Path) -> dict[str, Any]:
    """The settings that the checkpoint rests on."""
    state = read_state(checkpoint)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} is not empty. Name a new folder.")
    verify_weights(checkpoint)
    return dict(state.fixed)


def _open_base(name: str, fixed: dict[str, Any], trust: bool) -> Any:
    fix = "Name the model that the adapter was trained on with --base."
    try:
        model, _ = open_model(name, torch.float32, trust, as_causal_lm=TOWERS not in fixed)
    except OSError as error:
        raise UserError(f"Cannot open the base model {name}: {error!s:.200}\n{fix}") from None
    if identity(model) != fixed.get("model.name"):
        raise UserError(f"{name} has other weights than the adapter's base had. {fix}")
    return model
