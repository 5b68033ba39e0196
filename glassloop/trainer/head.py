"""The output head, run in chunks so that the logits of a whole batch never exist."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def read_logits(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The targets' log-probs and the entropy, from [tokens, vocabulary] logits."""
    logprobs = _log_softmax(logits, temperature)
    # A model may rule tokens out with -inf, and 0 * inf is NaN.
    entropy = -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(-1)
    return logprobs.gather(1, targets[:, None])[:, 0], entropy


class ChunkedHead(nn.Module):
    """Holds the model's own head weights, so that ZeRO 3 gathers them once for all chunks."""

    def __init__(self, linear: nn.Linear, softcap: float | None, chunk: int) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.softcap, self.chunk = softcap, chunk

    def forward(self, hidden: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        return _Chunked.apply(hidden, self.weight, self.bias, targets, temperature, self)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = F.linear(hidden, self.weight, self.bias)
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits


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
        head: ChunkedHead,
    ) -> tuple[Tensor, Tensor]:
        chunks = zip(hidden.split(head.chunk), targets.split(head.chunk), strict=True)
        parts = [read_logits(head.logits(states), ids, temperature) for states, ids in chunks]
        logprobs, entropy = (torch.cat(part) for part in zip(*parts, strict=True))
        ctx.head, ctx.temperature = head, temperature
        ctx.save_for_backward(hidden, targets, entropy)
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        hidden, targets, entropy = ctx.saved_tensors
        head, weight = ctx.head, ctx.head.weight
        d_logprobs = torch.zeros_like(entropy) if grads[0] is None else grads[0]
        d_entropy = grads[1]
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=entropy.dtype)  # summed in at least float32
        d_bias = None if head.bias is None else torch.zeros_like(head.bias, dtype=entropy.dtype)

        for start in range(0, len(hidden), head.chunk):
            at = slice(start, start + head.chunk)
            logits = head.logits(hidden[at])
            logprobs = _log_softmax(logits, ctx.temperature)
            # d logp_y / dz = onehot(y) - p, and dH / dz = -p (logp + H), for z = logits / T.
            factor = -d_logprobs[at, None]
            if d_entropy is not None:
                factor = factor - d_entropy[at, None] * (logprobs + entropy[at, None])
            d_logits = logprobs.exp_().mul_(factor)
            d_logits.scatter_add_(1, targets[at, None], d_logprobs[at, None]).div_(ctx.temperature)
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
        return d_hidden, d_weight, d_bias, None, None, None


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)
