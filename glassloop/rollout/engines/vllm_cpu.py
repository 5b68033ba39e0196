"""What vLLM needs on a CPU, in the training process and in a rollout server alike."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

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
    """Replace some of vLLM's private functions, before it loads a model."""
    from vllm.model_executor.layers import utils
    from vllm.v1.sample import sampler

    # vLLM packs each linear weight once. Such a layer cannot be loaded again, and a tied head
    # silently keeps its old values.
    def pack_when_needed(layer: Any, remove_weight: bool) -> None:
        packs = layer.weight.ndim == 2 and layer.weight.dtype == torch.float32
        plain = torch.nn.functional.linear
        layer.cpu_linear = _PackedLinear(remove_weight) if packs and _can_pack() else plain
        if layer.cpu_linear is plain and layer.weight.ndim == 2:
            # Column-major order is 2 to 3 times as fast on small batches.
            layer.weight.data = layer.weight.data.T.contiguous().T

    utils.dispatch_cpu_unquantized_gemm = pack_when_needed
    # Nobody reads a sampled token's rank, and compiling its count takes longer than a step.
    sampler.batched_count_greater_than = lambda rows, _: torch.ones(len(rows), dtype=torch.long)
    _fuse_kernels()


class _PackedLinear:
    """On a small batch, a weight in oneDNN's own layout is multiplied about twice as fast."""

    def __init__(self, frees_weight: bool) -> None:
        self._frees_weight = frees_weight  # It is kept if something else reads it, as when tied.
        self._packed: Any = None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._packed is None:
            from vllm import _custom_ops as ops

            self._packed = partial(ops.onednn_mm, ops.create_onednn_mm(weight.t(), 32))
            if self._frees_weight:
                weight.data = weight.new_full((), torch.nan).expand(weight.shape)
        return self._packed(x, bias)

    def unpack(self, weight: Tensor) -> None:
        if self._packed and self._frees_weight:
            weight.data = weight.data.contiguous()
        self._packed = None


def _can_pack() -> bool:
    from vllm import _custom_ops as ops

    return ops._supports_onednn and _is_eager()


def unpack(model: Any) -> None:
    """Call this before loading a vLLM model's weights, and then load every one of them."""
    for layer in model.modules():
        if isinstance(linear := getattr(layer, "cpu_linear", None), _PackedLinear):
            linear.unpack(layer.weight)


def _fuse_kernels() -> None:
    """Uncompiled, vLLM takes steps that only suit its compiler. This leaves two of them out."""
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.platforms.cpu import CpuPlatform

    def normalise(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        weight = layer.weight.data
        fits = layer.has_weight and not layer.variance_size_override and len(weight) % 16 == 0
        if residual is None or not fits or not _are_dense_float32(x, residual, weight):
            return layer.forward_native(x, residual)
        torch.ops._C.fused_add_rms_norm(x, residual, weight, layer.variance_epsilon)
        return x, residual

    RMSNorm.forward_cpu = normalise
    CpuPlatform.opaque_attention_op = staticmethod(lambda: not _is_eager())


def _are_dense_float32(*tensors: Tensor) -> bool:
    return all(x.dtype == torch.float32 and x.is_contiguous() for x in tensors)


def _is_eager() -> bool:
    """Whether the model that vLLM is now loading will run uncompiled."""
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    return bool(config and config.model_config.enforce_eager)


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
