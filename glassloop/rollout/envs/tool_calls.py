"""Finds the tool calls in a turn, in the formats that models' chat templates teach."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from glassloop.rollout.thinking import without_thinking

_DECODER = json.JSONDecoder(strict=False)  # models put real line breaks in a string of code
_SEPARATOR = re.compile(r"[\s;,]*")


class ToolCall(NamedTuple):
    name: str  # empty if the call is malformed
    arguments: dict[str, Any] | None  # None if the arguments are malformed


MALFORMED = ToolCall("", None)


def parse_calls(text: str) -> list[ToolCall]:
    """Every call that the text attempts, malformed ones too. It takes linear time."""
    text = without_thinking(text)
    for opener in ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>"):
        if bodies := text.split(opener)[1:]:
            return [call for body in bodies for call in _calls(body.strip(), opener) or [MALFORMED]]
    if "<function=" in text:
        return _tagged(text)
    # Llama 3 writes a call as bare JSON. Only its keys tell it from an answer in JSON.
    if re.match(r'\s*(\[\s*)?\{\s*"(name|type|parameters|arguments)"', text) and (
        '"name"' in text and ('"parameters"' in text or '"arguments"' in text)
    ):
        return _from_json(text) or [MALFORMED]
    return []


def _calls(body: str, opener: str) -> list[ToolCall]:
    if body.startswith(("{", "[")):
        return _from_json(body)
    if "<function=" in body:
        return _tagged(body)
    if "[ARGS]" in body:  # Mistral's newer templates: name[CALL_ID]id[ARGS]{...}
        head, _, arguments = body.partition("[ARGS]")
        return [_call(head.partition("[")[0], arguments)]
    if opener == "<|python_tag|>" and body:  # Llama 3's built-in interpreter takes bare code
        return [ToolCall("python", {"code": body.partition("<|eom_id|>")[0]})]
    return []


def _from_json(text: str) -> list[ToolCall]:
    calls = []
    for value in _values(text):
        for fields in value if isinstance(value, list) else [value]:
            if isinstance(fields, dict) and isinstance(fields.get("function"), dict):
                fields = fields["function"]
            fields = fields if isinstance(fields, dict) else {}
            arguments = fields.get("arguments", fields.get("parameters", {}))
            calls.append(_call(fields.get("name"), arguments))
    return calls


def _tagged(text: str) -> list[ToolCall]:
    """Qwen3-Coder's <function=name><parameter=key>value</parameter></function>."""
    calls = []
    for body in text.split("<function=")[1:]:
        name, _, rest = body.partition("</function>")[0].partition(">")
        parameters = [part.partition(">") for part in rest.split("<parameter=")[1:]]
        arguments = {
            key.strip(): value.partition("</parameter>")[0].strip("\n")
            for key, _, value in parameters
        }
        calls.append(_call(name, arguments or rest.strip() or {}))
    return calls


def _call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        arguments = next(_values(arguments), None)
    if not isinstance(name, str):
        return MALFORMED
    return ToolCall(name.strip(), arguments if isinstance(arguments, dict) else None)


def _values(text: str) -> Iterator[Any]:
    """The JSON values that open the text, one after another."""
    position = 0
    with suppress(ValueError, RecursionError):
        while (gap := _SEPARATOR.match(text, position)) and text.startswith(("{", "["), gap.end()):
            value, position = _DECODER.raw_decode(text, gap.end())
            yield value
