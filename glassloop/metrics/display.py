"""Metrics and trajectories as lines for a person."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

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
    "train_inference_mismatch/train_rollout_logprob_abs_diff": "mismatch {:.0e}",
    "timing_s/step": "{:.1f}s",
}
_IF_ANY = {
    "reward/errors": "{:.0f} reward errors",
    "reward/timeouts": "{:.0f} reward timeouts",
    "rollout/tool_errors": "{:.0f} tool errors",
    "rollout/tool_timeouts": "{:.0f} tool timeouts",
    "optimization/skipped_updates": "{:.0f} skipped: no gradient",
}


def format_step(row: Mapping[str, float], steps: int, left: str) -> str:
    parts = [form.format(row[key]) for key, form in _STEP_LINE.items() if key in row]
    if "rollout/tool_errors" in row and "response_stats/num_turns" in row:
        parts.insert(-1, f"turns {row['response_stats/num_turns']:.2f}")
    notes = [form.format(row[key]) for key, form in _IF_ANY.items() if row.get(key)]
    return "  ".join([f"step {row['step']:{len(str(steps))}}/{steps}", *parts, left, *notes])


def format_validation(row: Mapping[str, float]) -> str:
    parts = [
        f"{key.removeprefix('val-core/')} {number:.{4 if key.endswith('/loss') else 3}f}"
        for key, number in row.items()
        if key.startswith("val-core/") and not key.endswith("/std")
    ]
    failures = ("/errors", "/timeouts", "/unjudged")
    if unscored := sum(count for key, count in row.items() if key.endswith(failures)):
        parts.append(f"({unscored:.0f} samples got no score and are left out)")
    return f"validation at step {row['step']}:  {'  '.join(parts)}"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}".removeprefix("0:")


def format_groups(rows: Iterable[Mapping[str, Any]]) -> str:
    """Each group's prompt, then its repetitions. Every line of data is quoted with a bar."""
    lines = []
    for _, members in groupby(rows, key=lambda row: row["group_id"]):
        group = list(members)
        first = group[0]
        names = ("step", "instance_id", "source", "category")
        label = "  ".join(f"{name} {first[name]!r}" for name in names if first[name] is not None)
        lines += ["", label + ("  (discarded)" if first["discarded"] else "")]
        lines += _quoted("prompt", first["prompt"]) + _quoted("answer", first["answer"])
        for row in group:
            reward = "none" if row["reward"] is None else f"{row['reward']:g}"
            verdict = {True: "correct", False: "incorrect", None: "not judged"}[row["correct"]]
            title = (
                f"repetition {row['repetition_id']}  reward {reward}  "
                f"advantage {row['advantage']:+.2f}  {verdict}  {row['finish_reason']}"
            )
            lines += _quoted(title, row["response"])
            lines += _quoted("feedback", row["feedback"]) + _quoted("error", row["error"])
    return "\n".join(lines[1:])


def _quoted(title: str, text: str | None) -> list[str]:
    return [] if text is None else [f"  {title}", *(f"    | {line}" for line in text.splitlines())]
