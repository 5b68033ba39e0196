"""Opens a model, and keeps all that training must not change, so that it is saved as it came."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    GenerationConfig,
    utils,
)
from transformers.core_model_loading import revert_weight_conversion

from glassloop.trainer.model import towers

# These are copied, since making a processor needs packages that training on text does not.
PROCESSOR_FILES = (
    utils.PROCESSOR_NAME,
    utils.IMAGE_PROCESSOR_NAME,
    utils.VIDEO_PROCESSOR_NAME,
    utils.AUDIO_TOKENIZER_NAME,
    utils.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
)
# A config may ask every pass for more outputs. They cost memory, and break generation with experts.
EXTRA_OUTPUTS = ("output_router_logits", "output_attentions", "output_hidden_states")


@dataclass(frozen=True)
class Original:
    """The parts of a saved model besides its text weights and its tokenizer."""

    config: Any
    generation_config: str  # as JSON
    processor: dict[str, bytes]  # by file name
    towers: dict[str, Tensor]
    layout: dict[str, Tensor]  # the text weights' names and shapes, on the meta device

    def in_memory(self) -> "Original":
        """Read the towers now, since the model's files may be gone by the time of a save."""
        return replace(self, towers={name: t.clone() for name, t in self.towers.items()})

    def write_model(self, model: Any, weights: dict[str, Tensor] | None, folder: Path) -> None:
        """Without weights, take every step of a save but write empty tensors."""
        if weights is None:
            revert_weight_conversion(model, dict(self.layout))
        saved = copy.copy(model)
        saved.config = copy.deepcopy(self.config)
        saved.config.get_text_config().dtype = model.dtype
        # transformers loads sampling defaults that it refuses to save, such as a temperature
        # without do_sample. So it saves blank ones, which we then replace.
        saved.generation_config = GenerationConfig()
        state = {"empty": torch.empty(0)} if weights is None else weights | self.towers
        saved.save_pretrained(folder, state_dict=state)
        (folder / utils.GENERATION_CONFIG_NAME).write_text(self.generation_config, "utf-8")

    def write_processor(self, folder: Path) -> None:
        for name, content in self.processor.items():
            (folder / name).write_bytes(content)


def open_model(
    name: str, dtype: torch.dtype, trust: bool, as_causal_lm: bool = False
) -> tuple[Any, list[str]]:
    """Return the model, with its `Original` in `.original`, and the text weights that it lacks.

    Only the text model's weights are parameters, unless `as_causal_lm` asks for whatever
    AutoModelForCausalLM loads.
    """
    config = AutoConfig.from_pretrained(name, trust_remote_code=trust)
    own_code = trust and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    whole = towers.is_multimodal(config) and not (as_causal_lm or own_code)
    model, report = (AutoModelForMultimodalLM if whole else AutoModelForCausalLM).from_pretrained(
        name, dtype=dtype, trust_remote_code=trust, output_loading_info=True
    )
    missing, multimodal = set(report["missing_keys"]), towers.is_multimodal(model.config)
    frozen = towers.tower_weights(model) if multimodal else {}
    present = {key: weight for key, weight in frozen.items() if key not in missing}
    paths = {file: towers.find_file(name, file) for file in PROCESSOR_FILES if multimodal}
    model.original = Original(
        config=copy.deepcopy(model.config),
        generation_config=model.generation_config.to_json_string(),
        processor={file: Path(path).read_bytes() for file, path in paths.items() if path},
        towers=towers.as_stored(model, present) if present else {},
        layout={k: t.detach().to("meta") for k, t in model.named_parameters() if k not in frozen},
    )
    model.original.config._attn_implementation = "eager"  # With no other is every config valid.
    if whole:
        towers.set_aside(model, frozen)
    for part in (model.config, model.config.get_text_config()):
        part.return_dict = True
        for key in EXTRA_OUTPUTS:
            if getattr(part, key, False):
                setattr(part, key, False)
    return model, sorted(missing - frozen.keys())
