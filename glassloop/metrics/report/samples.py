"""Chooses the trajectories that fit in the report: whole groups, spread over the run."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from glassloop.errors import UserError
from glassloop.metrics import trajectories
from glassloop.metrics.diagnosis.finding import Finding
from glassloop.metrics.report.curves import packed
from glassloop.text import printable

LEAST_STEPS, MOST_STEPS, MOST_EXAMPLES = 24, 300, 24
TOKEN_BYTES = 16  # A guess that sets the number of steps. The budget itself uses real sizes.
LEAST_TOKEN_BYTES = 3  # Even an empty token takes two quotes and a comma.
QUICK_TOKENS = 2000  # A group with no more tokens is always tried.
_BRIEF = ("group_id", "instance_id", "category", "correct", "finish_reason", "error")
_TEXTS = ("group_id", "instance_id", "source", "category", "prompt", "answer")
_OWN = ("repetition_id", "correct", "finish_reason")
_NUMBERS = ("score", "reward", "advantage")
_OWN_TEXTS = ("pred", "feedback", "error")
_TOKENS = ("text_offsets", "loss_mask", "turn", "rollout_logprobs", "old_logprobs", "entropy")
_COLUMNS = (*trajectories.READABLE, *_TOKENS, "teacher_gap", "reward_parts")
# A page has a million tokens but few different ones, so equal ones share a string.
_token = lru_cache(2**15)(printable)
StepFile = tuple[bool, int]  # whether it is validation's, and its step
Members = dict[str, list[int]]  # the rows of each group in a step's table, by the group's id


def choose_samples(
    folder: Path, findings: Sequence[Finding], followed: Mapping[StepFile, set[str]], budget: int
) -> dict[str, Any]:
    """Choose the groups, and say in words what was left out.

    The findings' examples go in first. `followed` has the instance ids to prefer at each step.
    """
    counts, damaged = {}, []
    for held_out in (False, True):
        for step in trajectories.saved_steps(folder, held_out):
            try:
                counts[held_out, step] = trajectories.count_episodes(folder, step, held_out)
            except UserError:
                damaged.append(step)
    steps, everything = [], sum(counts.values())
    examples = [example for finding in findings for example in finding.examples][:MOST_EXAMPLES]
    cited = {example.group_id for example in examples}
    cited_steps = {example.step for example in examples}
    with_examples = [file for file in counts if file[1] in cited_steps]
    wanted = [finding.step for finding in findings]
    spread = _spread(list(counts), wanted, _affordable(folder, counts, budget))
    chosen = list(dict.fromkeys([*spread[:1], *with_examples, *spread, *followed]))
    for number, (held_out, step) in enumerate(chosen):
        ids, allowance = followed.get((held_out, step), set()), budget // (len(chosen) - number)
        try:
            with trajectories.open_step(folder, step, held_out) as reader:
                members = _members(table := reader.table(_BRIEF))
                order = _preferred(table, members, cited, ids, others=(held_out, step) in spread)
                kept, size = _fitting(reader, order, cited, allowance, budget // 2)
        except UserError:
            damaged.append(step)
            continue
        groups, total = [kept[name] for name in members if name in kept], len(members)
        budget -= size
        if groups:
            steps.append({"step": step, "held_out": held_out, "groups": groups, "of": total})
    steps.sort(key=lambda entry: (entry["held_out"], entry["step"]))
    return {"steps": steps, "left_out": _left_out(steps, len(counts), everything, damaged)}


def _affordable(folder: Path, counts: dict[StepFile, int], budget: int) -> int:
    """Estimate from the first step's size how many whole steps fit in the budget."""
    with suppress(StopIteration, UserError):  # There may be no step, or the first may be damaged.
        held_out, step = next(iter(counts))
        with trajectories.open_step(folder, step, held_out) as reader:
            lengths = reader.lengths()
        fitting = budget // (TOKEN_BYTES * lengths.sum() + 400 * len(lengths) + 1)
        return int(np.clip(fitting, LEAST_STEPS, MOST_STEPS))
    return LEAST_STEPS


def _spread(files: list[StepFile], wanted: Sequence[int], count: int) -> list[StepFile]:
    """Pick evenly spaced steps. The newest goes first, so that it shows even if it is large."""
    chosen = set(files) if len(files) <= count else {f for f in files if f[1] in wanted[:12]}
    for held_out, share in ((False, count - count // 6), (True, count // 6)):
        if own := [file for file in files if file[0] == held_out]:
            chosen |= {own[round(at)] for at in np.linspace(0, len(own) - 1, share)}
    return sorted(chosen, key=lambda file: (file[0], -file[1]))


def _members(table: pa.Table) -> Members:
    members: Members = {}
    for index, name in enumerate(table["group_id"].to_pylist()):
        members.setdefault(name, []).append(index)
    return members


def _preferred(
    table: pa.Table, members: Members, cited: Collection[str], ids: Collection[str], others: bool
) -> Members:
    """The cited groups, those of these instance ids, and then any others, unusual ones first."""
    brief = table.to_pylist()
    seen: Counter[Any] = Counter()
    rank = {}
    for name, indices in members.items():
        rows = [brief[index] for index in indices]
        odd = any(row["error"] or row["finish_reason"] != "stop" for row in rows)
        kind = rows[0]["category"], odd, frozenset(row["correct"] for row in rows)
        seen[kind] += 1
        followed = rows[0]["instance_id"] in ids
        if others or followed or name in cited:
            rank[name] = name not in cited, not followed, seen[kind], not odd
    return {name: members[name] for name in sorted(rank, key=rank.__getitem__)}


def _fitting(
    reader: trajectories.StepReader,
    order: Members,
    cited: Collection[str],
    allowance: int,
    most: int,
) -> tuple[dict[str, Any], int]:
    """The groups that fit, and their bytes. The first and the cited ones may take up to `most`."""
    kept: dict[str, Any] = {}
    used, lengths, longest = 0, reader.lengths(), math.inf
    for name, indices in order.items():
        room = (allowance if kept and name not in cited else max(allowance, most)) - used
        tokens = lengths[indices].sum()
        if tokens <= min(longest, room / LEAST_TOKEN_BYTES):
            group = _group(reader.rows(_COLUMNS, indices))
            size = len(json.dumps(group, ensure_ascii=False).replace("<", "\\u003c").encode())
            if size <= room:
                kept[name], used, longest = group, used + size, math.inf
                continue
            # A long group is slow to try, so the next must be short enough to have a chance.
            longest = max(tokens * min(room / size, 0.9), QUICK_TOKENS)
        if kept:
            break
    return kept, used


def _group(rows: Iterator[dict[str, Any]]) -> dict[str, Any]:
    first = next(rows)
    shared = {name: first[name] and printable(first[name]) for name in _TEXTS}
    episodes = groupby(chain([first], rows), key=lambda row: row["repetition_id"])
    samples = [_sample(list(segments), first["prompt"]) for _, segments in episodes]
    return shared | {"discarded": first["discarded"], "samples": samples}


def _sample(segments: list[dict[str, Any]], shared_prompt: str) -> dict[str, Any]:
    """An episode, with its segments' tokens one after another. The page orders them by turn."""

    def joined(name: str) -> list[Any]:
        return list(chain.from_iterable(segment.get(name) or () for segment in segments))

    row, *later = segments
    runs = groupby(zip(joined("turn"), joined("loss_mask"), strict=True))
    shades: dict[str, Any] = {"entropy": joined("entropy"), "gap": joined("teacher_gap")}
    if row["rollout_logprobs"] and row["old_logprobs"]:
        shades["mismatch"] = np.subtract(joined("old_logprobs"), joined("rollout_logprobs"))
    found = {name: row[name] for name in _OWN} | {name: _finite(row[name]) for name in _NUMBERS}
    if parts := row.get("reward_parts"):
        found["parts"] = [[printable(name), _finite(score)] for name, score in parts]
    found |= {name: printable(row[name]) for name in _OWN_TEXTS if row[name]}
    if row["prompt"] != shared_prompt:  # An environment may open each episode differently.
        found["prompt"] = printable(row["prompt"])
    if later:  # the turn with which each begins, and its prompt
        found["segments"] = [[own["turn"][0], printable(own["prompt"])] for own in later]
    return found | {
        "tokens": [token for segment in segments for token in _tokens(segment)],
        "turns": [[turn, own, len(list(run))] for (turn, own), run in runs],
        "shades": {name: packed(values, "<f2") for name, values in shades.items() if len(values)},
    }


def _tokens(row: dict[str, Any]) -> list[str]:
    """Split the text here, because the offsets count characters and JavaScript UTF-16 units."""
    text, offsets = row["response"], row["text_offsets"]
    return [_token(text[a:b]) for a, b in pairwise([0, *offsets[1:], len(text)])]


def _finite(number: float | None) -> float | None:
    """JSON has no NaN or infinity, and one of them would keep the whole page from loading."""
    return number if number is not None and math.isfinite(number) else None


def _left_out(steps: list[dict[str, Any]], files: int, everything: int, damaged: list[int]) -> str:
    shown = sum(len(group["samples"]) for step in steps for group in step["groups"])
    said = f"All {shown:,} trajectories are here." if shown else "There are no trajectories."
    if shown < everything:
        said = (
            f"{shown:,} of {everything:,} trajectories are here, from {len(steps)} of {files:,} "
            "steps and validations. The list of steps says how many of each one's groups are "
            "here. `glassloop show RUN_DIR --step N` prints all of a step."
        )
    if damaged:
        said += f" Left out as unreadable: step {', '.join(map(str, sorted(set(damaged))[:20]))}."
    return said
