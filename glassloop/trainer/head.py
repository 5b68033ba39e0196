"""The output head, run in chunks so that the logits of a whole batch never exist."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glassloop.trainer.divergence import Comparison, entropy_of, log_softmax
from glassloop.trajectory import TEACHER_COLUMNS


def read_logits(
    logits: Tensor, targets: Tensor, temperature: float, teacher: Comparison | None, at: slice
) -> tuple[Tensor, ...]:
    """The targets' log-probs, the entropy and any comparison, from [tokens, vocabulary] logits."""
    compared = [teacher.columns(logits, targets, at)] if teacher else []
    logprobs = log_softmax(logits, temperature)
    return logprobs.gather(1, targets[:, None])[:, 0], entropy_of(logprobs), *compared


def linear_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None) -> Tensor:
    logits = F.linear(hidden, weight, bias)
    return cap * torch.tanh(logits / cap) if cap else logits


class ChunkedHead(nn.Module):
    """Holds the model's own head weights, so that ZeRO 3 gathers them once for all chunks."""

    def __init__(self, linear: nn.Linear, softcap: float | None, chunk: int) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.softcap, self.chunk = softcap, chunk

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None,
        temperature: float = 1.0,
        teacher: Comparison | None = None,
    ) -> tuple[Any, ...]:
        """As `read_logits`. Without targets, what a student needs to run this head itself."""
        if targets is None:  # detached, the weights outlive ZeRO 3's release of them
            return hidden, self.weight.detach(), None if self.bias is None else self.bias.detach()
        return _Chunked.apply(hidden, self.weight, self.bias, targets, temperature, teacher, self)

    def chunks(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(hidden), self.chunk):
            at = slice(start, start + self.chunk)
            yield at, linear_logits(hidden[at], self.weight, self.bias, self.softcap)


class _Chunked(torch.autograd.Function):
    """Keeps only the hidden states, and computes each chunk's logits again for the gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        teacher: Comparison | None,
        head: ChunkedHead,
    ) -> tuple[Tensor, ...]:
        # Made up front: small results kept between the chunks' buffers would fragment the heap.
        shapes = [(), (), *([(len(TEACHER_COLUMNS),)] if teacher else [])]
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        found = tuple(hidden.new_empty((*shape, len(hidden)), dtype=dtype) for shape in shapes)
        for at, logits in head.chunks(hidden):
            parts = read_logits(logits, targets[at], temperature, teacher, at)
            for whole, part in zip(found, parts, strict=True):
                whole[..., at] = part
        ctx.head, ctx.temperature, ctx.teacher = head, temperature, teacher
        ctx.save_for_backward(hidden, targets, found[1])
        ctx.set_materialize_grads(False)
        return found

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        hidden, targets, entropy = ctx.saved_tensors
        head, weight = ctx.head, ctx.head.weight
        d_logprobs = torch.zeros_like(entropy) if grads[0] is None else grads[0]
        d_entropy, d_compared = grads[1], grads[2] if ctx.teacher else None
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=entropy.dtype)  # summed in at least float32
        d_bias = None if head.bias is None else torch.zeros_like(head.bias, dtype=entropy.dtype)

        for at, logits in head.chunks(hidden):
            logprobs = log_softmax(logits, ctx.temperature)
            # d logp_y / dz = onehot(y) - p, and dH / dz = -p (logp + H), for z = logits / T.
            factor = -d_logprobs[at, None]
            if d_entropy is not None:
                factor = factor - d_entropy[at, None] * (logprobs + entropy[at, None])
            d_logits = logprobs.exp_().mul_(factor)
            d_logits.scatter_add_(1, targets[at, None], d_logprobs[at, None]).div_(ctx.temperature)
            if d_compared is not None:
                with torch.enable_grad():
                    leaf = logits.detach().to(d_logits.dtype).requires_grad_()
                    divergence = ctx.teacher.divergence(leaf, targets[at], at)
                d_logits += torch.autograd.grad(divergence, leaf, d_compared[0, at])[0]
            if head.softcap:
                d_logits *= 1 - (logits.to(d_logits.dtype) / head.softcap).square()
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(weight.dtype)
            d_hidden[at] = d_logits @ weight
            if d_weight.dtype == weight.dtype:
                d_weight.addmm_(d_logits.T, hidden[at])
            else:
                d_weight += d_logits.T @ hidden[at]
        ctx.teacher = None  # it holds the teacher's head
        return d_hidden, d_weight, d_bias, None, None, None, None
