"""The output head, in chunks: a whole batch's logits never exist, and a chunk's are made once.

A chunk's gradient is taken in the forward pass, while its logits are at hand.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from glassloop.trainer.divergence import Comparison, TopTokens
from glassloop.trainer.model.readout import column_names, read_logits, slope_dtype

# A CPU reads a chunk in blocks of about this many logits a thread, which stay in its cache.
BLOCK = 2**18


@dataclass(frozen=True)
class Loss:
    """A micro-batch's loss as a function of its columns."""

    of: Callable[[dict[str, Tensor]], Tensor]
    reads: tuple[str, ...] = ("logprobs",)  # the columns at which it has a gradient
    by_token: bool = True  # whether a token's gradient depends on that token's columns alone
    scale: float = 1.0  # float16's loss scale, which the backward pass will multiply it by


class Logits:
    """The logits of one chunk after another, in the same memory. No weight: `states` are logits."""

    def __init__(
        self, states: Tensor, weight: Tensor | None, bias: Tensor | None, softcap: float | None
    ) -> None:
        self._states, self._weight, self._bias, self._softcap = states, weight, bias, softcap
        self._buffer = states.new_empty(0, states.shape[1] if weight is None else len(weight))

    def __call__(self, at: slice) -> Tensor:
        states = self._states[at]
        if len(self._buffer) < len(states):
            self._buffer = states.new_empty(len(states), self._buffer.shape[1])
        logits = self._buffer[: len(states)]
        if self._weight is None:
            return logits.copy_(states)
        if self._bias is None:
            torch.mm(states, self._weight.T, out=logits)
        else:
            torch.addmm(self._bias, states, self._weight.T, out=logits)
        return logits.div_(self._softcap).tanh_().mul_(self._softcap) if self._softcap else logits


class ChunkedHead(nn.Module):
    """Holds the model's own head weights, so that ZeRO 3 gathers them once for all chunks.

    Without a `linear`, it is given logits that the model made itself.
    """

    def __init__(self, linear: nn.Linear | None, softcap: float | None, chunk: int) -> None:
        super().__init__()
        self.weight: Tensor | None = None if linear is None else linear.weight
        self.bias: Tensor | None = None if linear is None else linear.bias
        self.softcap, self.chunk = softcap, chunk
        self.read = read_logits

    def forward(
        self,
        states: Tensor,
        targets: Tensor | None,
        temperature: float = 1.0,
        teacher: Comparison | None = None,
        loss: Loss | None = None,
    ) -> tuple[Any, ...]:
        """[columns, tokens], and the loss, which alone has a gradient.

        Without targets, what `Logits` needs. Detached, the weights outlive ZeRO 3's release.
        """
        if targets is None:
            return states, *(None if x is None else x.detach() for x in (self.weight, self.bias))
        with torch.no_grad():
            sweep = _Sweep(self, states, targets, temperature, teacher)
            chunks = [slice(i, i + self.chunk) for i in range(0, len(states), self.chunk)]
            if loss is None or not loss.by_token:
                for at in chunks:
                    sweep.read(at, ())
            if loss is None:
                return sweep.columns, None
            value, gradients = sweep.differentiate(chunks, loss)
        inputs = states, self.weight, self.bias
        return sweep.columns, _Known.apply(value, gradients, loss.scale, *inputs)


class _Sweep:
    """One micro-batch's way through the head."""

    def __init__(
        self,
        head: ChunkedHead,
        states: Tensor,
        targets: Tensor,
        temperature: float,
        teacher: Comparison | None,
    ) -> None:
        self._head, self._states, self._targets = head, states, targets
        self._temperature, self._teacher = temperature, teacher
        self._logits = Logits(states, head.weight, head.bias, head.softcap)
        self._names = column_names(teacher is not None)
        exact = torch.promote_types(states.dtype, torch.float32)
        self.columns = states.new_zeros(len(self._names), len(states), dtype=exact)

    def read(self, at: slice, sloped: tuple[str, ...]) -> list[Tensor]:
        """Fill in the chunk's columns, and return the slopes of those that are named."""
        logits, targets = self._logits(at), self._targets[at]
        opinion = self._teacher.opinion(at) if self._teacher else None

        def read_rows(rows: slice) -> list[Tensor]:
            # Detached, these are no views, whose sources a compiled reader would be tied to.
            self.columns[:, at][:, rows], slopes = self._head.read(
                logits[rows].detach(),
                targets[rows].detach(),
                self._temperature,
                self._head.softcap,
                self._teacher,
                _rows_of(opinion, rows),
                sloped,
            )
            return slopes

        if not logits.is_cpu:
            return read_rows(slice(None))
        size = max(1, BLOCK // logits.shape[1]) * torch.get_num_threads()
        slopes = [torch.empty_like(logits, dtype=slope_dtype(logits)) for _ in sloped]
        if slopes and slopes[0].dtype == logits.dtype:
            slopes[0] = logits  # each block is overwritten once it has been read
        for rows in (slice(start, start + size) for start in range(0, len(logits), size)):
            for whole, part in zip(slopes, read_rows(rows), strict=True):
                whole[rows] = part
        return slopes

    def differentiate(self, chunks: list[slice], loss: Loss) -> tuple[Tensor, list[Tensor | None]]:
        """The loss, and the scaled loss's gradients at the states, the weight and the bias."""
        states, weight, exact = self._states, self._head.weight, self.columns.dtype
        d_states = torch.empty_like(states)
        d_weight, d_bias = (
            torch.zeros_like(x, dtype=exact) if x is not None and x.requires_grad else None
            for x in (weight, self._head.bias)
        )
        sloped = tuple(name for name in loss.reads if name in self._names)
        for at in chunks:
            d_logits, *others = self.read(at, sloped)
            value, (pull, *other_pulls) = self._pulls(loss, sloped)
            d_logits *= pull[at, None]
            for slope, pull in zip(others, other_pulls, strict=True):
                d_logits.addcmul_(slope, pull[at, None])
            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=exact)
            d_logits = d_logits.to(states.dtype)
            if weight is None:
                d_states[at] = d_logits
                continue
            torch.mm(d_logits, weight, out=d_states[at])
            if d_weight is None:  # frozen, under LoRA
                continue
            if weight.dtype == exact:
                d_weight.addmm_(d_logits.T, states[at])
            elif weight.is_cuda:  # one kernel, which adds to the float32 sum as it multiplies
                torch.addmm(d_weight, d_logits.T, states[at], out_dtype=exact, out=d_weight)
            else:
                d_weight += d_logits.T @ states[at]
        return value, [d_states, d_weight, d_bias]

    def _pulls(self, loss: Loss, names: tuple[str, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The loss, and its scaled gradient at these columns, right for the tokens read so far."""
        columns = dict(zip(self._names, self.columns.clone(), strict=True))
        with torch.enable_grad():
            leaves = {name: columns[name].detach().requires_grad_() for name in names}
            value = loss.of(columns | leaves)
        pulls = torch.autograd.grad(value, list(leaves.values()), materialize_grads=True)
        return value.detach(), tuple(pull * loss.scale for pull in pulls)


class _Known(torch.autograd.Function):
    """Joins to the graph a value whose gradients at `inputs`, times `scale`, are already known."""

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, gradients: list[Tensor | None], scale: float, *inputs: Any
    ) -> Tensor:
        ctx.gradients, ctx.scale = gradients, scale
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        rest = grads[0] / ctx.scale
        return None, None, None, *(None if x is None else x.mul_(rest) for x in gradients)


def _rows_of(opinion: Tensor | TopTokens | None, rows: slice) -> Tensor | TopTokens | None:
    if isinstance(opinion, TopTokens):
        return TopTokens(*(part[rows].detach() for part in opinion))
    return None if opinion is None else opinion[rows].detach()
