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

THRESHOLD = 0.5  # the lowest correct score, unless the config sets another


def binary_result(right: bool, pred: str | None) -> dict[str, Any]:
    """The dict that a built-in reward returns. `pred` is None if the response has no answer."""
    return {"reward": float(right), "pred": pred, "incorrect_format": float(pred is None)}


def to_grade(returned: Any) -> Grade:
    """A reward's return value as a Grade. `correct` stays None unless the reward gave it."""
    fields = dict(returned) if isinstance(returned, Mapping) else {"reward": returned}
    if "reward" not in fields:
        return Grade(error=f"returned a dict without the key 'reward': {reprlib.repr(returned)}")
    reward, correct = fields.pop("reward"), fields.pop("correct", None)
    score = finite(reward)
    if score is None and reward is not None:
        return Grade(error=f"returned {reprlib.repr(reward)}, which is not a finite number")
    if correct is not None and finite(correct) is None:
        return Grade(error=f"returned correct={reprlib.repr(correct)}, which is not a bool")
    pred, feedback = fields.pop("pred", None), fields.pop("feedback", None)
    return Grade(
        score=score,
        correct=None if correct is None or score is None else bool(correct),
        pred=None if pred is None else as_text(pred),
        feedback=None if feedback is None else as_text(feedback),
        extras={as_text(k): x for k, value in fields.items() if (x := finite(value)) is not None},
    )


def with_threshold(grade: Grade, threshold: float | None) -> Grade:
    if grade.score is None or grade.correct is not None:
        return grade
    return replace(grade, correct=grade.score >= (THRESHOLD if threshold is None else threshold))


def late(timeout_s: float) -> Grade:
    return Grade(error=f"timed out after {timeout_s:g} s", timed_out=True)


def describe_error(error: BaseException) -> str:
    """Says what a user's code raised, and in which file and line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(frame.filename)}, line {frame.lineno}"
    return as_text(redact(f"raised {type(error).__name__}: {error} ({place})"))


def finite(value: Any) -> float | None:
    try:
        # This reads numpy's and torch's scalars without importing either library.
        value = value.item() if hasattr(value, "item") else value
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
