"""What vLLM needs on a CPU, in the training process and in a rollout server alike."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch

from glassloop.errors import UserError
from glassloop.rollout.engines import text_model

# A group shares its prompt's cache in whole blocks. This is the smallest size that suits a CPU.
CPU_BLOCK = 32


def prepare_for_cpu(
    model_config: Any, dtype: torch.dtype, max_len: int, samples: int
) -> dict[str, Any]:
    """Patch vLLM, and return the arguments that suit a CPU."""
    refuse_recurrent_layers(model_config)
    patch_vllm()
    return {
        "enforce_eager": True,
        "block_size": CPU_BLOCK,
        # Chunked prefill rewinds a seeded request's generator, which works only on CUDA.
        "enable_chunked_prefill": False,
        "kv_cache_memory_bytes": _cpu_cache_bytes(model_config, dtype, max_len, samples),
    }


def refuse_recurrent_layers(model_config: Any) -> None:
    """They need chunked prefill or bfloat16, and LFM2's log-probs are off by about 0.1."""
    kinds = set(getattr(model_config.get_text_config(), "layer_types", None) or ())
    if recurrent := kinds - {"full_attention", "sliding_attention", "chunked_attention"}:
        raise UserError(
            f"On a CPU, vLLM does not sample {min(recurrent)} layers reliably. "
            "Set rollout.engine=transformers."
        )


def patch_vllm() -> None:
    """Replace two of vLLM's private functions."""
    from vllm.model_executor.layers import utils
    from vllm.v1.sample import sampler

    # vLLM would repack each linear weight. Such a layer cannot be loaded again, and a repacked
    # tied head silently keeps its old values.
    def use_plain_linear(layer: Any, remove_weight: bool) -> None:
        layer.cpu_linear = torch.nn.functional.linear
        if layer.weight.ndim == 2:  # column-major order is 2 to 3 times as fast on small batches
            layer.weight.data = layer.weight.data.T.contiguous().T

    utils.dispatch_cpu_unquantized_gemm = use_plain_linear
    # Nobody reads a sampled token's rank, and compiling its count takes longer than a step.
    sampler.batched_count_greater_than = lambda rows, _: torch.ones(len(rows), dtype=torch.long)


@cache
def register_text_loader() -> None:
    """Register a loader that reads only a multimodal model's text weights."""
    from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

    class TextLoader(DefaultModelLoader):
        def __init__(self, load_config: Any) -> None:
            super().__init__(replace(load_config, load_format="hf"))

        def get_all_weights(self, model_config: Any, model: Any) -> Any:
            return text_model.text_weights(model, super().get_all_weights(model_config, model))

    register_model_loader(text_model.LOAD_FORMAT)(TextLoader)


def _cpu_cache_bytes(model_config: Any, dtype: torch.dtype, max_len: int, samples: int) -> int:
    """Size the KV cache for one step, up to 2 GiB. vLLM would take most of the host's memory."""
    text = model_config.get_text_config()
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    sample = 2 * text.num_hidden_layers * heads * width * dtype.itemsize * (max_len + CPU_BLOCK)
    return int(max(2 * sample, min(samples * sample, 2 << 30), 64 << 20))
