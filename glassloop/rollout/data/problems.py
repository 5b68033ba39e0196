"""Rows in any trainer's layout, as Problems."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from glassloop.configs.schema import DataConfig
from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.data import columns
from glassloop.rollout.data.columns import Column, from_cell, in_metadata, is_blank
from glassloop.rollout.data.readers import Row
from glassloop.rollout.data.sources import load_source
from glassloop.rollout.data.tasks import TASKS
from glassloop.trajectory import Message, Problem

# Many chat templates silently leave out a message whose role they do not know.
ROLES = ("system", "developer", "user", "assistant", "tool", "tool_call", "tool_response")
STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
SURROGATE = re.compile(r"[\ud800-\udfff]")


def load_problems(
    names: list[str], config: DataConfig, held_out: bool, need_prompt: bool = True
) -> list[Problem]:
    """The problems of every named source, in order. `held_out` picks a task's or hub's split."""
    sources = [(name, *load_source(name, held_out)) for name in names]
    # One source with the category is enough: the others are told apart by their names.
    if config.category_key and not set(names) <= set(TASKS):
        all_rows = [row for _, _, rows in sources for row in rows]
        _require("category_key", in_metadata([config.category_key]), ", ".join(names), all_rows)
    return [
        problem
        for name, stem, rows in sources
        for problem in _problems(name, stem, rows, config, len(names) > 1, need_prompt)
    ]


def _problems(
    name: str, stem: str, rows: list[Row], config: DataConfig, several: bool, need_prompt: bool
) -> Iterator[Problem]:
    if name in TASKS:  # the keys describe the user's own data
        config = DataConfig(system=config.system)
    headers = _headers(rows)
    prompts = [config.prompt_key] if config.prompt_key else columns.PROMPT
    if need_prompt or config.prompt_key:
        prompt_of = _require("prompt_key", prompts, name, rows)
    else:  # an environment may write the prompt itself
        prompt_of = Column(prompts, rows, headers)
    if prompt_of.names[:2] == ["instruction", "input"]:
        raise UserError(
            f"{name} has both instruction and input. Join them in a column named prompt, "
            "or choose one with data.prompt_key."
        )
    if config.answer_key:
        answer_of = _require("answer_key", [config.answer_key], name, rows)
    else:
        answer_of = Column(columns.ANSWER, rows, headers)
    categories = [config.category_key] if config.category_key else columns.CATEGORY
    category_of, id_of, source_of, system_of = (
        Column(names, rows, headers)
        for names in (in_metadata(categories), columns.ID, columns.SOURCE, columns.SYSTEM)
    )
    completions = [config.completion_key] if config.completion_key else columns.COMPLETION
    completion_of = Column(completions, rows, headers)
    no_category = _encodable(stem) if several and not category_of.names else None

    for index, row in enumerate(rows):
        try:
            prompt = _prompt(prompt_of(row)) if prompt_of.names else ""
        except UserError as error:
            raise UserError(
                f"{name}, row {index + 1}: the prompt ({prompt_of.names[0]}) {error}. "
                "Correct the row, remove it, or choose another column with data.prompt_key."
            ) from None
        has_system = isinstance(prompt, list) and any(m["role"] == "system" for m in prompt)
        completion = completion_of(row)
        if completion is None and not config.completion_key:
            completion = _final_reply(prompt_of(row))
        yield Problem(
            instance_id=_text(id_of(row)) or str(index),
            source=_text(source_of(row)) or _encodable(stem),
            category=_text(category_of(row)) or no_category,
            prompt=_encodable(prompt),
            answer=_encodable(answer_of(row)),
            row=row,
            system=None if has_system else _text(system_of(row)) or _text(config.system),
            completion=_text(_final_reply(completion) or completion),
        )


def _headers(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _require(setting: str, names: Sequence[str], source: str, rows: list[Row]) -> Column:
    """The column of one of these names, which some row must fill."""
    headers = _headers(rows)
    column = Column(names, rows, headers)
    if not column.names:
        near = did_you_mean(names[0], [header for header in headers if header != names[0]])
        raise UserError(
            f"{source}: no row has a value for {' or '.join(names)}.{near} Set data.{setting} "
            f"to one of the columns (column.field for a nested one): {', '.join(headers)}."
        )
    return column


def _prompt(value: Any) -> str | list[Message]:
    """Text, or messages that end where the model speaks. Its errors complete "the prompt ..."."""
    if value is None:
        raise UserError("is missing or blank")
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
    """The text of the assistant's message that a list of messages ends in."""
    turns = from_cell(value)
    with suppress(UserError):
        message = _message(turns[-1] if isinstance(turns, list) and turns else turns, 0)
        if message["role"] == "assistant":
            return message["content"] or None
    return None


def _message(turn: Any, number: int) -> Message:
    role = str(turn.get("role")).strip().lower() if isinstance(turn, dict) else None
    if role not in ROLES:
        raise UserError(f"needs one of these roles in message {number}: {', '.join(ROLES)}")
    # Parquet gives each message the fields of all the others, and templates test for presence.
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
    """The value with U+FFFD for each lone surrogate, which tokenizers and Parquet refuse."""
    if isinstance(value, str) and not value.isascii():
        return SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return value
