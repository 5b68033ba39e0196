"""Finds the fields of a data row. In each list of column names below, the earlier name wins."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

DataRow = dict[str, Any]  # one record of a data set, by column name

PROMPT = (
    "prompt", "messages", "question.stem", "question", "problem", "query", "instruction", "input",
)  # fmt: skip
# `solution` comes last: it is TRL's gold answer, but a worked solution where there is an `answer`.
ANSWER = (
    "reward_model.ground_truth", "answer", "ground_truth", "final_answer", "expected_answer",
    "gold", "label", "target", "solution", "answerKey", "correct",
)  # fmt: skip
COMPLETION = ("completion",)
CATEGORY = ("category", "type", "subject", "domain", "problem_type")
SYSTEM = ("system", "system_prompt")
SOURCE = ("data_source", "dataset", "metadata.source_name")
ID = ("instance_id", "id", "unique_id", "uid", "idx", "index", "extra_info.index", "metadata.id")
TOOLS = ("tools", "metadata.tools", "extra_info.tools")
TEMPLATE_ARGS = (
    "chat_template_kwargs", "metadata.chat_template_kwargs", "extra_info.chat_template_kwargs",
)  # fmt: skip

_ABSENT = object()
_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
# numpy writes a list of texts with no commas, which Python would read as a single text.
_NUMPY_LIST = re.compile(rf"\[{_QUOTED}(?:\s+{_QUOTED})++\]")
_NUMPY_ARRAY = re.compile(rf"array\((\[(?:{_QUOTED},?\s*)*+\]),\s*dtype=object\)")


def in_metadata(names: Iterable[str]) -> list[str]:
    """Each name as a column, and then as a field of the metadata that slime and verl keep."""
    return [parent + name for name in names for parent in ("", "metadata.", "extra_info.")]


class Column:
    """Reads from each row the first of several names that it has, with `find_field`."""

    def __init__(
        self,
        names: Iterable[str],
        rows: Iterable[DataRow],
        fields: Mapping[str, set[str]] | None = None,
    ) -> None:
        """`fields` is `PackedRows.columns`. It saves a pass over the rows for each absent name."""
        if fields is not None:
            paths = [*fields, *(f"{head}.{field}" for head in fields for field in fields[head])]
            known = {str(path).lower() for path in paths}
            names = [n for n in names if known & {n.lower(), ".".join(n.lower().split(".")[:2])}]
        self.names = [n for n in names if any(not is_blank(find_field(row, n)) for row in rows)]

    def __call__(self, row: DataRow) -> Any:
        """The row's value, or None. A blank cell never falls through to another column."""
        for name in self.names:
            if (value := find_field(row, name, _ABSENT)) is not _ABSENT:
                return None if is_blank(value) else value
        return None


def find_field(row: Any, name: str, default: Any = None) -> Any:
    """A row's field, ignoring case. A dot reaches a nested field, also in a cell of JSON text."""
    if not isinstance(row, dict):
        return default
    if name in row:
        return row[name]
    head, dot, rest = name.partition(".")
    if dot and isinstance(inner := row.get(head), dict) and rest in inner:  # a shortcut for speed
        return inner[rest]
    for key, value in row.items():
        if str(key).lower() == name.lower():
            return value
    return find_field(from_cell(find_field(row, head)), rest, default) if dot else default


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    # pandas writes a missing value as NaN.
    return value is None or (isinstance(value, float) and math.isnan(value))


def from_cell(value: Any) -> Any:
    """Decode a cell that holds JSON, or a Python literal from pandas. Any other stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{", '"')):
        for decode in (json.loads, _literal):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return from_cell(decode(value))  # some data sets encode a cell twice
    return value


def _literal(text: str) -> Any:
    if _NUMPY_LIST.fullmatch(text):
        text = f"[{', '.join(re.findall(_QUOTED, text))}]"
    return ast.literal_eval(_NUMPY_ARRAY.sub(r"\1", text))
