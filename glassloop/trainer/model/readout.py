"""What is read from rows of logits: each column, and its slope, which is d column / d logits."""

import torch
from torch import Tensor

from glassloop.trainer.divergence import Comparison, TopTokens, compare, distribution
from glassloop.trajectory import TEACHER_COLUMNS

DIFFERENTIABLE = ("logprobs", "entropy", "divergence")  # The other columns are only for metrics.


def column_names(teacher: bool) -> tuple[str, ...]:
    return "logprobs", "entropy", *(TEACHER_COLUMNS if teacher else ())


def dlogits_dtype(logits: Tensor) -> torch.dtype:
    """Small slopes underflow in float16, so they stay in float32 until they are scaled."""
    return torch.float32 if logits.dtype == torch.float16 else logits.dtype


def read_logits(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    softcap: float | None,
    teacher: Comparison | None,
    teacher_output: Tensor | TopTokens | None,
    differentiated: tuple[str, ...],
) -> tuple[Tensor, list[Tensor]]:
    """[columns, tokens], and the slopes of those named, at the logits before any soft cap."""
    policy = distribution(logits, temperature)
    entropy, index = policy.entropy(), targets[:, None]
    columns = [policy.logp.gather(1, index)[:, 0], entropy]
    if teacher and teacher_output is not None:
        own = teacher.config.temperature
        student = policy if own == temperature else distribution(logits, own)
        compared, gradient = compare(
            student, teacher_output, targets, teacher.config, teacher.overlap_k
        )
        columns += compared

    # With z = logits / T, a gradient g at the log-probs is g - p sum(g) at z.
    dlogits = {}
    if "divergence" in differentiated:
        total = gradient.sum(-1, keepdim=True)
        dlogits["divergence"] = gradient.addcmul_(student.p, total, value=-1).div_(own)
    if "entropy" in differentiated:  # dH / dz = -p (logp + H)
        dlogits["entropy"] = (policy.logp + entropy[:, None]).mul_(policy.p).div_(-temperature)
    if "logprobs" in differentiated:  # d logp_y / dz = onehot(y) - p
        away = policy.p.scatter_add_(1, index, policy.p.new_full(index.shape, -1))
        dlogits["logprobs"] = away.div_(-temperature)
    if softcap:
        for dlogit in dlogits.values():
            dlogit *= 1 - (logits.to(dlogit.dtype) / softcap).square()
    return torch.stack(columns), [
        dlogits[name].to(dlogits_dtype(logits)) for name in differentiated
    ]
