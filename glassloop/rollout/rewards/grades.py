"""Turns what reward functions return, or raise, into a Grade."""

import math
import os
import reprlib
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from glassloop.credentials import redact
from glassloop.text import as_text
from glassloop.trajectory import Grade


def binary_result(right: bool, pred: str | None) -> dict[str, Any]:
    """The dict that a built-in reward returns. `pred` is None if the response has no answer."""
    return {"reward": float(right), "pred": pred, "incorrect_format": float(pred is None)}


def to_grade(returned: Any) -> Grade:
    """A reward's return value as a Grade. `correct` stays None unless the reward gave it."""
    fields = dict(returned) if isinstance(returned, Mapping) else {"reward": returned}
    if "reward" not in fields:
        return Grade(error=f"returned a dict without the key 'reward': {reprlib.repr(returned)}")
    reward, correct = fields.pop("reward"), fields.pop("correct", None)
    score = _finite(reward)
    if score is None and reward is not None:
        return Grade(error=f"returned {reprlib.repr(reward)}, which is not a finite number")
    if correct is not None and _finite(correct) is None:
        return Grade(error=f"returned correct={reprlib.repr(correct)}, which is not a bool")
    pred, feedback = fields.pop("pred", None), fields.pop("feedback", None)
    return Grade(
        score=score,
        correct=None if correct is None or score is None else bool(correct),
        pred=None if pred is None else as_text(pred),
        feedback=None if feedback is None else as_text(feedback),
        extras={as_text(k): x for k, value in fields.items() if (x := _finite(value)) is not None},
    )


def combine(parts: dict[str, Grade], weights: dict[str, float]) -> Grade:
    """The weighted sum of the parts' scores. For other fields, the largest weight comes first."""
    for name, part in parts.items():
        if part.error:
            return Grade(error=f"{name} {part.error}")
    ranked = [parts[name] for name in sorted(parts, key=lambda name: -weights[name])]
    scores = {name: part.score for name, part in parts.items() if part.score is not None}
    total = sum(weights[name] * score for name, score in scores.items())
    if not math.isfinite(total):
        return Grade(error=f"the weighted sum of {scores} is not finite")
    extras = {key: value for part in reversed(ranked) for key, value in part.extras.items()}
    short = [name.rpartition(":")[2] for name in parts]
    labels = dict(zip(parts, short if len(set(short)) == len(short) else parts, strict=True))
    if len(parts) > 1:
        extras |= {labels[name]: score for name, score in scores.items()}
    return Grade(
        score=total if scores else None,
        correct=next((part.correct for part in ranked if part.score is not None), None),
        pred=next((part.pred for part in ranked if part.pred is not None), None),
        feedback="\n".join(part.feedback for part in ranked if part.feedback) or None,
        timed_out=any(part.timed_out for part in ranked),
        extras=extras,
    )


def with_threshold(grade: Grade, threshold: float) -> Grade:
    if grade.score is None or grade.correct is not None:
        return grade
    return replace(grade, correct=grade.score >= threshold)


def describe_error(error: BaseException) -> str:
    """Says what a user's code raised, and in which file and line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(frame.filename)}, line {frame.lineno}"
    return as_text(redact(f"raised {type(error).__name__}: {error} ({place})"))


def _finite(value: Any) -> float | None:
    try:
        # This reads numpy's and torch's scalars without importing either library.
        value = value.item() if hasattr(value, "item") else value
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
