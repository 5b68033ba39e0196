"""Attention over one packed row on a CPU, with no mask and no copies of the prompt's keys.

All responses read the prompt in one call, and each reads itself in another. The two results are
mixed by their softmaxes' denominators, which only torch's private kernels return.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class RowAttention(torch.autograd.Function):
    """Tensors are [1, heads, tokens, width]. `sizes` has the prompt's, and then each response's."""

    @staticmethod
    def takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
        """The kernels do not check this themselves."""
        return q.is_cpu and all(x.shape[3] == q.shape[3] and x.stride(3) == 1 for x in (q, k, v))

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sizes: Sequence[int], scale: float
    ) -> Tensor:
        ctx.segments = [slice(a, b) for a, b in pairwise([0, *accumulate(sizes)]) if b > a]
        ctx.scale, prompt = scale, sizes[0]
        own = [_forward(*_at(at, q, k, v), is_causal=True, scale=scale) for at in ctx.segments]
        # The tokens come before the heads in memory, as the model's next layer wants them.
        out, lse = (_joined(parts) for parts in zip(*own, strict=True))
        if len(ctx.segments) > 1:
            read, read_lse = _forward(q[:, :, prompt:], *_at(slice(prompt), k, v), scale=scale)
            own_out, own_lse = _at(slice(prompt, None), out, lse)
            own_out.lerp_(read, (read_lse - own_lse).sigmoid_()[..., None].to(out.dtype))
            own_lse.copy_(own_lse.logaddexp(read_lse))
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Given the whole row's output and denominators, the kernel is exact for any keys."""
        q, k, v, out, lse = ctx.saved_tensors

        def gradients(queries: slice, keys: slice) -> Any:
            grad, own_q, own_out, own_lse = _at(queries, grads[0], q, out, lse)
            given = grad, own_q, *_at(keys, k, v), own_out, own_lse
            return _backward(*given, 0.0, queries == keys, scale=ctx.scale)

        own = [gradients(at, at) for at in ctx.segments]
        found = [_joined(parts) for parts in zip(*own, strict=True)]
        if len(ctx.segments) > 1:
            prompt, responses = ctx.segments[0], slice(ctx.segments[0].stop, None)
            places = responses, prompt, prompt
            for whole, at, part in zip(found, places, gradients(responses, prompt), strict=True):
                whole[:, :, at] += part
        return *found, None, None


def _at(tokens: slice, *tensors: Tensor) -> list[Tensor]:
    return [tensor[:, :, tokens] for tensor in tensors]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)
