"""The output head, a chunk of tokens at a time, so that a whole batch's logits never exist.

A chunk's gradient is taken during the forward pass, while its logits are in memory. A tokenwise
loss thus computes them once. Any other loss needs all the tokens first, and computes them twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from glassloop.trainer.divergence import Comparison, TopTokens
from glassloop.trainer.model.readout import DIFFERENTIABLE, column_names, dlogits_dtype, read_logits

# A CPU reads a chunk in blocks of about this many logits a thread, which stay in its cache.
BLOCK = 2**18


@dataclass(frozen=True)
class HeadLoss:
    """A micro-batch's loss, as a function of its per-token columns such as `logprobs`."""

    of: Callable[[dict[str, Tensor]], Tensor]
    tokenwise: bool = False  # whether each token's gradient depends on only its own columns
    scale: float = 1.0  # float16's loss scale, by which the backward pass will multiply the loss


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
        loss: HeadLoss | None = None,
    ) -> tuple[Any, ...]:
        """[columns, tokens], and the loss, which alone has a gradient.

        Without targets, what `Logits` needs. Detached, the weights outlive ZeRO 3's release.
        """
        if targets is None:
            return states, *(None if x is None else x.detach() for x in (self.weight, self.bias))
        with torch.no_grad():
            sweep = _Sweep(self, states, targets, temperature, teacher)
            chunks = [slice(i, i + self.chunk) for i in range(0, len(states), self.chunk)]
            if loss is None or not loss.tokenwise:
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

    def read(self, at: slice, differentiated: tuple[str, ...]) -> list[Tensor]:
        """Fill in the chunk's columns, and return the slopes of those that are named."""
        logits, targets = self._logits(at), self._targets[at]
        teacher_output = self._teacher.teacher_output(at) if self._teacher else None

        def read_rows(rows: slice) -> list[Tensor]:
            # Detached, these are no views, whose sources a compiled reader would be tied to.
            self.columns[:, at][:, rows], dlogits = self._head.read(
                logits[rows].detach(),
                targets[rows].detach(),
                self._temperature,
                self._head.softcap,
                self._teacher,
                _rows_of(teacher_output, rows),
                differentiated,
            )
            return dlogits

        if not logits.is_cpu:
            return read_rows(slice(None))
        size = max(1, BLOCK // logits.shape[1]) * torch.get_num_threads()
        dlogits = [torch.empty_like(logits, dtype=dlogits_dtype(logits)) for _ in differentiated]
        if dlogits and dlogits[0].dtype == logits.dtype:
            dlogits[0] = logits  # each block is overwritten once it has been read
        for rows in (slice(start, start + size) for start in range(0, len(logits), size)):
            for whole, part in zip(dlogits, read_rows(rows), strict=True):
                whole[rows] = part
        return dlogits

    def differentiate(
        self, chunks: list[slice], loss: HeadLoss
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The loss, and the scaled loss's gradients at the states, the weight and the bias."""
        states, weight, exact = self._states, self._head.weight, self.columns.dtype
        d_states = torch.empty_like(states)
        d_weight, d_bias = (
            torch.zeros_like(x, dtype=exact) if x is not None and x.requires_grad else None
            for x in (weight, self._head.bias)
        )
        # This also shows which columns the loss depends on, and only those are differentiated.
        value, grad_outputs = self._grad_outputs(loss)
        names = tuple(grad_outputs)
        for at in chunks:
            d_logits, *others = self.read(at, names)
            if loss.tokenwise:  # The chunk's columns have only now been filled in.
                value, grad_outputs = self._grad_outputs(loss)
            d_logits *= grad_outputs[names[0]][at, None]
            for name, other in zip(names[1:], others, strict=True):
                d_logits.addcmul_(other, grad_outputs[name][at, None])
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

    def _grad_outputs(self, loss: HeadLoss) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and its scaled gradient at each column that it depends on."""
        columns = dict(zip(self._names, self.columns.clone(), strict=True))
        with torch.enable_grad():
            leaves = {
                n: columns[n].detach().requires_grad_() for n in DIFFERENTIABLE if n in columns
            }
            value = loss.of(columns | leaves)
        if not value.requires_grad:
            return value, {"logprobs": torch.zeros_like(columns["logprobs"])}
        gradients = torch.autograd.grad(value, list(leaves.values()), allow_unused=True)
        used = zip(leaves, gradients, strict=True)
        return value.detach(), {name: g * loss.scale for name, g in used if g is not None}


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


def _rows_of(teacher_output: Tensor | TopTokens | None, rows: slice) -> Tensor | TopTokens | None:
    if isinstance(teacher_output, TopTokens):
        return TopTokens(*(part[rows].detach() for part in teacher_output))
    return None if teacher_output is None else teacher_output[rows].detach()
