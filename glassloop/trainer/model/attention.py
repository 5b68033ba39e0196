"""Attention over packed rows: a token sees its prompt and the earlier tokens of its own response.

transformers gives a registered attention function no mask, so the layout arrives as a keyword
argument and the sliding window is read from the config.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex
from transformers import AttentionInterface

from glassloop.trainer.model.cpu_attention import RowAttention
from glassloop.trainer.model.packing import Packed

NAME = "glassloop_shared_prompts"
BLOCK = 128  # the size of flex attention's tiles, in tokens


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    # Student, teacher and reference each need graphs for training and for scoring. Past torch's own
    # limit of 8 graphs, a function silently runs uncompiled.
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(function, **options))


def can_train_with_flex(device: torch.device) -> bool:
    """On a CPU, torch has no kernel for flex attention's backward pass."""
    return device.type == "cuda"


class SharedPrompts:
    """Attention for one micro-batch. Its masks are built once and serve every layer.

    Queries are [1, heads, tokens, width]. Keys and values may have fewer heads.
    """

    def __init__(self, packed: Packed, use_flex: bool) -> None:
        self._rows = packed.rows
        self._sizes = [size for prompt, responses in packed.rows for size in (prompt, *responses)]
        self._positions = packed.positions[0]
        self._masks: dict[tuple[int | None, ...], Any] = {}
        # Under one tile, flex attention switches to a kernel that is meant for decoding.
        self.attend = self._flex if use_flex and len(self._positions) >= BLOCK else self._by_segment

    def _by_segment(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Call SDPA once for each prompt and response, so that no mask spans a whole group."""
        if not (window or cap) and RowAttention.takes(q, k, v):
            return self._by_row(q, k, v, scale)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if q.shape[2] == k.shape[2] and not cap and (window or k.shape[2]) >= k.shape[2]:
                found = F.scaled_dot_product_attention(
                    q, k, v, is_causal=True, scale=scale, enable_gqa=True
                )
            else:
                mask = self._causal_mask(q, k.shape[2], window)
                found = _dense_attention(q, k, v, mask, scale, cap)
            return found.transpose(1, 2)

        segments = zip(*(x.split(self._sizes, dim=2) for x in (q, k, v)), strict=True)
        outputs = []
        for prompt_size, responses in self._rows:
            prompt = next(segments)
            outputs.append(attend(*prompt))
            for size, own in zip(responses, segments, strict=False):
                if size:
                    keys = [torch.cat(pair, 2) for pair in zip(prompt[1:], own[1:], strict=True)]
                    # With the prompt's queries the causal kernel applies, and does half the work.
                    queries = (
                        torch.cat([prompt[0], own[0]], 2) if size > 2 * prompt_size else own[0]
                    )
                    outputs.append(attend(queries, *keys)[:, -size:])
        return torch.cat(outputs, dim=1)

    def _by_row(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        lengths = [prompt + sum(responses) for prompt, responses in self._rows]
        rows = zip(self._rows, *(x.split(lengths, dim=2) for x in (q, k, v)), strict=True)
        found = [
            RowAttention.apply(*own, [prompt, *responses], scale).transpose(1, 2)
            for (prompt, responses), *own in rows
        ]
        return torch.cat(found, dim=1) if found[1:] else found[0]

    def _causal_mask(self, q: Tensor, keys: int, window: int | None) -> Tensor:
        """An additive mask for queries that are the last of `keys` tokens."""
        name = q.shape[2], keys, window
        if name not in self._masks:
            index = torch.arange(keys, device=q.device)
            distance = index[keys - q.shape[2] :, None] - index
            hidden = (distance < 0) | (distance >= (window or keys))
            self._masks[name] = q.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
        return self._masks[name]

    def _flex(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        if (window,) not in self._masks:
            self._masks[window,] = self._block_mask(window)
        soften = None if cap is None else lambda score, *_: cap * torch.tanh(score / cap)
        attend = _for_device(flex.flex_attention, q.is_cuda)
        return attend(q, k, v, soften, self._masks[window,], scale, enable_gqa=True).transpose(1, 2)

    def _block_mask(self, window: int | None) -> Any:
        length, device = len(self._positions), self._positions.device
        prompts: list[int] = []  # for each segment, the segment that is its prompt
        for _, responses in self._rows:
            prompts += [len(prompts)] * (1 + len(responses))
        segments = torch.arange(len(prompts)).repeat_interleave(torch.tensor(self._sizes))
        # The kernel looks up whole tiles, so the tables run to the end of the last one.
        segment, prompt, position = (
            F.pad(table.to(device, non_blocking=True), (0, -length % BLOCK), value=-1)
            for table in (segments, torch.tensor(prompts)[segments], self._positions)
        )
        reach = torch.full((), window or length, device=device)  # A copy would wait for the GPU.

        def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            related = (segment[k] == segment[q]) | (segment[k] == prompt[q])
            return related & (k <= q) & (position[q] - position[k] < reach)

        build = _for_device(flex.create_block_mask, segment.is_cuda)
        return build(visible, None, None, length, length, device)


@cache
def _for_device(function: Callable[..., Any], on_gpu: bool) -> Callable[..., Any]:
    # Uncompiled, flex attention builds whole score matrices. `fullgraph` raises an error instead.
    return compiled(function, fullgraph=True) if on_gpu else function


def _dense_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, cap: float | None
) -> Tensor:
    if cap is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = cap * torch.tanh(q @ k.mT * scale / cap) + mask
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def _window(config: Any, layer: int, passed: bool) -> int | None:
    if not hasattr(type(config), "sliding_window") and not passed:
        return None  # config.json may hold the key although this architecture ignores it.
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


@torch.compiler.disable  # Otherwise a compiled layer would be traced again for each layout.
def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    shared_prompts: SharedPrompts,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # attention sinks
    position_bias: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    if any(x is not None for x in (attention_mask, s_aux, position_bias)):
        raise NotImplementedError("its attention has a mask, sinks or biases of its own")
    window = _window(module.config, module.layer_idx, passed="sliding_window" in extras)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return shared_prompts.attend(query, key, value, scale, window, softcap), None


AttentionInterface.register(NAME, _attention)
