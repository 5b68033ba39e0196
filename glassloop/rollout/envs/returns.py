"""Checks the messages and tools that an environment returns, and converts them to plain JSON."""

import json
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from transformers.utils import get_json_schema

from glassloop.text import as_text
from glassloop.trajectory import Message


class EnvFailure(Exception):
    """The environment cannot go on. Its text completes "the environment ..."."""

    def __init__(self, text: str, timed_out: bool = False) -> None:
        super().__init__(text)
        self.timed_out = timed_out


def tools_of(env: Any) -> Any:
    tools = getattr(env, "tools", None)
    return tools() if callable(tools) else tools


def read_schemas(tools: Any) -> list[Any]:
    """The tools' JSON schemas. A function's is made from its signature and docstring."""
    return json.loads(json.dumps([get_json_schema(t) if callable(t) else t for t in tools]))


def joined_tools(offered: list[Any], of_row: list[Any]) -> list[Any]:
    """An environment's tools, and those of the row's that have another name."""

    def name(tool: Any) -> Any:
        return tool.get("function", tool).get("name") if isinstance(tool, dict) else tool

    return offered + [tool for tool in of_row if name(tool) not in map(name, offered)]


def read_messages(given: Any) -> list[Message]:
    """An environment may give messages, one message, a user's text, or nothing."""
    if isinstance(given, str):
        given = {"role": "user", "content": given} if given else None
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in listed):
        raise EnvFailure(f"gave {reprlib.repr(given)}, not a list of {{role, content}} messages")
    return [{**message, "content": _text(message.get("content"))} for message in listed]


def _text(content: Any) -> str:
    """Text parts are joined, and a tool's structured result is written as JSON."""
    if isinstance(content, list) and content and all(_is_part(part) for part in content):
        if not all(part["type"] == "text" for part in content):
            raise EnvFailure("gave a message with content other than text")
        content = "".join(str(part.get("text", "")) for part in content)
    elif isinstance(content, list | dict):
        with suppress(TypeError, ValueError):
            content = json.dumps(content, ensure_ascii=False)
    return "" if content is None else as_text(content)


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "image", "image_url", "audio")
