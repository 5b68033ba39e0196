"""Compares a student with a teacher at each position. Tensors are [tokens, vocabulary]."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from glassloop.configs.schema import ObjectiveConfig
from glassloop.trajectory import TEACHER_COLUMNS

IMPOSSIBLE = -1e4  # a log-prob whose probability is 0, yet keeps 0 x log 0 finite


class Distribution(NamedTuple):
    logp: Tensor
    p: Tensor

    def entropy(self) -> Tensor:
        return -(self.p * self.logp).sum(-1)


class TopTokens(NamedTuple):
    """What a served teacher returns in place of logits."""

    logprobs: Tensor  # [tokens], of the sampled token
    top_ids: Tensor  # [tokens, k], likeliest first
    top_logprobs: Tensor


# A teacher's logits, or its top tokens, for a chunk of a micro-batch's response tokens.
TeacherOutput = Callable[[slice], Tensor | TopTokens]


@dataclass(frozen=True)
class Comparison:
    """A teacher's output for one micro-batch, and how to compare the student with it."""

    output: TeacherOutput
    config: ObjectiveConfig
    overlap_k: int


def distribution(logits: Tensor, temperature: float) -> Distribution:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logp = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    return _from_log(logp.clamp_(min=IMPOSSIBLE))


def generalised_jsd(s: Distribution, t: Distribution, beta: float) -> tuple[Tensor, Tensor]:
    """Return b KL(T, M) + (1 - b) KL(S, M) with M = bT + (1 - b)S, and its gradient at log S.

    At b = 0 and b = 1 that sum is 0, so KL(T, S) and KL(S, T) take its place. The gradient omits a
    multiple of S, which has no effect since S always sums to 1.
    """
    if beta == 0:
        return (t.logp - s.logp).mul_(t.p).sum(-1), -t.p
    if beta == 1:
        gradient = (s.logp - t.logp).mul_(s.p)
        return gradient.sum(-1), gradient
    # M is the distribution that minimises this sum, so no gradient flows through it.
    m = torch.lerp(s.p, t.p, beta).clamp_(min=torch.finfo(s.p.dtype).tiny).log_()
    gradient = (s.logp - m).mul_(s.p).mul_(1 - beta)
    return gradient.sum(-1) - beta * m.sub_(t.logp).mul_(t.p).sum(-1), gradient


def buckets(top: Tensor, tail: bool) -> Tensor:
    """Make some tokens' log-probs a distribution: add a bucket for the rest, or renormalise."""
    if not tail:
        return top.log_softmax(-1)
    rest = torch.log(-torch.expm1(top.logsumexp(-1, keepdim=True).clamp(max=-1e-7)))
    return torch.cat([top, rest], -1)


def compare(
    s: Distribution,
    teacher: Tensor | TopTokens,
    targets: Tensor,
    config: ObjectiveConfig,
    overlap_k: int,
) -> tuple[list[Tensor], Tensor]:
    """Return the TEACHER_COLUMNS, and the divergence's gradient at the student's log-probs."""
    width = s.logp.shape[1]
    k = min(overlap_k, width)
    loss_k = config.top_k or k
    student_ids = s.logp.topk(min(max(k, loss_k), width)).indices
    if isinstance(teacher, TopTokens):
        t, top = None, teacher
    else:
        t = distribution(teacher, config.temperature)
        top_logprobs, top_ids = t.logp.topk(min(max(k, loss_k), t.logp.shape[1]))
        top = TopTokens(_sampled(t.logp, targets), top_ids, top_logprobs)

    def at_top_ids(student: Tensor) -> list[Tensor]:
        if t is None or config.top_k_ids == "teacher":
            return _paired(student, top.top_ids[:, :loss_k], top.top_logprobs[:, :loss_k])
        ids = student_ids[:, :loss_k]
        return _paired(t.logp, ids, student.gather(1, ids))[::-1]

    def in_buckets(student: Tensor) -> list[Tensor]:
        return [buckets(side, config.top_k_tail) for side in at_top_ids(student)]

    def in_common(student: Tensor) -> list[Tensor]:
        if t is None:  # With only a server's top tokens, the KLs and entropy are lower bounds.
            return [buckets(x, tail=True) for x in _paired(student, top.top_ids, top.top_logprobs)]
        # Heads are padded to different widths. Both are renormalised on the ids that they share.
        shared = min(width, t.logp.shape[1])
        return [buckets(side[:, :shared], tail=False) for side in (student, t.logp)]

    same_width = t is not None and t.logp.shape[1] == width
    whole = [s, t] if t and same_width else [_from_log(x) for x in in_common(s.logp)]
    gap = top.logprobs - _sampled(s.logp, targets)
    if config.distill_estimator == "sampled":
        # With d = log S - log T at the sampled token, the gradient is that of stopgrad(d) x log S.
        divergence = -gap.nan_to_num()
        gradient = torch.zeros_like(s.p).scatter_(1, targets[:, None], divergence[:, None])
    elif config.top_k or t is None:
        divergence, gradient = _restricted_jsd(s, in_buckets, config.beta)
    elif same_width:
        divergence, gradient = generalised_jsd(s, t, config.beta)
    else:
        divergence, gradient = _restricted_jsd(s, in_common, config.beta)

    chosen, ids = torch.zeros_like(s.p, dtype=torch.bool), top.top_ids[:, :k]
    both = chosen.scatter_(1, student_ids[:, :k], True).gather(1, ids.clamp(max=width - 1))
    log_ratio = whole[0].logp - whole[1].logp
    found = {
        "divergence": divergence,
        "teacher_logprobs": top.logprobs,
        "teacher_gap": gap,
        "topk_overlap": (both & (ids < width)).sum(-1) / k,
        "teacher_topk_mass": at_top_ids(s.logp)[1].exp().sum(-1),
        "forward_kl": -(whole[1].p * log_ratio).sum(-1),
        "reverse_kl": log_ratio.mul_(whole[0].p).sum(-1),
        "teacher_entropy": (whole[1] if t is None else t).entropy(),
        "student_entropy": s.entropy(),
    }
    return [found[name] for name in TEACHER_COLUMNS], gradient


def _restricted_jsd(
    s: Distribution, restrict: Callable[[Tensor], list[Tensor]], beta: float
) -> tuple[Tensor, Tensor]:
    """`restrict` maps the student's log-probs to both sides' over a smaller set of outcomes."""
    student, backward, teacher = torch.func.vjp(  # type: ignore[misc]
        lambda logp: tuple(restrict(logp)), s.logp, has_aux=True
    )
    divergence, gradient = generalised_jsd(_from_log(student), _from_log(teacher), beta)
    return divergence, backward(gradient)[0]


def _from_log(logp: Tensor) -> Distribution:
    return Distribution(logp, logp.exp())


def _paired(other: Tensor, ids: Tensor, own: Tensor) -> list[Tensor]:
    """Return `other` at `ids`, and `own`. An id beyond `other`'s width is impossible in both."""
    absent = ids >= other.shape[1]
    found = other.gather(1, ids.masked_fill(absent, 0))
    return [side.masked_fill(absent, IMPOSSIBLE) for side in (found, own)]


def _sampled(logp: Tensor, targets: Tensor) -> Tensor:
    """Return each sampled token's log-prob, or NaN for an id that this head lacks."""
    absent = targets >= logp.shape[1]
    found = logp.gather(1, targets.masked_fill(absent, 0)[:, None])[:, 0]
    return found.masked_fill(absent, math.nan)
