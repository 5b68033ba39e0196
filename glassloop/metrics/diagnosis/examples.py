"""Picks the stored trajectories that show a finding best."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from glassloop.errors import UserError
from glassloop.metrics.diagnosis.custom import FINDINGS
from glassloop.metrics.diagnosis.finding import Example, Finding

SHOWN = 3
Row = dict[str, Any]


def _length(row: Row) -> int:
    return len(row["response"] or "")


def _entropy(row: Row) -> float:
    return float(sum(row["entropy"]) / len(row["entropy"])) if row["entropy"] else 0.0


def _gap(row: Row) -> float:
    pairs = zip(row["rollout_logprobs"] or (), row["old_logprobs"] or (), strict=False)
    return float(max((abs(a - b) for a, b in pairs if a is not None and b is not None), default=0))


def _repeats(row: Row) -> float:
    words = (row["response"] or "").split()
    return len(words) / max(len(set(words)), 1)


# For each rule: how well a trajectory shows the fault (None if not at all), and the further columns
# that this reads.
_RANKS: dict[str, tuple[Callable[[Row], float | None], list[str]]] = {
    "no_signal": (lambda row: None if row["advantage"] else 0, []),
    "group_of_one": (lambda row: 0, []),
    "not_learning": (lambda row: None if row["score"] is None else -row["score"], []),
    "dead_reward": (lambda row: row["score"], []),
    "reward_errors": (lambda row: 0 if row["error"] or row["score"] is None else None, []),
    "reward_hacking": (lambda row: None if row["correct"] else row["score"], []),
    "truncation": (lambda row: 0 if row["finish_reason"] == "length" else None, []),
    "repetition": (_repeats, []),
    "length_bias": (_length, []),
    "straggler": (_length, []),
    "length_collapse": (lambda row: -_length(row), []),
    "entropy_collapse": (lambda row: -_entropy(row), ["entropy"]),
    "entropy_explosion": (_entropy, ["entropy"]),
    "kl_blowup": (_entropy, ["entropy"]),
    "instability": (lambda row: None if row["score"] is None else -row["score"], []),
    "mismatch": (_gap, ["rollout_logprobs", "old_logprobs"]),
    "category_regression": (lambda row: None if row["correct"] else 0, []),
}
_IDS = ["step", "instance_id", "group_id", "repetition_id"]
_COLUMNS = [
    *_IDS,
    "category",
    "response",
    "finish_reason",
    "score",
    "correct",
    "advantage",
    "error",
]


def examples_of(finding: Finding, folder: Path) -> tuple[Example, ...]:
    """A few trajectories of the step at which it was seen, each of another prompt."""
    if finding.rule not in _RANKS:
        return ()
    if (saved := _saved(finding, folder)) is not None:
        return saved
    if not (folder / "trajectories").is_dir():
        return ()
    from glassloop.metrics import trajectories  # It needs pyarrow, which is slow to import.

    rank, columns = _RANKS[finding.rule]
    rows = trajectories.read_rows(folder, finding.step, False, _COLUMNS + columns)
    if finding.rule == "category_regression":
        rows = (row for row in rows if row["category"] == finding.subject)
    try:
        ranked = [
            (value, Example(*(row[name] for name in _IDS)))
            for row in rows
            if (value := rank(row)) is not None
        ]
    except UserError:  # The step's trajectories are gone, and the finding stands without them.
        return ()
    best: dict[str, Example] = {}
    for _, example in sorted(ranked, key=lambda pair: -pair[0]):
        best.setdefault(example.group_id, example)
    return tuple(best.values())[:SHOWN]


def _saved(finding: Finding, folder: Path) -> tuple[Example, ...] | None:
    """The examples that training chose for this finding, if findings.json has them."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        for saved in json.loads((folder / FINDINGS).read_text())["findings"]:
            if all(saved[name] == getattr(finding, name) for name in ("rule", "subject", "kind")):
                found = tuple(Example(**example) for example in saved["examples"])
                if found and found[0].step == finding.step:
                    return found
    return None
