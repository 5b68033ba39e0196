"""Turns data rows into Problems. It knows the layouts of verl, TRL, ms-swift and slime."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from glassloop.configs.schema import DataConfig
from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.data import columns
from glassloop.rollout.data.columns import Column, DataRow, from_cell, in_metadata, is_blank
from glassloop.rollout.data.packed import TOO_DEEP, PackedRows
from glassloop.rollout.data.sources import load_source
from glassloop.rollout.data.survey import Problems
from glassloop.rollout.data.tasks import TASKS
from glassloop.trajectory import Message, Problem

# Many chat templates silently leave out a message whose role they do not know.
ROLES = ("system", "developer", "user", "assistant", "tool", "tool_call", "tool_response")
STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
SURROGATE = re.compile(r"[\ud800-\udfff]")


def load_problems(
    names: list[str], config: DataConfig, held_out: bool, need_prompt: bool = True
) -> Problems:
    """The problems of every named source, in order. `held_out` picks a task's or hub's split."""
    sources = []
    for name in names:
        stem, rows = load_source(name, held_out)
        own = DataConfig(system=config.system) if name in TASKS else config  # tasks ignore *_key
        sources.append(_Source(name, stem, PackedRows(name, rows), own, need_prompt))
    # Only one source needs the category column. The others use their own names as the category.
    key = config.category_key
    if key and not set(names) <= set(TASKS) and not any(s.category_of.names for s in sources):
        headers = {column: None for source in sources for column in source.rows.columns}
        raise _no_column("category_key", in_metadata([key]), ", ".join(names), headers)
    for source in sources:
        if len(sources) > 1 and not source.category_of.names:
            source.category = source.stem
    return Problems(*sources)


class _Source(Sequence[Problem]):
    """The problems of one source. Each is made from its row on demand, to save memory."""

    def __init__(
        self, name: str, stem: str, rows: PackedRows, config: DataConfig, need_prompt: bool
    ) -> None:
        self._name, self.stem, self.rows, self._config = name, _encodable(stem), rows, config
        self.category: str | None = None  # the category of the rows that name none

        def column(setting: str, usual: Sequence[str], needed: bool = False) -> Column:
            key = getattr(config, setting)
            found = Column([key] if key else usual, rows, rows.columns)
            if (key or needed) and not found.names:
                raise _no_column(setting, [key] if key else usual, name, rows.columns)
            return found

        self._prompt_of = column("prompt_key", columns.PROMPT, need_prompt)
        if self._prompt_of.names[:2] == ["instruction", "input"]:
            raise UserError(
                f"{name} has both instruction and input. Join them in a column named prompt, "
                "or choose one with data.prompt_key."
            )
        self._answer_of = column("answer_key", columns.ANSWER)
        categories = in_metadata([config.category_key] if config.category_key else columns.CATEGORY)
        completions = [config.completion_key] if config.completion_key else columns.COMPLETION
        self.category_of, self._completion_of, self._id_of, self._source_of, self._system_of = (
            Column(names, rows, rows.columns)
            for names in (categories, completions, columns.ID, columns.SOURCE, columns.SYSTEM)
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Problem]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Problem:  # type: ignore[override]
        try:
            return self._problem(index, self.rows[index])
        except RecursionError:  # the readers do not check the depth of JSON inside a cell
            raise UserError(f"{self._name}, row {index + 1}: JSON {TOO_DEEP}") from None

    def _problem(self, index: int, row: DataRow) -> Problem:
        given, config = self._prompt_of(row), self._config
        try:
            prompt = _prompt(given) if self._prompt_of.names else ""
        except UserError as error:
            raise UserError(
                f"{self._name}, row {index + 1}: the prompt ({self._prompt_of.names[0]}) {error}. "
                "Correct the row, remove it, or choose another column with data.prompt_key."
            ) from None
        has_system = isinstance(prompt, list) and any(m["role"] == "system" for m in prompt)
        completion = self._completion_of(row)
        if completion is not None:
            completion = _final_reply(completion) or completion
        elif isinstance(prompt, list) and not config.completion_key:
            completion = _final_reply(given)
        return Problem(
            instance_id=_text(self._id_of(row)) or str(index),
            source=_text(self._source_of(row)) or self.stem,
            category=_text(self.category_of(row)) or self.category,
            prompt=_encodable(prompt),
            answer=_encodable(self._answer_of(row)),
            row=row,
            system=None if has_system else _text(self._system_of(row)) or _text(config.system),
            completion=_text(completion),
        )


def _no_column(setting: str, names: Sequence[str], source: str, has: Iterable[str]) -> UserError:
    near = did_you_mean(names[0], [header for header in has if header != names[0]])
    return UserError(
        f"{source}: no row has a value for {' or '.join(names)}.{near} Set data.{setting} "
        f"to one of the columns (column.field for a nested one): {', '.join(has)}."
    )


def _prompt(value: Any) -> str | list[Message]:
    """Text, or messages up to the model's turn. Each error here continues "the prompt ..."."""
    if value is None:
        raise UserError("is missing or blank")
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
        return value
    decoded = from_cell(value)
    turns = decoded if isinstance(decoded, list) else [decoded]
    if not any(isinstance(turn, dict) and "role" in turn for turn in turns):
        if isinstance(value, str) and STARTS_AS_MESSAGES.match(value):
            raise UserError("starts as a list of messages but is not valid JSON")
        if isinstance(value, str | int | float):
            return str(value)
        raise UserError("is neither text nor a list of {role, content} messages")

    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(m["role"] != "system" and not is_blank(m["content"]) for m in messages):
        raise UserError("has no message for the model to answer")
    return messages


def _final_reply(value: Any) -> str | None:
    """If the value is a list of messages that ends with the assistant's, that message's text."""
    turns = from_cell(value)
    last = turns[-1] if isinstance(turns, list) and turns else turns
    if _role(last) == "assistant":
        with suppress(UserError):
            return _message(last, 0)["content"] or None
    return None


def _role(turn: Any) -> str | None:
    return str(turn.get("role")).strip().lower() if isinstance(turn, dict) else None


def _message(turn: Any, number: int) -> Message:
    if (role := _role(turn)) not in ROLES:
        raise UserError(f"needs one of these roles in message {number}: {', '.join(ROLES)}")
    # Parquet pads a message with the others' fields as nulls, which templates would take as set.
    message = {key: value for key, value in turn.items() if value is not None}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"has content other than text in message {number}")
    return message | {"role": role, "content": content}


def _text(value: Any) -> str | None:
    return None if value is None else _encodable(str(value))


def _encodable(value: Any) -> Any:
    """Replace each lone surrogate with U+FFFD, because tokenizers and Parquet refuse them."""
    if isinstance(value, str):
        return value if value.isascii() else SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return value
