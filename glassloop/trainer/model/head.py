"""The output head, a chunk of tokens at a time, so that a whole batch's logits never exist.

A chunk's gradient is taken during the forward pass, while its logits are in memory. A tokenwise
loss thus computes them once. Any other loss needs all the tokens first, and computes them twice.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from glassloop.trainer.divergence import Comparison, TopTokens, compare, distribution
from glassloop.trajectory import TEACHER_COLUMNS

# A column holds one number for each token. These have a gradient, and the others are for metrics.
DIFFERENTIABLE = ("logprobs", "entropy", "divergence")
# A CPU reads a chunk in blocks of about this many logits per thread, which fit in its cache.
BLOCK = 2**18


def column_names(teacher: bool) -> tuple[str, ...]:
    return "logprobs", "entropy", *(TEACHER_COLUMNS if teacher else ())


def dlogits_dtype(logits: Tensor) -> torch.dtype:
    """Small gradients underflow in float16, so they stay in float32 until they are scaled."""
    return torch.float32 if logits.dtype == torch.float16 else logits.dtype


def read_logits(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    softcap: float | None,
    teacher: Comparison | None,
    teacher_output: Tensor | TopTokens | None,
    grad_columns: tuple[str, ...],
) -> tuple[Tensor, list[Tensor]]:
    """Return [columns, tokens], and each of `grad_columns`' gradient at the uncapped logits."""
    policy = distribution(logits, temperature)
    entropy, index = policy.entropy(), targets[:, None]
    columns = [policy.logp.gather(1, index)[:, 0], entropy]
    if teacher and teacher_output is not None:
        distill_temperature = teacher.config.temperature
        same = distill_temperature == temperature
        student = policy if same else distribution(logits, distill_temperature)
        compared, gradient = compare(
            student, teacher_output, targets, teacher.config, teacher.overlap_k
        )
        columns += compared

    # With z = logits / T, a gradient g at the log-probs is g - p sum(g) at z.
    dlogits = {}
    if "divergence" in grad_columns:
        total = gradient.sum(-1, keepdim=True)
        dlogits["divergence"] = gradient.addcmul_(student.p, total, value=-1).div_(
            distill_temperature
        )
    if "entropy" in grad_columns:  # dH / dz = -p (logp + H)
        dlogits["entropy"] = (policy.logp + entropy[:, None]).mul_(policy.p).div_(-temperature)
    if "logprobs" in grad_columns:  # d logp_y / dz = onehot(y) - p
        p_minus_onehot = policy.p.scatter_add_(1, index, policy.p.new_full(index.shape, -1))
        dlogits["logprobs"] = p_minus_onehot.div_(-temperature)
    if softcap:
        for gradient in dlogits.values():
            gradient *= 1 - (logits.to(gradient.dtype) / softcap).square()
    return torch.stack(columns), [dlogits[name].to(dlogits_dtype(logits)) for name in grad_columns]


@dataclass(frozen=True)
class HeadLoss:
    """A micro-batch's loss, as a function of its per-token columns such as `logprobs`."""

    of: Callable[..., Tensor]
    tokenwise: bool = False  # whether each token's gradient depends on only its own columns
    scale: float = 1.0  # float16's loss scale, by which the backward pass will multiply the loss
    # Where each sample starts, and the last one ends. If these are known, `of` also takes a slice
    # of whole samples after the columns, and gives the share of the loss that those have.
    bounds: Sequence[int] = ()

    @classmethod
    def of_samples(
        cls, losses: Callable[..., Any], lengths: Sequence[int], tokenwise: bool, scale: float = 1.0
    ) -> "HeadLoss":
        """`losses` is from `MinibatchLoss.for_micro_batch`, for samples of these lengths."""
        return cls(
            lambda *given: losses(*given)["loss"], tokenwise, scale, [0, *accumulate(lengths)]
        )

    def samples_at(self, at: slice) -> slice | None:
        """The fewest whole samples that hold these tokens."""
        if not self.bounds:
            return None
        last = min(bisect_left(self.bounds, at.stop), len(self.bounds) - 1)
        return slice(self.bounds[bisect_right(self.bounds, at.start) - 1], self.bounds[last])


class Logits:
    """Computes each chunk's logits into one buffer. Without a weight, `states` are the logits."""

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

    If `linear` is None, its input is logits that the model has already computed.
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
        """Return [columns, tokens] and the loss. Only the loss has a gradient.

        Without targets, return the states, weight and bias that a teacher's `Logits` needs. The
        weights are detached, so that they stay valid after ZeRO 3 releases the originals.
        """
        if targets is None:
            return states, *(None if x is None else x.detach() for x in (self.weight, self.bias))
        with torch.no_grad():
            head_pass = _HeadPass(self, states, targets, temperature, teacher)
            if loss is None or not loss.tokenwise:
                for at in head_pass.chunks:
                    head_pass.read(at, ())
            if loss is None:
                return head_pass.columns, None
            value, gradients = head_pass.differentiate(loss)
        inputs = states, self.weight, self.bias
        return head_pass.columns, _PrecomputedGradient.apply(value, gradients, loss.scale, *inputs)


@dataclass
class _HeadPass:
    """One micro-batch's pass through the head."""

    head: ChunkedHead
    states: Tensor
    targets: Tensor
    temperature: float
    teacher: Comparison | None

    def __post_init__(self) -> None:
        head, states = self.head, self.states
        self.chunks = [slice(i, i + head.chunk) for i in range(0, len(states), head.chunk)]
        self._logits = Logits(states, head.weight, head.bias, head.softcap)
        self._names = column_names(self.teacher is not None)
        exact = torch.promote_types(states.dtype, torch.float32)
        self.columns = states.new_zeros(len(self._names), len(states), dtype=exact)

    def read(self, at: slice, grad_columns: tuple[str, ...]) -> list[Tensor]:
        """Fill in the chunk's columns, and return the gradients of `grad_columns` at its logits."""
        logits, targets = self._logits(at), self.targets[at]
        teacher_output = self.teacher.output(at) if self.teacher else None

        def read_rows(rows: slice) -> list[Tensor]:
            # The slices are detached, or the compiled code would depend on their parent tensors.
            self.columns[:, at][:, rows], dlogits = self.head.read(
                logits[rows].detach(),
                targets[rows].detach(),
                self.temperature,
                self.head.softcap,
                self.teacher,
                _rows_of(teacher_output, rows),
                grad_columns,
            )
            return dlogits

        if not logits.is_cpu:
            return read_rows(slice(None))
        size = max(1, BLOCK // logits.shape[1]) * torch.get_num_threads()
        dlogits = [torch.empty_like(logits, dtype=dlogits_dtype(logits)) for _ in grad_columns]
        if dlogits and dlogits[0].dtype == logits.dtype:
            dlogits[0] = logits  # Each block is overwritten after it has been read.
        for rows in (slice(start, start + size) for start in range(0, len(logits), size)):
            for whole, part in zip(dlogits, read_rows(rows), strict=True):
                whole[rows] = part
        return dlogits

    def differentiate(self, loss: HeadLoss) -> tuple[Tensor, list[Tensor | None]]:
        """Return the loss, and the scaled loss's gradients at the states, weight and bias."""
        states, weight, exact = self.states, self.head.weight, self.columns.dtype
        d_states = torch.empty_like(states)
        d_weight, d_bias = (
            torch.zeros_like(x, dtype=exact) if x is not None and x.requires_grad else None
            for x in (weight, self.head.bias)
        )
        # This also shows which columns the loss depends on, and only those need a gradient.
        grad_outputs = self._grad_outputs(loss)
        names = tuple(grad_outputs)
        for at in self.chunks:
            d_logits, *others = self.read(at, names)
            if loss.tokenwise:  # The chunk's columns have only now been filled in.
                span = loss.samples_at(at)
                for name, part in self._grad_outputs(loss, span).items():
                    grad_outputs[name][span or slice(None)] = part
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
            if d_weight is None:  # LoRA freezes the head.
                continue
            if weight.dtype == exact:
                d_weight.addmm_(d_logits.T, states[at])
            elif weight.is_cuda:  # One kernel multiplies and adds to the float32 sum.
                torch.addmm(d_weight, d_logits.T, states[at], out_dtype=exact, out=d_weight)
            else:
                d_weight += d_logits.T @ states[at]
        value = loss.of(dict(zip(self._names, self.columns, strict=True)))
        return value, [d_states, d_weight, d_bias]

    def _grad_outputs(self, loss: HeadLoss, span: slice | None = None) -> dict[str, Tensor]:
        """Return the loss's scaled gradient at each column that it depends on, within `span`."""
        columns = dict(zip(self._names, self.columns[:, span or slice(None)].clone(), strict=True))
        leaves = {n: columns[n].detach().requires_grad_() for n in DIFFERENTIABLE if n in columns}
        with torch.enable_grad():
            value = loss.of(columns | leaves, *filter(None, [span]))
        if not value.requires_grad:
            return {"logprobs": torch.zeros_like(columns["logprobs"])}
        gradients = torch.autograd.grad(value, list(leaves.values()), allow_unused=True)
        used = zip(leaves, gradients, strict=True)
        return {name: g * loss.scale for name, g in used if g is not None}


class _PrecomputedGradient(torch.autograd.Function):
    """Attaches a value to the graph, given its gradients at `inputs`, multiplied by `scale`."""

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
