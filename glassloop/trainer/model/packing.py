"""Packs samples into rows and rows into micro-batches, and shares those out over the ranks.

A row is a prompt followed by one or more of its responses. A response's last token predicts
nothing, so it is not fed to the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glassloop.trajectory import Sample, Trajectory

PackedRow = list[Sample]
MicroBatch = list[PackedRow]


def sample_of(prompt_ids: np.ndarray, response_ids: np.ndarray, index: int = 0) -> Sample:
    """A sample that no episode produced, for checks and for padding."""
    mask = np.ones(len(response_ids), bool)
    trajectory = Trajectory(0, "", response_ids, None, mask, "stop", 0)
    return Sample(index, "", prompt_ids, response_ids, trajectory)


# A rank with less work runs this, since ZeRO needs the same number of passes on every rank.
DUMMY_SAMPLE = sample_of(np.zeros(2, np.int32), np.zeros(2, np.int32), index=-1)


def fed(sample: Sample) -> int:
    """How many of the response's tokens are fed to the model."""
    return len(sample.response_ids[:-1])


@dataclass(frozen=True)
class Packed:
    """A micro-batch as tensors: one sequence if prompts are shared, else a padded one per row."""

    input_ids: Tensor  # [sequences, width]
    positions: Tensor  # [sequences, width]; -1 on padding
    predictors: Tensor  # [response tokens], where each is predicted in the flattened input
    targets: Tensor  # [response tokens]
    rows: list[tuple[int, list[int]]]  # the length of each row's prompt, and of its responses


def row_tokens(row: PackedRow) -> int:
    return len(row[0].prompt_ids) + sum(fed(sample) for sample in row)


def attended_pairs(row: PackedRow) -> int:
    """Count the pairs of tokens that attention visits, twice. One sample gives its length^2."""
    prompt = len(row[0].prompt_ids)
    return prompt**2 + sum(fed(sample) * (2 * prompt + fed(sample)) for sample in row)


class Work(NamedTuple):
    """The size of a forward pass, from which its FLOPs are computed."""

    fed: int = 0  # the tokens that go through the layers
    unshared: int = 0  # the tokens that would, if no prompt were shared
    predicted: int = 0  # the tokens that go through the head
    pairs: int = 0  # see `attended_pairs`

    @classmethod
    def of(cls, rows: Sequence[PackedRow]) -> "Work":
        samples = [sample for row in rows for sample in row]
        return cls(
            sum(map(row_tokens, rows)),
            sum(row_tokens([sample]) for sample in samples),
            sum(len(sample.response_ids) for sample in samples),
            sum(map(attended_pairs, rows)),
        )


def plan(samples: Sequence[Sample], budget: int, ranks: int, share: bool) -> list[list[MicroBatch]]:
    """Return each rank's micro-batches. All ranks get equally many, as ZeRO 2 and 3 require."""
    rows = _rows(samples, budget, ranks, share)
    # At a width of 4096, a token's dense layers cost about as much as 24576 attended pairs.
    costs = [24576 * row_tokens(row) + attended_pairs(row) for row in rows]
    loads, shares = [0] * ranks, [MicroBatch() for _ in range(ranks)]
    for cost, row in sorted(zip(costs, rows, strict=True), key=lambda pair: -pair[0]):
        rank = loads.index(min(loads))
        loads[rank] += cost
        shares[rank].append(row)
    plans = [_fill(rows, budget, share) for rows in shares]
    count = max(map(len, plans))
    return [batches + [[[DUMMY_SAMPLE]]] * (count - len(batches)) for batches in plans]


def in_order(samples: Sequence[Sample], budget: int, share: bool) -> list[MicroBatch]:
    """Micro-batches for one rank that keep the samples' order."""
    batches: list[MicroBatch] = [[]]
    for row in _rows(samples, budget, 1, share):
        lengths = [row_tokens(member) for member in (*batches[-1], row)]
        if batches[-1] and (sum(lengths) if share else max(lengths) * len(lengths)) > budget:
            batches.append([])
        batches[-1].append(row)
    return batches


def _rows(samples: Sequence[Sample], budget: int, ranks: int, share: bool) -> list[PackedRow]:
    """A group shares a row, until that would exceed the budget or one rank's share of the work."""
    fair_share = sum(len(sample.response_ids) for sample in samples) / ranks
    rows: list[PackedRow] = []
    for _, (first, *others) in groupby(samples, key=lambda s: (s.group_id, s.prompt_ids.tobytes())):
        rows.append([first])
        for sample in others:
            full = sum(len(member.response_ids) for member in rows[-1]) >= fair_share
            if not share or full or row_tokens(rows[-1]) + fed(sample) > budget:
                rows.append([])
            rows[-1].append(sample)
    return rows


def _fill(rows: list[PackedRow], budget: int, share: bool) -> list[MicroBatch]:
    """Put each row, longest first, in the first batch with room. Unshared rows count as padded."""
    batches: list[MicroBatch] = []
    sizes: list[int] = []
    for row in sorted(rows, key=row_tokens, reverse=True):
        length = row_tokens(row)
        for i, batch in enumerate(batches):
            added = length if share else sizes[i] // len(batch)
            if sizes[i] + added <= budget:
                batch.append(row)
                sizes[i] += added
                break
        else:
            batches.append([row])
            sizes.append(length)
    return batches


def pack(batch: MicroBatch, share: bool, device: torch.device) -> Packed:
    lengths = [row_tokens(row) for row in batch]
    slots = lengths if share else [max(lengths)] * len(batch)
    ids, positions = np.zeros(sum(slots), np.int64), np.full(sum(slots), -1)
    predictors = []
    for row, start in zip(batch, np.cumsum([0, *slots[:-1]]), strict=True):
        prompt = len(row[0].prompt_ids)
        at = start + prompt
        ids[start:at], positions[start:at] = row[0].prompt_ids, np.arange(prompt)
        for sample in row:
            span = np.arange(at, at + fed(sample))
            ids[span], positions[span] = sample.response_ids[:-1], prompt + np.arange(fed(sample))
            # Every response's first token is predicted at the prompt's last position.
            predictors.append(np.append(start + prompt - 1, span)[: len(sample.response_ids)])
            at += fed(sample)
    targets = [sample.response_ids for row in batch for sample in row]
    sequences = 1 if share else len(batch)
    return Packed(
        input_ids=to_device(ids.reshape(sequences, -1), device),
        positions=to_device(positions.reshape(sequences, -1), device),
        predictors=to_device(np.concatenate(predictors), device),
        targets=to_device(np.concatenate(targets).astype(np.int64), device),
        rows=[(len(row[0].prompt_ids), [fed(sample) for sample in row]) for row in batch],
    )


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)
