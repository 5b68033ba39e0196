"""Multimodal models train on text. Their towers are all the weights outside the text model.

A tower is an encoder of images or sound, or the projector that joins one to the text model.
"""

import json
import re
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    PreTrainedModel,
)
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

# The key in a checkpoint's fixed settings that says that the towers are outside its optimizer.
TOWERS = "model.towers"


def is_multimodal(config: Any) -> bool:
    """Whether the config describes a decoder with towers, and was not saved from the text alone."""
    kind = type(config)
    whole = MODEL_FOR_MULTIMODAL_LM_MAPPING.get(kind, None)
    if not (whole and config.sub_configs) or config.is_encoder_decoder:
        return False
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
    return causal in (None, whole) or causal.__name__ not in (config.architectures or ())


def below_head(model: Any) -> Any:
    """Return the module that turns tokens into the hidden states that the head reads."""
    return model.get_decoder() if model.base_model is model else model.base_model


def tower_modules(model: Any) -> dict[str, nn.Module]:
    """Find the modules outside the decoder and the head, and any inside that text never reaches."""
    decoder, text_config = model.get_decoder(), model.config.get_text_config()
    text = {*decoder.modules(), model.get_input_embeddings(), model.get_output_embeddings()}
    for module in set(decoder.modules()) - {decoder}:
        holds_encoder = any(_is_encoder(part, text_config) for part in module.modules())
        if holds_encoder or "CrossAttention" in type(module).__name__:
            text -= set(module.modules())
    return {name: module for name, module in model.named_modules() if module not in text}


def tower_weights(model: Any) -> dict[str, Tensor]:
    """Return the towers' weights, apart from any that are tied to the text model's."""
    modules = tower_modules(model)
    named = dict(model.named_parameters(remove_duplicate=False))
    text = {weight for name, weight in named.items() if name.rpartition(".")[0] not in modules}
    return {name: weight for name, weight in model.named_parameters() if weight not in text}


def as_stored(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return these weights as the model's files hold them, since loading may have rounded them.

    The result also has the tensors that transformers skips, such as a head for draft tokens.
    """
    stored, found = _stored_tensors(model.name_or_path), {}
    for name, weight in weights.items():
        loaded = weight.detach()
        renamed = revert_weight_conversion(model, {name: loaded}).items()
        same = (stored[key] for key, tensor in renamed if tensor is loaded and key in stored)
        found[name] = next(same, loaded)
    skipped = model._keys_to_ignore_on_load_unexpected or ()  # There is no public getter.
    return found | {k: t for k, t in stored.items() if any(re.search(p, k) for p in skipped)}


def set_aside(model: Any, weights: dict[str, Tensor]) -> None:
    """Turn these parameters into unsaved buffers, which nothing trains, shards or syncs.

    An encoder's are emptied too. A projector's are not, since some models run it on text.
    """
    text_config, towers = model.config.get_text_config(), set(weights.values())
    modules = tower_modules(model).values()
    encoders = [m for m in modules if _is_encoder(m, text_config) and m.config is not model.config]
    unused = {weight for encoder in encoders for weight in encoder.parameters()}
    for module in modules:
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in towers:
                delattr(module, name)
                value = weight.new_empty(0) if weight in unused else weight.detach()
                module.register_buffer(name, value, persistent=False)


def find_file(model_name: str, file: str) -> str | None:
    """Return the path of one of a model's files, or None if it has no such file."""
    return cached_file(
        model_name,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,  # Offline, an uncached file is missing.
    )


def _is_encoder(module: nn.Module, text_config: Any) -> bool:
    return isinstance(module, PreTrainedModel) and type(module.config) is not type(text_config)


def _stored_tensors(model_name: str) -> dict[str, Tensor]:
    """The files are mapped into memory, so a tensor costs nothing until it is read."""
    paths = [find_file(model_name, SAFE_WEIGHTS_NAME)]
    if not paths[0] and (index := find_file(model_name, SAFE_WEIGHTS_INDEX_NAME)):
        with open(index, encoding="utf-8") as file:
            paths = [
                find_file(model_name, name) for name in {*json.load(file)["weight_map"].values()}
            ]
    return {key: tensor for path in paths if path for key, tensor in load_file(path).items()}
