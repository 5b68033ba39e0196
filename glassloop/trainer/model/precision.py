"""The floating-point type that a run computes in, and rounding to it."""

import torch
from torch import Tensor

from glassloop.configs.schema import ModelConfig
from glassloop.errors import UserError


def compute_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    on_gpu = device.type == "cuda"
    # torch emulates bfloat16 on a card below compute capability 8.0, but vLLM refuses it there.
    lacks_bfloat16 = on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False)
    if config.dtype == "auto":
        return torch.float16 if lacks_bfloat16 else torch.bfloat16 if on_gpu else torch.float32
    if config.dtype == "bfloat16" and lacks_bfloat16:
        raise UserError(
            f"This card, {torch.cuda.get_device_name(device)}, has no bfloat16. "
            "Set model.dtype=float16."
        )
    return getattr(torch, config.dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def round_stochastically(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round each value up or down, with the odds that keep its expected value.

    Rounding to the nearest erases every change that is under half the gap between two values of
    the type. This keeps such changes on average, and a layer sums over many weights.
    """
    nearest = exact.to(dtype)
    if exact.dtype == dtype:
        return nearest
    error = exact - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    generator = torch.Generator(exact.device).manual_seed(seed)
    draw = torch.rand(exact.shape, generator=generator, device=exact.device)
    return torch.where(draw.mul_((other - nearest).abs_()) < error.abs_(), other, nearest)
