"""Which chart each key is drawn on: a metric's splits share one."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from glassloop.metrics import validation
from glassloop.metrics.custom import SECTION
from glassloop.metrics.families import distillation, mismatch, policy, responses, rewards, speed
from glassloop.metrics.splits import THIRDS, TURNS, Split
from glassloop.text import printable

_FAMILIES = {
    "Policy": [policy],
    "Reward": [rewards, responses],
    "Mismatch": [mismatch],
    "Distillation": [distillation],
    "Validation": [],
    "Time": [speed],
    "Other": [],
}
SECTIONS = list(_FAMILIES)
# The charts that start open, and the split that each starts with.
_OPEN = {
    "optimization/entropy": "",
    "optimization/grad_norm": "",
    "policy_shift/update_kl": "",
    "grpo_loss/kl_divergence_mean": "",
    "reward/raw_reward": "category",
    "reward/signal_group_frac": "",
    "response_stats/response_len": "correctness",
    "response_stats/truncated_frac": "",
    "train_inference_mismatch/train_rollout_logprob_abs_diff": "position",
    "rollout_corr/k3_kl": "",
    "gkd/loss": "turn",
    "gkd/teacher_student_gap": "turn",
    "gkd/topk_overlap": "",
    "self_distillation/reprompt_sample_fraction": "",
    "val/acc/mean": "category",
    "val/gkd/loss": "",
    "timing_s": "phase",
    "perf/throughput": "",
}
_PARTS = {"correct": "correctness", "incorrect": "correctness"}
_PARTS |= dict.fromkeys(THIRDS, "position") | dict.fromkeys(TURNS, "turn")
_VALIDATION = re.compile(r"val-(?:core|aux)/(.+?)/([^/]+/\w+@\d+(?:/mean|/std)?|[a-z]+)")
_VALIDATION_GAP = re.compile(r"val-(?:core|aux)/(.+?)/(gkd/.+)")


def _declared() -> dict[str, tuple[str, str, bool]]:
    """Each name's section, meaning and whether it has splits, in the order of the declarations."""
    found = {}
    for section, families in _FAMILIES.items():
        before = ""
        for metric in (metric for family in families for metric in family.METRICS):
            meaning = f"{metric.meaning} Healthy: {metric.healthy}".removesuffix(" Healthy: ")
            if re.search(
                r"\b([Tt]he same|likewise|those|Its|Their|none is|that cannot)\b", meaning
            ):
                meaning += before  # it leans on the entry above it
            else:
                before = f" (Compare `{metric.name}`: {metric.meaning})"
            for name in (metric.name, *metric.aliases):
                found[name] = section, meaning, metric.split is not Split.NONE
    return found


_DECLARED = _declared()
_CUSTOM = "Other", "One of `metrics.custom`.", True


def lay_out(keys: Iterable[str]) -> list[dict[str, Any]]:
    """The charts. Each has `lines`: a key, its label, and the split that it belongs to."""
    keys = list(keys)
    sources = {m[1] for key in keys if (m := re.fullmatch(r"val-core/(.+)/(acc/mean@|gkd).*", key))}
    charts: dict[str, dict[str, Any]] = {}
    for key in keys:
        name, section, meaning, label, split = _place(key, sources)
        opened = _OPEN.get(re.sub(r"@\d+$", "", name))
        new = {"name": printable(name), "section": section, "meaning": meaning}
        chart = charts.setdefault(
            name, {**new, "lines": [], "open": opened is not None, "split": opened or ""}
        )
        chart["lines"].append({"key": key, "label": printable(label), "split": split})
    order = {name: number for number, name in enumerate([*_OPEN, *_DECLARED])}
    names = sorted(charts, key=lambda n: (not charts[n]["open"], order.get(n, len(order)), n))
    return [charts[name] | {"id": f"chart-{number}"} for number, name in enumerate(names)]


def _place(key: str, sources: set[str]) -> tuple[str, str, str, str, str]:
    """The chart's name, section and meaning, and the line's label and split."""
    if match := _VALIDATION_GAP.fullmatch(key):
        name, _, meaning, label, split = _place(match[2], sources)
        return f"val/{name}", "Validation", meaning, f"{match[1]} {label}".strip(), split
    if match := _VALIDATION.fullmatch(key):
        subset, name = match.groups()
        if subset == "num_turns":
            return f"val/num_turns/{name}", "Validation", _DECLARED["num_turns/mean"][1], "", ""
        split = "category" if subset not in sources and subset.rpartition("/")[0] in sources else ""
        return f"val/{name}", "Validation", _validation_meaning(name), unquote(subset), split
    if key in _DECLARED and re.fullmatch(r"timing_s/\w+", key):
        phase = key.removeprefix("timing_s/")
        meaning = "Seconds in each phase, which lasts as long as its slowest rank takes."
        return "timing_s", "Time", meaning, phase, "" if phase == "step" else "phase"
    first, *parts = key.split("/")
    for size in range(len(parts) or 1):
        name = "/".join([first, *parts[size:]])
        own = first == SECTION and size == len(parts) - 1
        if (found := _CUSTOM if own else _DECLARED.get(name)) and (not size or found[2]):
            kinds = " and ".join(_PARTS.get(part, "category") for part in parts[:size])
            return name, *found[:2], ", ".join(map(unquote, parts[:size])), kinds
    stems = (name for name in _DECLARED if "<" in name and key.startswith(name.partition("<")[0]))
    section, meaning, _ = _DECLARED.get(next(stems, ""), ("Other", "", False))
    return key, section, meaning, "", ""


def _validation_meaning(name: str) -> str:
    word = re.sub(r"^[^/]+/|@.*", "", name)
    entries = (text for key, text in validation.KEYS.items() if re.search(rf"[/{{,]{word}\b", key))
    text = next(entries, "") if word.isalpha() else ""
    draws = " k is the number of draws from a prompt's samples." * (word in ("worst", "maj"))
    return f"On held-out prompts: {text}{draws}"
