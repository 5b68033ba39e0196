"""Metrics and trajectories as lines on the console."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from statistics import fmean
from typing import Any

from glassloop.console import Console
from glassloop.metrics.families.distillation import DIVERGENCE
from glassloop.metrics.logbook import MetricsRow
from glassloop.metrics.progress import headlines
from glassloop.metrics.validation import Validation
from glassloop.trajectory import Group

log = logging.getLogger(__name__)

_MISMATCH = "train_inference_mismatch/train_rollout_logprob_abs_diff"
# The parts of a step's line. Turns show only with an environment, and trouble only if there is any.
_STEP_LINE = {
    "reward/raw_reward": "reward {:.3f}",
    "rollout/sampled_raw_reward": "(all sampled {:.3f})",
    "optimization/loss": "loss {:+.3f}",
    "optimization/kl_loss": "kl {:.4f}",
    "gkd/loss": "divergence {:.4f}",
    "gkd/teacher_student_gap": "gap {:+.3f}",
    "optimization/entropy": "entropy {:.2f}",
    "optimization/grad_norm": "grad {:5.2f}",
    "response_stats/response_len": "length {:.1f}",
    _MISMATCH: "mismatch {:.0e}",
}
_SERVERS = {
    "train_inference_mismatch/sync_logprob_abs_diff": "mismatch {:.0e}",
    "rollout/staleness/mean": "staleness {:.1f}",
    "perf/trainer_wait_frac": "waited {:.0%}",
}
PARTS = "reward_parts/"
_TURNS = {
    "response_stats/num_turns": "turns {:.2f}",
    "response_stats/num_segments": "segments {:.2f}",
}
_TROUBLE = {
    "reward/errors": "{:.0f} reward errors",
    "reward/timeouts": "{:.0f} reward timeouts",
    "rollout/tool_errors": "{:.0f} tool errors",
    "rollout/tool_timeouts": "{:.0f} tool timeouts",
    "optimization/skipped_updates": "{:.0f} skipped: no gradient",
}


class StepPrinter:
    """Prints one line for each step, with an estimate of the time left."""

    def __init__(self, console: Console, steps: int) -> None:
        self._console, self._steps = console, steps
        self._ends: deque[float] = deque(maxlen=51)  # when each of the last steps ended

    def show(self, row: MetricsRow, groups: list[Group], ended: float, seconds: float) -> None:
        step, steps, ends = int(row["step"]), self._steps, self._ends
        ends.append(ended)
        # The time from one step's end to the next includes any validation and saving.
        pace = (ended - ends[0]) / (len(ends) - 1) if len(ends) > 1 else seconds
        minutes, rest = divmod(round(pace * (steps - step)), 60)
        left = f"{minutes // 60}:{minutes % 60:02}:{rest:02} left".removeprefix("0:")
        has_env = any(t.exchange for group in groups for t in group.trajectories)
        forms = _STEP_LINE | _TURNS if has_env else _STEP_LINE
        if "perf/live_servers" in row:  # Staleness is then most of the batch's own mismatch.
            forms = {key: form for key, form in forms.items() if key != _MISMATCH} | _SERVERS
        parts = [f"step {step:{len(str(steps))}}/{steps}"]
        parts += [form.format(row[key]) for key, form in forms.items() if key in row]
        if scores := [(key[len(PARTS) :], row[key]) for key in row if key.startswith(PARTS)]:
            parts.insert(2, _parts(scores))
        trouble = [form.format(row[key]) for key, form in _TROUBLE.items() if row.get(key)]
        log.info("  ".join([*parts, f"{seconds:.1f}s", left, *trouble]))
        self._console.progress(step, steps, left)


def format_validation(step: int, found: Validation) -> str:
    parts = [
        f"{key.removeprefix('val-core/')} {value:.{4 if key.endswith(DIVERGENCE.name) else 3}f}"
        for key, value in headlines(found.metrics).items()
    ]
    if found.unscored:
        parts.append(f"({found.unscored} samples got no score and are left out)")
    return f"validation at step {step}:  {'  '.join(parts)}"


def format_groups(rows: Iterable[Mapping[str, Any]]) -> str:
    return "\n".join(format_each_group(rows))


def format_each_group(rows: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """Each group's prompt, then its samples. A bar starts each line from the data or the model."""
    before = None
    for _, members in groupby(rows, key=lambda row: row["group_id"]):
        group = list(members)
        first = group[0]
        names = ("step", "instance_id", "source", "category")
        label = "  ".join(f"{name} {first[name]!r}" for name in names if first[name] is not None)
        lines = [""] if before else []
        lines.append(label + ("  (discarded)" if first["discarded"] else ""))
        task = _quoted("prompt", first["prompt"]) + _quoted("answer", first["answer"])
        # One instance's groups at many steps are easier to compare without the prompt between them.
        if (first["instance_id"], task) != before:
            lines += task
        before = first["instance_id"], task
        for _, episode in groupby(group, key=lambda row: row["repetition_id"]):
            segments = list(episode)
            row = segments[0]
            reward = "none" if row["reward"] is None else f"{row['reward']:g}"
            if scores := row.get("reward_parts"):
                reward += f" {_parts(scores)}"
            verdict = {True: "correct", False: "incorrect", None: "not judged"}[row["correct"]]
            title = (
                f"repetition {row['repetition_id']}  reward {reward}  "
                f"advantage {row['advantage']:+.2f}  {verdict}  {row['finish_reason']}"
            )
            if len(segments) == 1 and row["prompt"] == first["prompt"]:
                lines += _quoted(title, row["response"])
            else:
                lines += [f"  {title}", *_conversation(segments, first["prompt"])]
            lines += _quoted("feedback", row["feedback"]) + _quoted("error", row["error"])
        yield "\n".join(lines)


def _conversation(segments: list[Mapping[str, Any]], shown: str) -> list[str]:
    """An episode's segments in the order that they began, each with any prompt of its own."""
    lines = []
    for row in segments:
        label = f"segment {row['segment']} " if len(segments) > 1 else ""
        if row["segment"] or row["prompt"] != shown:
            lines += _quoted(f"{label}prompt", row["prompt"])
        lines += _quoted(f"{label}response", row["response"])
    return [f"  {line}" for line in lines]


def format_history(rows: Iterable[Mapping[str, Any]]) -> str:
    """One line for each step of an instance. Sources may share an id, so each has its own lines."""
    lines = []
    ordered = sorted(rows, key=lambda row: (row["source"], row["step"]))
    for source, own in groupby(ordered, key=lambda row: row["source"]):
        lines.append(f"instance_id {ordered[0]['instance_id']!r}  source {source!r}  over time")
        for step, members in groupby(own, key=lambda row: row["step"]):
            samples = [row for row in members if not row["segment"]]
            verdicts = [row["correct"] for row in samples if row["correct"] is not None]
            rewards = [row["reward"] for row in samples if row["reward"] is not None]
            said = f"{sum(verdicts)} of {len(verdicts)} correct" if verdicts else "not judged"
            mean = f"  mean reward {fmean(rewards):.3g}" if rewards else ""
            lines.append(f"  step {step}  {said}{mean}")
    return "\n".join(lines)


def _parts(scores: Iterable[tuple[str, float]]) -> str:
    return f"({', '.join(f'{name} {score:.2f}' for name, score in scores)})"


def _quoted(title: str, text: str | None) -> list[str]:
    return [] if text is None else [f"  {title}", *(f"    | {line}" for line in text.splitlines())]
