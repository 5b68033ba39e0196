"""Decides which chart each key is drawn on. All of a metric's splits share one chart."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from glassloop.metrics.custom import SECTION
from glassloop.metrics.families import distillation, mismatch, policy, responses, rewards, speed
from glassloop.metrics.splits import TEACHER, THIRDS, TURNS, Split
from glassloop.metrics.validation import STATISTICS
from glassloop.text import printable

SECTIONS = {
    "Policy": policy.METRICS,
    "Reward": rewards.METRICS + responses.METRICS,
    "Mismatch": mismatch.METRICS,
    "Distillation": distillation.METRICS,
    "Validation": [],
    "Time": speed.METRICS,
    "Other": [],
}
# The charts that start open, each with its first split. The last three have no `Metric`.
_OPEN = {m.name: m.chart for metrics in SECTIONS.values() for m in metrics if m.chart}
_OPEN |= {"val/acc/mean": "category", "val/gkd/loss": "whole", "timing_s": "phase"}
_KINDS = {"correct": "correctness", "incorrect": "correctness"}
_KINDS |= dict.fromkeys(THIRDS, "position") | dict.fromkeys(TURNS, "turn")
_PHASES = {f"timing_s/{phase}": phase for phase in speed.PHASES}
_VALIDATION = re.compile(r"val-(?:core|aux)/(.+?)/([^/]+/(\w+)@\d+(?:/mean|/std)?|[a-z]+)")
_VALIDATION_GAP = re.compile(r"val-(?:core|aux)/(.+?)/(gkd/.+)")
_SOURCE = re.compile(r"val-core/(.+)/(?:acc/mean@|gkd).*")
_CATEGORY = re.compile(r"(?:reward|val-aux/.+)/([^/]+)/(?:count_frac|prompts)")
# For each declared name: its section, its meaning, and whether it has splits.
_DECLARED = {
    name: (section, m.meaning + (m.healthy and f" Healthy: {m.healthy}"), m.split is not Split.NONE)
    for section, metrics in SECTIONS.items()
    for m in metrics
    for name in (m.name, *m.aliases)
}
_CUSTOM = "Other", "A metric of your own, from `metrics.custom`.", True


def lay_out(keys: Iterable[str]) -> list[dict[str, Any]]:
    """The charts for these keys. Each of a chart's `lines` has a key, a label and a split."""
    keys = list(keys)
    sources = {match[1] for key in keys if (match := _SOURCE.fullmatch(key))}
    categories = {match[1] for key in keys if (match := _CATEGORY.fullmatch(key))}
    charts: dict[str, dict[str, Any]] = {}
    for key in keys:
        name, section, meaning, label, split = _place(key, sources, categories)
        opened = _OPEN.get(re.sub(r"@\d+$", "", name), "")
        about = {"name": printable(name), "section": section, "meaning": meaning}
        start = {"open": bool(opened), "split": "" if opened == "whole" else opened}
        chart = charts.setdefault(name, {**about, **start, "lines": []})
        chart["lines"].append({"key": key, "label": printable(label), "split": split})
    order = {name: number for number, name in enumerate([*_OPEN, *_DECLARED])}
    names = sorted(charts, key=lambda n: (not charts[n]["open"], order.get(n, len(order)), n))
    return [charts[name] | {"id": f"chart-{number}"} for number, name in enumerate(names)]


def _place(key: str, sources: set[str], categories: set[str]) -> tuple[str, str, str, str, str]:
    """Parse a key into its chart's name, section and meaning, and its line's label and split."""
    if match := _VALIDATION_GAP.fullmatch(key):
        name, _, meaning, label, split = _place(match[2], sources, categories)
        return f"val/{name}", "Validation", meaning, f"{match[1]} {label}".strip(), split
    if match := _VALIDATION.fullmatch(key):
        subset, name, statistic = match.groups()
        if subset == "num_turns":
            return f"val/num_turns/{name}", "Validation", _DECLARED["num_turns/mean"][1], "", ""
        split = "category" if subset not in sources and subset.rpartition("/")[0] in sources else ""
        meaning = f"On held-out prompts: {STATISTICS.get(statistic or name, '')}"
        return f"val/{name}", "Validation", meaning, unquote(subset), split
    if phase := _PHASES.get(key):
        meaning = "Seconds in each phase, which lasts as long as its slowest rank takes."
        return "timing_s", "Time", meaning, phase, "" if phase == "step" else "phase"
    first, *parts = key.split("/")
    for size in range(len(parts) or 1):
        name = "/".join([first, *parts[size:]])
        own = first == SECTION and size == len(parts) - 1
        if (found := _CUSTOM if own else _DECLARED.get(name)) and (not size or found[2]):
            split = " and ".join(_kind(part, categories) for part in parts[:size])
            return name, *found[:2], ", ".join(map(unquote, parts[:size])), split
    stems = (name for name in _DECLARED if "<" in name and key.startswith(name.partition("<")[0]))
    section, meaning, _ = _DECLARED.get(next(stems, ""), ("Other", "", False))
    return key, section, meaning, "", ""


def _kind(part: str, categories: set[str]) -> str:
    """The kind of split that this part of a key stands for."""
    if unquote(part).startswith(TEACHER) and part not in categories:
        return "teacher"
    return _KINDS.get(part, "category")
