"""Presents a multimodal model to vLLM as its text model alone, where torchvision is missing.

vLLM's multimodal classes import torchvision even for text, and the CPU install has none.
"""

import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import Any

from transformers.models.auto import modeling_auto

LOAD_FORMAT = "glassloop_text"  # the name under which vLLM knows the loader of such weights
_TEXT_PREFIX = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")


def lacks_torchvision(config: Any) -> bool:
    """Whether the model is multimodal, and torchvision is missing."""
    listed = config.model_type in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    return listed and config.get_text_config() is not config and not find_spec("torchvision")


def text_architecture(config: Any) -> str | None:
    """Name the class that runs the text model on its own, if there is one."""
    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.get_text_config().model_type)


def runs_as_text_model(config: Any) -> bool:
    return lacks_torchvision(config) and bool(text_architecture(config))


def text_config(config: Any) -> Any:
    """This is vLLM's `hf_overrides`."""
    text = config.get_text_config()
    text.architectures = [text_architecture(config)]
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    return text


def text_weights(target: Any, weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Give stored weights the names that the text model `target` has, and leave out the towers."""
    parts = ("lm_head.", *(f"model.{name}." for name, _ in target.model.named_children()))
    for stored, tensor in weights:
        name = _TEXT_PREFIX.sub("model.", stored).replace("model.lm_head.", "lm_head.")
        if name.startswith(parts):
            yield name, tensor
