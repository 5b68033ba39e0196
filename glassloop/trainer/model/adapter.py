"""Reads the peft adapter that `model.adapter` names, and refuses one that is not plain LoRA."""

import logging
import math
import re
from typing import Any

from torch import Tensor

from glassloop.configs.schema import ModelConfig
from glassloop.errors import UserError

log = logging.getLogger(__name__)

_WEIGHT = re.compile(r"base_model\.model\.(.+\.lora_[AB])\.weight")
# Each of these changes what the adapter computes, or what it is added to.
_VARIANTS = (
    "use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "use_qalora",
    "layer_replication", "trainable_token_indices", "target_parameters", "alora_invocation_tokens",
)  # fmt: skip
_MERGE = "Merge it with peft's merge_and_unload, and give the result as model.name."


def with_its_settings(model: ModelConfig) -> ModelConfig:
    """The same section, with the adapter's rank and alpha. Its weights tell its targets."""
    from peft import PeftConfig

    name = str(model.adapter)
    try:
        stored: Any = PeftConfig.from_pretrained(name)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _unreadable(name, error) from None
    if stored.peft_type != "LORA":
        raise UserError(
            f"model.adapter is of the kind {stored.peft_type.value}, not LoRA. {_MERGE}"
        )
    used = [key for key in _VARIANTS if getattr(stored, key, None)]
    if stored.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        used.append(f"init_lora_weights={stored.init_lora_weights}")  # It changes the base too.
    if used:
        raise UserError(f"model.adapter uses {used[0]}, but only plain LoRA is trained. {_MERGE}")
    alpha = stored.lora_alpha * (math.sqrt(stored.r) if stored.use_rslora else 1)
    if model.lora_targets or model.lora_rank not in (0, stored.r):
        log.warning(
            f"model.adapter brings its own rank ({stored.r}), alpha and targets. They replace "
            "model.lora_rank, lora_alpha and lora_targets."
        )
    return model.model_copy(
        update={"lora_rank": stored.r, "lora_alpha": float(alpha), "lora_targets": []}
    )


def read_weights(name: str) -> dict[str, Tensor]:
    """Each weight, under the name that it has in the model."""
    from peft.utils import load_peft_weights

    try:
        stored = load_peft_weights(name, device="cpu")
    except Exception as error:  # safetensors, torch and the hub each have errors of their own
        raise _unreadable(name, error) from None
    for key in stored:
        if not _WEIGHT.fullmatch(key):
            raise UserError(f"model.adapter holds {key}, no linear layer's adapter. {_MERGE}")
    return {_WEIGHT.sub(r"\1.default.weight", key): tensor for key, tensor in stored.items()}


def _unreadable(name: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot read the adapter {name}: {error!s:.200}\nSet model.adapter to a folder or a hub "
        "id with adapter_config.json and its weights, such as RUN_DIR/adapter."
    )
