"""Fills in `data.prompt_format`. Unlike `str.format`, it leaves LaTeX and JSON as they are."""

import re
from collections.abc import Callable
from typing import Any

from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.data import options
from glassloop.rollout.data.columns import DataRow, find_field, is_blank
from glassloop.rollout.data.messages import question_of, read_messages, with_question
from glassloop.rollout.data.packed import PackedRows
from glassloop.text import text_or_json
from glassloop.trajectory import Message

_PART = re.compile(
    r"""
    \{\{ (?P<doubled> (?:[^{}] | \{[^{}]*\})* ) \}\}
    | (?:\\[A-Za-z]{2,} | [_^]) (?:\{[^{}]*\})+  # LaTeX: \boxed{answer} must not show the answer
    | \{ (?P<field> [^\W\d][\w .-]* (?:[!:\[][^{}]*)? ) \}
    """,
    re.VERBOSE,
)
_ABSENT = object()


class PromptFormat:
    def __init__(self, text: str, source: str, rows: PackedRows) -> None:
        self._text = text
        found: dict[str, str] = {}
        _filled(text, lambda field: found.setdefault(field, ""))
        self.fields = list(found)
        if not self.fields:
            raise UserError(
                "data.prompt_format names no column, so every prompt would be the same. Write a "
                "column's name in single braces, as in {question}."
            )
        for field in self.fields:
            if all(_value(row, field) is _ABSENT for row in rows):
                raise UserError(
                    f"{source}: no row has the column {field} that data.prompt_format names."
                    f"{did_you_mean(field, rows.columns)} Use one of the columns (column.field "
                    f"for a nested one): {', '.join(rows.columns)}. To keep the braces as text, "
                    f"write {{{{{field}}}}}."
                )

    def __call__(self, row: DataRow) -> str | list[Message] | None:
        """The row's prompt. Messages keep their turns, and the text becomes the last user's."""
        conversation: str | list[Message] = ""
        texts = {}
        for field in self.fields:
            value = _value(row, field)
            if not conversation and (messages := read_messages(value)):
                conversation, value = messages, question_of(messages)
            texts[field] = "" if value is _ABSENT else cell_text(value)
        if not any(texts.values()):
            return None
        return with_question(conversation, _filled(self._text, texts.__getitem__))


def cell_text(value: Any) -> str:
    """A cell as the model reads it. A list of texts gets a line for each."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return "" if is_blank(value) else value if isinstance(value, str) else text_or_json(value)


def _value(row: DataRow, field: str) -> Any:
    if field.lower() in options.COLUMNS:
        names = [field, *options.COLUMNS]
        if found := options.find_options(row, names)[0]:
            return options.lettered(found)
    return find_field(row, field, _ABSENT)


def _filled(text: str, value_of: Callable[[str], str]) -> str:
    def replacement(match: re.Match[str]) -> str:
        if match["doubled"] is not None:
            return f"{{{_filled(match['doubled'], value_of)}}}"
        return value_of(match["field"].strip()) if match["field"] else match[0]

    return _PART.sub(replacement, text)
