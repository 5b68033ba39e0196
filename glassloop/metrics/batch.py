"""A step's samples as float64 columns, and the quantities that several metrics share.

The samples of all ranks and micro-batches are concatenated before anything is averaged, so no
metric depends on how they were divided. A long batch's tokens are read a piece at a time, since
its float64 columns would take several times the memory of the samples.
"""

import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from glassloop.configs.schema import ObjectiveConfig
from glassloop.trajectory import MAX_LOG_RATIO, Grade, Group, Trajectory

PIECE_TOKENS = 2**17  # The metrics read about this many tokens at a time.
T = TypeVar("T")


class TooLong(Exception):
    """Raised when a metric reads a long batch's tokens. It is then taken on the batch's pieces."""


class Unmeasured(Exception):
    """Raised when a metric needs a value that the batch lacks. The metric is then left out."""


class Values(dict[str, Any]):
    """A dict that is read by attribute. Reading a missing or None value raises `Unmeasured`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self.get(name) is None:
            raise Unmeasured(name)
        return self[name]


class TokenColumns(Values):
    """The columns over these samples' model-written tokens. Each is joined when first read."""

    def __init__(self, samples: Sequence[Trajectory], names: set[str], too_long: bool) -> None:
        self.samples, self.names, self.too_long = samples, names, too_long

    def get(self, name: str, default: Any = None) -> Any:
        if self.too_long:
            raise TooLong
        if name in self.names and name not in self:
            # A sample that lacks the column, such as one without a teacher, gets NaN.
            self[name] = self.joined(lambda t: self._own[id(t)].get(name))
        return super().get(name, default)

    def joined(self, values_of: Callable[[Trajectory], np.ndarray | None]) -> np.ndarray:
        if self.too_long:
            raise TooLong
        parts = [
            np.full(len(t.loss_mask), np.nan) if (own := values_of(t)) is None else own
            for t in self.samples
        ]
        return np.concatenate(parts, dtype=np.float64)[self._mask]

    @cached_property
    def _own(self) -> dict[int, dict[str, np.ndarray]]:
        return {id(t): t.columns for t in self.samples}

    @cached_property
    def _mask(self) -> np.ndarray:
        return np.concatenate([t.loss_mask for t in self.samples])


@dataclass
class Batch:
    counts: np.ndarray  # each sample's number of model-written tokens
    token: Values  # a column over those tokens, sample after sample
    sample: Values  # a column over the samples, NaN where one has no value
    groups: Sequence[Hashable]
    categories: Sequence[str | None]
    objective: ObjectiveConfig
    teachers: Sequence[str | None] = ()  # each sample's teacher, in a run with several
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # the rewards' further numbers
    parts: dict[str, np.ndarray] = field(default_factory=dict)  # the scores of a mix's parts
    step: Values = field(default_factory=Values)  # the trainer's statistics and settings
    seconds: Values = field(default_factory=Values)  # by phase
    # A column over the segments. It is empty unless a sample has several.
    segment: Values = field(default_factory=Values)

    @property
    def size(self) -> int:
        return len(self.counts)

    def pieces(self) -> Iterator[tuple[slice, "Batch"]]:
        """Batches of consecutive samples whose tokens can be read, each with its place here."""
        token, start = self.token, 0
        if not (isinstance(token, TokenColumns) and token.too_long):
            yield slice(None), self
            return
        for samples in in_pieces(token.samples, lambda t: len(t.loss_mask), PIECE_TOKENS):
            span = slice(start, start := start + len(samples))
            yield span, self._piece(span, TokenColumns(samples, token.names, too_long=False))

    def _piece(self, span: slice, token: Values) -> "Batch":
        def cut(columns: Mapping[str, np.ndarray], part: slice = span) -> Values:
            return Values((name, values[part]) for name, values in columns.items())

        segments = np.searchsorted(self.segment.get("sample", []), [span.start, span.stop])
        return replace(
            self,
            counts=self.counts[span],
            token=token,
            sample=cut(self.sample),
            groups=self.groups[span],
            categories=self.categories[span],
            teachers=self.teachers[span],
            extras=cut(self.extras),
            parts=cut(self.parts),
            segment=cut(self.segment, slice(*segments)),
        )

    def from_pieces(self, values: Callable[["Batch"], Any]) -> np.ndarray:
        """Join what each piece gives, for a metric that needs both tokens and the whole batch."""
        return np.concatenate([values(piece) for _, piece in self.pieces()])

    @cached_property
    def owner(self) -> np.ndarray:
        """The index of the sample that each token belongs to."""
        return np.repeat(np.arange(self.size), self.counts)

    def sums(self, tokens: np.ndarray) -> np.ndarray:
        """Each sample's sum; NaN for one with no tokens."""
        return np.where(self.counts > 0, np.bincount(self.owner, tokens, self.size), np.nan)

    def means(self, tokens: np.ndarray) -> np.ndarray:
        return self.sums(tokens) / self.counts

    def _segment_sums(self, tokens: np.ndarray) -> np.ndarray:
        """For each token, the sum over its segment, as the loss takes it."""
        counts = self.segment.get("counts", self.counts)
        owner = np.repeat(np.arange(len(counts)), counts)
        return np.bincount(owner, tokens)[owner]

    @cached_property
    def gap(self) -> np.ndarray:
        """Each token's log-prob under the trainer before the step, minus the engine's."""
        return self.token.old_logprobs - self.token.rollout_logprobs

    @cached_property
    def probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        """Each token's probability under the trainer before the step, and under the engine."""
        return np.exp(self.token.old_logprobs), np.exp(self.token.rollout_logprobs)

    @cached_property
    def token_weight(self) -> np.ndarray:
        """Each token's probability under the trainer, divided by the engine's."""
        return bounded_exp(self.gap)

    @cached_property
    def weight(self) -> np.ndarray:
        """Each token's importance weight, before truncation or masking."""
        if self.objective.importance == "sequence":
            return bounded_exp(self._segment_sums(self.gap))
        return self.token_weight

    @cached_property
    def ratio(self) -> np.ndarray:
        """The policy loss's ratio of the current to the old probability, on each token."""
        log_ratio = self.token.logprobs - self.token.old_logprobs
        if self.objective.ratio == "sequence":
            log_ratio = self._segment_sums(log_ratio) / self._segment_sums(np.ones_like(log_ratio))
        return bounded_exp(log_ratio)

    @cached_property
    def advantage(self) -> np.ndarray:
        """Each token's own advantage, or else its sample's."""
        own = self.token.get("advantages")
        shared = self.sample.advantage[self.owner]
        return shared if own is None else np.where(np.isnan(own), shared, own)

    @cached_property
    def _group_index(self) -> np.ndarray:
        numbers: dict[Hashable, int] = {}
        return np.array([numbers.setdefault(group, len(numbers)) for group in self.groups], int)

    def group_range(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each group's minimum and maximum, at its first sample. The other samples get NaN."""
        _, first = np.unique(self._group_index, return_index=True)
        low, high = np.full((2, self.size), np.nan)
        np.fmin.at(low, first[self._group_index], values)
        np.fmax.at(high, first[self._group_index], values)
        return low, high


def in_pieces(items: Iterable[T], size: Callable[[T], int], full: int) -> Iterator[list[T]]:
    """Runs of consecutive items. Each ends with the item that brings its size to `full`."""
    piece, held = [], 0
    for item in items:
        piece.append(item)
        if (held := held + size(item)) >= full:
            yield piece
            piece, held = [], 0
    if piece:
        yield piece


def bounded_exp(log_ratio: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO))


def repeats_itself(text: str, window: int) -> bool:
    if len(text) <= window:
        return False
    tail = text[-window:].encode(errors="replace")
    return len(tail) > 10 * len(zlib.compress(tail, 9))


def column(values: Sequence[float | None]) -> np.ndarray:
    return np.array(values, np.float64)  # None becomes NaN


def extra_columns(extras: Sequence[Mapping[str, float]]) -> dict[str, np.ndarray]:
    names = sorted({name for given in extras for name in given})
    return {name: column([given.get(name) for given in extras]) for name in names}


def batch_of(
    groups: Sequence[Group],
    objective: ObjectiveConfig,
    repetition_window: int,
    graded: bool = True,
    uses_hints: bool = False,
) -> Batch:
    owners = [group for group in groups for _ in group.trajectories]
    samples = [trajectory for group in groups for trajectory in group.trajectories]
    per_sample: dict[str, Sequence[float | None]] = {
        "advantage": [t.advantage for t in samples],
        "truncated": [t.truncated for t in samples],
        "looped": [t.finish_reason == "loop" for t in samples],
        "repeats": [repeats_itself(t.response, repetition_window) for t in samples],
        "prompt_length": [len(g.prompt_of(t)) for g, t in zip(owners, samples, strict=True)],
        "response_length": [len(t.response_ids) for t in samples],
        "turns": [t.num_turns for t in samples],
        "seconds": [t.seconds for t in samples],
        "score": [t.grade.score for t in samples],
        "correct": [t.grade.correct for t in samples],
        "reward": [t.reward for t in samples],
    }
    if graded:
        # A failed environment counts as a tool error, not as a reward error.
        grades = [Grade(0) if t.env_failed else t.grade for t in samples]
        per_sample["failed"] = [g.error is not None and not g.timed_out for g in grades]
        per_sample["timed_out"] = [g.timed_out for g in grades]
        per_sample["unjudged"] = [g.score is None and g.error is None for g in grades]
    if exchanges := [t.exchange for t in samples if t.exchange]:
        per_sample["tool_seconds"] = [exchange.seconds for exchange in exchanges]
        per_sample["tool_errors"] = [exchange.errors for exchange in exchanges]
        per_sample["tool_timeouts"] = [exchange.timeouts for exchange in exchanges]
        per_sample["env_failed"] = [t.env_failed for t in samples]
        per_sample["out_of_turns"] = [exchange.out_of_turns for exchange in exchanges]
        if any(exchange.segments for exchange in exchanges):
            per_sample["segments"] = [len(exchange.segments) for exchange in exchanges]
    if uses_hints:
        per_sample["hinted"] = [t.hint is not None for t in samples]
        per_sample["shown_solution"] = [bool(t.hint and t.hint.has_solution) for t in samples]
        per_sample["shown_feedback"] = [bool(t.hint and t.hint.has_feedback) for t in samples]
        per_sample["has_feedback"] = [bool((t.grade.feedback or "").strip()) for t in samples]
    too_long = sum(len(t.loss_mask) for t in samples) > PIECE_TOKENS
    names = {name for t in samples for name in t.columns}
    return Batch(
        counts=np.array([np.count_nonzero(t.loss_mask) for t in samples]),
        token=TokenColumns(samples, names, too_long),
        sample=Values((name, column(values)) for name, values in per_sample.items()),
        groups=[group.group_id for group in owners],
        categories=[group.problem.category for group in owners],
        objective=objective,
        teachers=[t.teacher_name for t in samples],
        extras=extra_columns([t.grade.extras for t in samples]),
        parts=extra_columns([t.grade.parts for t in samples]),
        segment=_segment_columns(groups),
    )


def _segment_columns(groups: Sequence[Group]) -> Values:
    """Each segment's sample, its number of model-written tokens, and of all with its prompt's."""
    episodes = [(group, t) for group in groups for t in group.trajectories]
    segments = [
        (number, prompt, t.loss_mask[span])
        for number, (group, t) in enumerate(episodes)
        for prompt, span in group.segments_of(t)
    ]
    if len(segments) == len(episodes):
        return Values()
    return Values(
        sample=np.array([number for number, _, _ in segments]),
        counts=np.array([np.count_nonzero(mask) for _, _, mask in segments]),
        tokens=column([len(prompt) + len(mask) for _, prompt, mask in segments]),
    )
