"""Tiny random models with a vision tower. `models(kind)` makes them, as it does `tiny.KINDS`."""

import json
import re
from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForMultimodalLM

TOWER = re.compile("vis|projector|connector|cross_attn")  # in the names of the towers' weights
EYES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
EYES |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_EYES = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
QWEN_EYES |= {"out_hidden_size": 64}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
# Each kind's family, the settings of its text model, and those of its tower.
MULTIMODAL = {
    "gemma3_vision": (
        "gemma3",
        {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
        EYES,
    ),
    "mistral3_vision": (
        "mistral3",
        {"model_type": "ministral3", "rope_parameters": None},
        EYES | {"model_type": "pixtral", "head_dim": 32},
    ),
    "qwen35_vision": (
        "qwen3_5",
        {"layer_types": ["linear_attention", "full_attention"]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
        | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}},
        QWEN_EYES | {"num_position_embeddings": 16},
    ),
    "qwen25_vision": (
        "qwen2_5_vl",
        {"rope_parameters": ROPE | {"mrope_section": [8, 4, 4]}},
        QWEN_EYES,
    ),
    "mllama_vision": (
        "mllama",
        {"num_hidden_layers": 3, "cross_attention_layers": [1], "pad_token_id": 0}
        | {"tie_word_embeddings": False, "rope_parameters": ROPE},
        EYES
        | {"num_global_layers": 1, "vision_output_dim": 128, "intermediate_layers_indices": [0]},
    ),
}
PROCESSOR = {
    "processor_config.json": {"image_seq_length": 4},
    "preprocessor_config.json": {"size": {"height": 28, "width": 28}},
}


def make_multimodal(kind, shape, folder):
    """Return the model, and write its processor's files."""
    family, text, vision = deepcopy(MULTIMODAL[kind])
    config = AutoConfig.for_model(family, text_config=shape | text, vision_config=vision)
    config.tie_word_embeddings = (shape | text)["tie_word_embeddings"]
    if family == "gemma3":
        config.mm_tokens_per_image = 4
    model = AutoModelForMultimodalLM.from_config(config)
    for name, weight in model.named_parameters():
        if TOWER.search(name):  # Some start at 0, where neither decay nor rounding would show.
            torch.nn.init.normal_(weight, std=0.1)
    for name, content in PROCESSOR.items():
        (folder / name).write_text(json.dumps(content))
    return model
