"""What a demo prints of its run. Every figure is read back from the run's folder."""

import json
import re
from collections import Counter
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from statistics import fmean, pstdev

from glassloop.metrics import logbook
from glassloop.metrics.diagnosis.doctor import Doctor

GAP = "train_inference_mismatch/train_rollout_logprob_abs_diff"
TREND = "From the first three steps to the last three:\n"


def splits(folder: Path) -> str:
    rows = _rows(folder)
    keys = dict.fromkeys(key for row in rows for key in row)
    sections = Counter(key.partition("/")[0] for key in keys if "/" in key)
    largest = ", ".join(f"{name}/ {count}" for name, count in sections.most_common(6))
    categories = [m[1] for key in keys if (m := re.fullmatch(r"reward/([^/]+/)accuracy", key))]
    shown = "reward/raw_reward", "response_stats/response_len", "optimization/entropy"
    lines = [
        [split[:-1] or "all", *(_change(rows, key.replace("/", f"/{split}")) for key in shown)]
        for split in ["", *sorted(categories), "correct/", "incorrect/"]
    ]
    return (
        f"{sections.total()} keys in {len(sections)} sections. The largest: {largest}.\n"
        f"{TREND}{_table(['split', *shown], lines)}"
    )


def repetitions(folder: Path) -> str:
    from glassloop.metrics.display import format_groups
    from glassloop.metrics.trajectories import read_step

    by_group = groupby(read_step(folder, None, validation=False), lambda row: row["group_id"])
    groups = [list(members) for _, members in by_group]
    return format_groups(max(groups, key=lambda group: pstdev(r["reward"] or 0 for r in group)))


def penalty(held: Path, free: Path) -> str:
    keys = "grpo_loss/kl_divergence_mean", "grpo_loss/advantage_std", "reward/raw_reward"
    runs = _rows(held), _rows(free)
    lines = [[key, *(_change(rows, key) for rows in runs)] for key in keys]
    return TREND + _table(["key", "with the penalty", "without"], lines)


def gap(folder: Path) -> str:
    rows = _rows(folder)
    wanted = r"val-\w+/[^/]+/gkd/(turn_\d/)?(loss|teacher_student_gap|topk_overlap)"
    keys = [key for key in rows[0] if re.fullmatch(wanted, key)] or ["gkd/loss"]
    return _table(["key", "before and after"], [[key, _change(rows, key, 1)] for key in keys])


def verl_keys(folder: Path) -> str:
    rows = _rows(folder)
    logged = {re.sub(r"^(val-\w+)/(?!num_turns)[^/]+", r"\1/*", key) for row in rows for key in row}
    wanted = json.loads((files(__package__) / "verl_keys.json").read_text("utf-8"))
    missing = ", ".join(sorted(set(wanted) - logged)) or "none"
    keys = [key for key in wanted if key.startswith("self_distillation/")]
    return (
        f"A verl self-distillation run logs {len(wanted)} keys, and this run logs "
        f"{len(logged & set(wanted))} of them. Missing: {missing}.\n{TREND}"
        + _table(["key", "value"], [[key, _change(rows, key)] for key in keys])
    )


def drift(folder: Path) -> str:
    rows, keys = _rows(folder), (GAP, "training/rollout_probs_diff_mean")
    lines = [
        [f"{row['step']:.0f}", *(f"{row[key]:.2g}" for key in keys)] for row in rows if GAP in row
    ]
    found = [str(finding) for finding in Doctor().read(rows).findings if finding.rule == "mismatch"]
    table = _table(["step", *(key.partition("/")[2] for key in keys)], lines)
    return "\n".join([table, *(found or ["No mismatch was found."])])


def _rows(folder: Path) -> list[logbook.MetricsRow]:
    return list(logbook.read_rows(logbook.find_log(folder)))


def _change(rows: list[logbook.MetricsRow], key: str, steps: int = 3) -> str:
    values = [row[key] for row in rows if key in row]
    return f"{fmean(values[:steps]):.3g} to {fmean(values[-steps:]):.3g}" if values else "-"


def _table(header: list[str], lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in [header, *lines])
