"""What is read from rows of logits: each column, and its slope, which is d column / d logits."""

import torch
from torch import Tensor

from glassloop.trainer.divergence import Comparison, TopTokens, compare, distribution
from glassloop.trajectory import TEACHER_COLUMNS


def column_names(teacher: bool) -> tuple[str, ...]:
    return "logprobs", "entropy", *(TEACHER_COLUMNS if teacher else ())


def read_logits(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    softcap: float | None,
    teacher: Comparison | None,
    opinion: Tensor | TopTokens | None,
    slopes: dict[str, Tensor],
) -> Tensor:
    """[columns, tokens]. The slopes that are asked for are written into `slopes`' tensors.

    One of those may be `logits` itself. The slopes are taken before any soft cap.
    """
    policy = distribution(logits, temperature)
    entropy, index = policy.entropy(), targets[:, None]
    columns = [policy.logp.gather(1, index)[:, 0], entropy]
    uncap = 1 - (logits.to(policy.p.dtype) / softcap).square() if softcap and slopes else None
    if teacher and opinion is not None:
        own = teacher.config.temperature
        student = policy if own == temperature else distribution(logits, own)
        compared, gradient = compare(student, opinion, targets, teacher.config, teacher.overlap_k)
        columns += compared

    def write(name: str, slope: Tensor, factor: float) -> None:
        torch.mul(slope if uncap is None else slope * uncap, factor, out=slopes[name])

    # With z = logits / T, a gradient g at the log-probs is g - p sum(g) at z.
    if "divergence" in slopes:
        total = gradient.sum(-1, keepdim=True)
        write("divergence", gradient.addcmul_(student.p, total, value=-1), 1 / own)
    if "entropy" in slopes:  # dH / dz = -p (logp + H)
        write("entropy", (policy.logp + entropy[:, None]).mul_(policy.p), -1 / temperature)
    if "logprobs" in slopes:  # d logp_y / dz = onehot(y) - p
        away = policy.p.scatter_add_(1, index, policy.p.new_full(index.shape, -1))
        write("logprobs", away, -1 / temperature)
    return torch.stack(columns)
