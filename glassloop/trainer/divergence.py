"""A student against a teacher at each position, as pure functions of [tokens, vocabulary] rows."""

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
    """All that a server tells."""

    logprobs: Tensor  # [tokens], of the sampled token
    top_ids: Tensor  # [tokens, k], likeliest first
    top_logprobs: Tensor


# A teacher's logits, or its top tokens, for a chunk of a micro-batch's response tokens.
TeacherOutput = Callable[[slice], Tensor | TopTokens]
# The same entries of both sides' log-probs, as two distributions; from the student's log-probs.
Restriction = Callable[[Tensor], list[Tensor]]


@dataclass(frozen=True)
class Comparison:
    """One micro-batch's teacher."""

    teacher_output: TeacherOutput
    config: ObjectiveConfig
    overlap_k: int


def distribution(logits: Tensor, temperature: float) -> Distribution:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logp = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    return _from_log(logp.clamp_(min=IMPOSSIBLE))


def generalised_jsd(s: Distribution, t: Distribution, beta: float) -> tuple[Tensor, Tensor]:
    """b KL(T, M) + (1 - b) KL(S, M) with M = bT + (1 - b)S. At the ends, where it is 0, a KL.

    Also its gradient at log S, less a multiple of S, which cannot matter while S sums to 1.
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
    """Some tokens' log-probs as a distribution: with one more entry for the rest, or rescaled."""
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
    """The TEACHER_COLUMNS, and the divergence's gradient at the student's log-probs."""
    width = s.logp.shape[1]
    k = min(overlap_k, width)
    loss_k = config.top_k or k
    ours = _top(s.logp, max(k, loss_k))
    if isinstance(teacher, TopTokens):
        own, theirs, t = teacher.logprobs, (teacher.top_ids, teacher.top_logprobs), None
    else:
        t = distribution(teacher, config.temperature)
        own, theirs = _sampled(t.logp, targets), _top(t.logp, max(k, loss_k))

    def on_top(student: Tensor) -> list[Tensor]:
        if t is None or config.top_k_ids == "teacher":
            return _paired(student, theirs[0][:, :loss_k], theirs[1][:, :loss_k])
        ids = ours[0][:, :loss_k]
        return _paired(t.logp, ids, student.gather(1, ids))[::-1]

    def in_buckets(student: Tensor) -> list[Tensor]:
        return [buckets(side, config.top_k_tail) for side in on_top(student)]

    def in_common(student: Tensor) -> list[Tensor]:
        if t is None:  # a server's top tokens and the rest: its KLs and entropy are lower bounds
            return [buckets(side, tail=True) for side in _paired(student, *theirs)]
        # Heads are padded to different widths. Both are renormalised on the ids that they share.
        shared = min(width, t.logp.shape[1])
        return [buckets(side[:, :shared], tail=False) for side in (student, t.logp)]

    alike = t is not None and t.logp.shape[1] == width
    whole = [s, t] if t is not None and alike else [_from_log(x) for x in in_common(s.logp)]
    gap = own - _sampled(s.logp, targets)
    if config.distill_estimator == "sampled":
        # Its value is cur - tea, and its gradient that of stopgrad(cur - tea) x cur.
        divergence = -gap.nan_to_num()
        gradient = torch.zeros_like(s.p).scatter_(1, targets[:, None], divergence[:, None])
    elif config.top_k or t is None:
        divergence, gradient = _restricted_jsd(s, in_buckets, config.beta)
    elif alike:
        divergence, gradient = generalised_jsd(s, t, config.beta)
    else:
        divergence, gradient = _restricted_jsd(s, in_common, config.beta)

    chosen, ids = torch.zeros_like(s.p, dtype=torch.bool), theirs[0][:, :k]
    both = chosen.scatter_(1, ours[0][:, :k], True).gather(1, ids.clamp(max=width - 1))
    log_ratio = whole[0].logp - whole[1].logp
    found = {
        "divergence": divergence,
        "teacher_logprobs": own,
        "teacher_gap": gap,
        "topk_overlap": (both & (ids < width)).sum(-1) / k,
        "teacher_topk_mass": on_top(s.logp)[1].exp().sum(-1),
        "forward_kl": -(whole[1].p * log_ratio).sum(-1),
        "reverse_kl": log_ratio.mul_(whole[0].p).sum(-1),
        "teacher_entropy": (whole[1] if t is None else t).entropy(),
        "student_entropy": s.entropy(),
    }
    return [found[name] for name in TEACHER_COLUMNS], gradient


def _restricted_jsd(s: Distribution, restrict: Restriction, beta: float) -> tuple[Tensor, Tensor]:
    student, backward, teacher = torch.func.vjp(  # type: ignore[misc]
        lambda logp: tuple(restrict(logp)), s.logp, has_aux=True
    )
    divergence, gradient = generalised_jsd(_from_log(student), _from_log(teacher), beta)
    return divergence, backward(gradient)[0]


def _from_log(logp: Tensor) -> Distribution:
    return Distribution(logp, logp.exp())


def _top(logp: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, ids = logp.topk(min(k, logp.shape[1]))
    return ids, values


def _paired(other: Tensor, ids: Tensor, own: Tensor) -> list[Tensor]:
    """The other side's log-probs at `ids`, and `own`. An id that its head lacks drops from both."""
    absent = ids >= other.shape[1]
    found = other.gather(1, ids.masked_fill(absent, 0))
    return [side.masked_fill(absent, IMPOSSIBLE) for side in (found, own)]


def _sampled(logp: Tensor, targets: Tensor) -> Tensor:
    """The log-prob of each sampled token; NaN for one that this head lacks."""
    absent = targets >= logp.shape[1]
    found = logp.gather(1, targets.masked_fill(absent, 0)[:, None])[:, 0]
    return found.masked_fill(absent, math.nan)
