"""A student against a teacher at each position, as pure functions. S and T are log-probs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from glassloop.configs.schema import ObjectiveConfig
from glassloop.trajectory import TEACHER_COLUMNS

IMPOSSIBLE = -1e4  # a log-prob whose probability is 0, yet keeps 0 x log 0 finite


class TopTokens(NamedTuple):
    """All that a server tells."""

    logprobs: Tensor  # [tokens], of the sampled token
    top_ids: Tensor  # [tokens, k], likeliest first
    top_logprobs: Tensor


# A teacher's logits, or its top tokens, for a chunk of a micro-batch's response tokens.
Opinion = Callable[[slice], Tensor | TopTokens]


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def kl(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).sum(-1)


def entropy_of(p: Tensor) -> Tensor:
    return -(p.exp() * p.clamp(min=IMPOSSIBLE)).sum(-1)


def generalised_jsd(s: Tensor, t: Tensor, beta: float) -> Tensor:
    """b KL(T, M) + (1 - b) KL(S, M) with M = bT + (1 - b)S. At the ends, where it is 0, a KL."""
    if beta in (0, 1):
        return kl(s, t) if beta else kl(t, s)
    # M is the distribution that minimises this sum, so no gradient flows through it.
    m = torch.logaddexp(t + math.log(beta), s.detach() + math.log1p(-beta))
    return beta * kl(t, m) + (1 - beta) * kl(s, m)


def buckets(top: Tensor, tail: bool) -> Tensor:
    """Some tokens' log-probs as a distribution: with one more entry for the rest, or rescaled."""
    if not tail:
        return top.log_softmax(-1)
    rest = torch.log(-torch.expm1(top.logsumexp(-1, keepdim=True).clamp(max=-1e-7)))
    return torch.cat([top, rest], -1)


@dataclass(frozen=True)
class Comparison:
    """One micro-batch's teacher. Its methods take the student's logits for the chunk `at`."""

    opinion: Opinion
    config: ObjectiveConfig
    overlap_k: int

    def divergence(self, logits: Tensor, targets: Tensor, at: slice) -> Tensor:
        return self._divergence(*self._sides(logits, at), targets)

    def columns(self, logits: Tensor, targets: Tensor, at: slice) -> Tensor:
        """[TEACHER_COLUMNS, tokens]. Only the divergence has a gradient."""
        s, t = self._sides(logits, at)
        divergence, s = self._divergence(s, t, targets), s.detach()
        k = min(self.overlap_k, s.shape[1])
        theirs, ours = _top(t, k)[0], s.topk(k).indices
        chosen = torch.zeros_like(s, dtype=torch.bool).scatter_(1, ours, True)
        shared = chosen.gather(1, theirs.clamp(max=s.shape[1] - 1)) & (theirs < s.shape[1])
        # A server's KLs and entropy are those of its top tokens and the rest: lower bounds.
        if isinstance(t, TopTokens):
            whole = [buckets(top, tail=True) for top in _paired(s, t.top_ids, t.top_logprobs)]
        else:
            whole = _shared_vocabulary(s, t)
        own = _sampled(t, targets)
        found = {
            "divergence": divergence,
            "teacher_logprobs": own,
            "teacher_gap": own - _sampled(s, targets),
            "topk_overlap": shared.sum(-1) / k,
            "teacher_topk_mass": self._top_k(s, t, self.config.top_k or k)[1].exp().sum(-1),
            "forward_kl": kl(whole[1], whole[0]),
            "reverse_kl": kl(whole[0], whole[1]),
            "teacher_entropy": entropy_of(whole[1] if isinstance(t, TopTokens) else t),
            "student_entropy": entropy_of(s),
        }
        return torch.stack([found[name] for name in TEACHER_COLUMNS])

    def _sides(self, logits: Tensor, at: slice) -> tuple[Tensor, Tensor | TopTokens]:
        def logprobs(logits: Tensor) -> Tensor:
            return log_softmax(logits, self.config.temperature).clamp(min=IMPOSSIBLE)

        teacher = self.opinion(at)
        return logprobs(logits), teacher if isinstance(teacher, TopTokens) else logprobs(teacher)

    def _divergence(self, s: Tensor, t: Tensor | TopTokens, targets: Tensor) -> Tensor:
        config = self.config
        if config.distill_estimator == "sampled":
            # Its value is cur - tea, and its gradient that of stopgrad(cur - tea) x cur.
            cur = _sampled(s, targets)
            return (cur.detach() - _sampled(t, targets)).nan_to_num() * (1 + (cur - cur.detach()))
        if config.top_k is None and not isinstance(t, TopTokens):
            sides = _shared_vocabulary(s, t)
        else:
            top = self._top_k(s, t, config.top_k or self.overlap_k)
            sides = [buckets(side, config.top_k_tail) for side in top]
        return generalised_jsd(sides[0], sides[1], config.beta)

    def _top_k(self, s: Tensor, t: Tensor | TopTokens, k: int) -> list[Tensor]:
        """Both sides' log-probs on the k tokens of `top_k_ids`."""
        if self.config.top_k_ids == "student" and not isinstance(t, TopTokens):
            return _paired(t, *_top(s, k))[::-1]
        return _paired(s, *_top(t, k))


def _top(side: Tensor | TopTokens, k: int) -> tuple[Tensor, Tensor]:
    if isinstance(side, TopTokens):
        return side.top_ids[:, :k], side.top_logprobs[:, :k]
    values, ids = side.topk(min(k, side.shape[1]))
    return ids, values


def _paired(other: Tensor, ids: Tensor, own: Tensor) -> list[Tensor]:
    """The other side's log-probs at `ids`, and `own`. An id that its head lacks drops from both."""
    absent = ids >= other.shape[1]
    found = other.gather(1, ids.masked_fill(absent, 0))
    return [side.masked_fill(absent, IMPOSSIBLE) for side in (found, own)]


def _shared_vocabulary(s: Tensor, t: Tensor) -> list[Tensor]:
    """Heads are padded to different widths. Both are renormalised on the ids that they share."""
    width = min(s.shape[1], t.shape[1])
    return [side if side.shape[1] == width else side[:, :width].log_softmax(-1) for side in (s, t)]


def _sampled(side: Tensor | TopTokens, targets: Tensor) -> Tensor:
    """The log-prob of each sampled token; NaN for one that this head lacks."""
    if isinstance(side, TopTokens):
        return side.logprobs
    absent = targets >= side.shape[1]
    return side.gather(1, targets.masked_fill(absent, 0)[:, None])[:, 0].masked_fill(
        absent, math.nan
    )
