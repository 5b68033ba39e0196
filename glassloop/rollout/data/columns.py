"""Which column holds what. In each list of names, the earlier one wins."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

PROMPT = ("prompt", "messages", "question", "problem", "query", "instruction", "input")
# Beside a bare answer, `solution` is the worked text; alone, it is TRL's gold answer.
ANSWER = (
    "reward_model.ground_truth", "answer", "ground_truth", "final_answer", "expected_answer",
    "gold", "label", "target", "solution",
)  # fmt: skip
COMPLETION = ("completion",)
CATEGORY = ("category", "type", "subject", "domain", "problem_type")
SYSTEM = ("system", "system_prompt")
SOURCE = ("data_source", "dataset", "metadata.source_name")
ID = ("instance_id", "id", "unique_id", "uid", "idx", "index", "extra_info.index", "metadata.id")

_ABSENT = object()


def in_metadata(names: Iterable[str]) -> list[str]:
    """Each name as a column, then as a field of slime's and verl's metadata."""
    return [parent + name for name in names for parent in ("", "metadata.", "extra_info.")]


class Column:
    """The first of some names that a row has. Case is ignored, and dots reach nested fields."""

    def __init__(
        self,
        names: Iterable[str],
        rows: Iterable[dict[str, Any]],
        fields: Mapping[str, set[str]] | None = None,
    ) -> None:
        """`fields` are the rows' columns with their objects' keys: no other name costs a pass."""
        if fields is not None:
            paths = [*fields, *(f"{head}.{field}" for head in fields for field in fields[head])]
            known = {str(path).lower() for path in paths}
            names = [n for n in names if known & {n.lower(), ".".join(n.lower().split(".")[:2])}]
        self.names = [n for n in names if any(not is_blank(_find(row, n)) for row in rows)]

    def __call__(self, row: dict[str, Any]) -> Any:
        """The row's value, or None. A blank cell never falls through to another column."""
        for name in self.names:
            if (value := _find(row, name)) is not _ABSENT:
                return None if is_blank(value) else value
        return None


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    # pandas writes a missing value as NaN.
    return value is None or value is _ABSENT or (isinstance(value, float) and math.isnan(value))


def from_cell(value: Any) -> Any:
    """The list or object that a text spells in JSON, or as pandas does; else the value itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        if re.match(r"\[?\{'\w+': ", value):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return ast.literal_eval(value)
    return value


def _find(fields: Any, name: str) -> Any:
    if not isinstance(fields, dict):
        return _ABSENT
    if name in fields:
        return fields[name]
    head, dot, rest = name.partition(".")
    if dot and isinstance(inner := fields.get(head), dict) and rest in inner:  # the quick way
        return inner[rest]
    for key, value in fields.items():
        if str(key).lower() == name.lower():
            return value
    return _find(from_cell(_find(fields, head)), rest) if dot else _ABSENT
