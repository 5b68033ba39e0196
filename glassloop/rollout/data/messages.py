"""Reads what a row gives to the chat template: its messages, tools and template arguments."""

import re
from contextlib import suppress
from typing import Any

from glassloop.errors import UserError
from glassloop.rollout.data.columns import from_cell, is_blank
from glassloop.trajectory import Message

# Many chat templates silently leave out a message whose role they do not know.
ROLES = ("system", "developer", "user", "assistant", "tool", "tool_call", "tool_response")
STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
TEXT_ONLY = "glassloop trains on text only, without images, audio or video"


def read_prompt(value: Any) -> str | list[Message]:
    """Text, or a list of messages. Each error in this file continues "the prompt ..."."""
    if is_blank(value):
        raise UserError("is missing or blank")
    if messages := read_messages(value):
        return messages
    if not isinstance(value, str | int | float):
        raise UserError("is neither text nor a list of {role, content} messages")
    return str(value)


def read_messages(value: Any) -> list[Message]:
    """The messages in a cell. Empty if it holds something else."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
        return []
    decoded = from_cell(value)
    turns = decoded if isinstance(decoded, list) else [decoded]
    if any(isinstance(turn, dict) and "role" in turn for turn in turns):
        return [_message(turn, number) for number, turn in enumerate(turns, 1)]
    if isinstance(value, str) and STARTS_AS_MESSAGES.match(value):
        raise UserError("starts as a list of messages but is not valid JSON")
    return []


def split_reply(messages: list[Message], prefill: bool) -> tuple[list[Message], str]:
    """The messages before the model's turn, and the text of a final assistant message."""
    asked = list(messages)
    while asked and asked[-1]["role"] == "assistant":
        asked.pop()
    if not any(m["role"] != "system" and not is_blank(m["content"]) for m in asked):
        raise UserError("has no message for the model to answer")
    replies = messages[len(asked) :]
    if prefill and (len(replies) > 1 or any(reply.get("tool_calls") for reply in replies)):
        raise UserError("ends in a tool call or in several replies, which data.prefill cannot keep")
    return asked, replies[-1]["content"] if replies else ""


def final_reply(value: Any) -> str | None:
    """If the value is a list of messages that ends with the assistant's, that message's text."""
    turns = from_cell(value)
    last = turns[-1] if isinstance(turns, list) and turns else turns
    if _role(last) == "assistant":
        with suppress(UserError):
            return _message(last, 0)["content"] or None
    return None


def text_of(prompt: str | list[Message]) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(m["content"] for m in prompt)


def question_of(prompt: str | list[Message]) -> str:
    """The text of a plain prompt, or of the last user message."""
    return prompt if isinstance(prompt, str) else prompt[_last_asked(prompt)]["content"]


def with_question(prompt: str | list[Message], text: str) -> str | list[Message]:
    """The prompt with `text` in place of its `question_of`."""
    if isinstance(prompt, str):
        return text
    at = _last_asked(prompt)
    return [m | {"content": text} if n == at else m for n, m in enumerate(prompt)]


def read_tools(cell: Any) -> list[Any] | None:
    """The cell's tools in OpenAI's layout, which templates expect. None if it holds no schemas."""
    listed = _decoded(cell)
    schemas = []
    for tool in map(from_cell, listed if isinstance(listed, list) else [listed]):
        function = from_cell(tool.get("function", tool)) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and "name" in function):
            return None
        own = {k: from_cell(v) if k == "parameters" else v for k, v in function.items()}
        own.pop("type", None)
        schemas.append((tool if "function" in tool else {"type": "function"}) | {"function": own})
    return schemas


def read_template_args(cell: Any) -> dict[str, Any] | None:
    args = _decoded(cell)
    return args if isinstance(args, dict) else None


def _decoded(cell: Any) -> Any:
    """Parquet pads an object with the other rows' fields as nulls. JSON text has no padding."""
    return from_cell(cell) if isinstance(cell, str) else _without_nulls(cell)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _last_asked(messages: list[Message]) -> int:
    return max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)


def _role(turn: Any) -> str | None:
    return str(turn.get("role")).strip().lower() if isinstance(turn, dict) else None


def _message(turn: Any, number: int) -> Message:
    if (role := _role(turn)) not in ROLES:
        raise UserError(f"needs one of these roles in message {number}: {', '.join(ROLES)}")
    # Parquet pads a message with the others' fields as nulls, which templates would take as set.
    message = {key: value for key, value in turn.items() if value is not None}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or message.get("images"):
        raise UserError(f"has content other than text in message {number}, and {TEXT_ONLY}")
    return message | {"role": role, "content": content}


def _is_text_part(part: Any) -> bool:
    has_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return has_text and "text" in str(part.get("type") or "text")
