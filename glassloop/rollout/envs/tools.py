"""An environment that answers the model's tool calls, until a turn holds none."""

import inspect
import json
from collections.abc import Callable
from typing import Any

from pydantic import ConfigDict, Field, ValidationError, create_model

from glassloop.rollout.envs.calls import on_shared_loop
from glassloop.rollout.envs.tool_calls import Call, parse_calls
from glassloop.text import as_text, shortened, text_or_json
from glassloop.trajectory import Message

MAX_CALLS = 8
MAX_REPLY = 1000
_STRICT = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class ToolError(Exception):
    """Its message is for the model."""


class ToolEnv:
    """Offers plain or async functions, described by their annotations and docstrings.

    What one returns is its reply, cut to `max_reply` characters. What it raises is the reply too,
    and counts as a tool error, or as a tool timeout if it is a TimeoutError.
    """

    def __init__(self, *tools: Callable[..., Any], max_reply: int = MAX_REPLY) -> None:
        from glassloop.rollout.envs.returns import read_schemas  # it imports transformers

        self.tools = read_schemas(tools)
        self._functions = {tool.__name__: tool for tool in tools}
        self._arguments = {tool.__name__: _arguments_of(tool) for tool in tools}
        self._max_reply = max_reply

    def reset(self) -> None:
        """No messages of its own: the episode opens with the row's prompt."""

    def step(self, text: str) -> tuple[list[Message], bool, dict[str, int]]:
        if not (calls := parse_calls(text)):
            return [], True, {}
        messages, info = [], {"tool_errors": 0, "tool_timeouts": 0}
        for number, call in enumerate(calls[: MAX_CALLS + 1]):
            try:
                if number == MAX_CALLS:
                    raise ToolError(f"Only the first {MAX_CALLS} calls of a turn are run.")
                reply = self._run(call)
            except Exception as error:
                info["tool_timeouts" if isinstance(error, TimeoutError) else "tool_errors"] += 1
                reply = f"Error: {error}"
            name = as_text(call.name[:64]) or next(iter(self._functions))
            content = shortened(as_text(reply), self._max_reply)
            messages.append({"role": "tool", "name": name, "content": content})
        return messages, False, info

    def _run(self, call: Call) -> str:
        usage = self._usage(call.name)
        if not call.name or call.arguments is None:
            raise ToolError(f"The call is malformed: it needs a name and valid JSON. {usage}")
        if call.name not in self._functions:
            raise ToolError(f"There is no tool called {call.name[:64]}. {usage}")
        try:
            checked = self._arguments[call.name].model_validate(call.arguments)
        except ValidationError:
            raise ToolError(f"Wrong arguments. {usage}") from None
        given = {
            field.alias: getattr(checked, name)
            for name, field in type(checked).model_fields.items()
        }
        reply = self._functions[call.name](**given)
        return text_or_json(on_shared_loop(reply).result() if inspect.isawaitable(reply) else reply)

    def _usage(self, name: str) -> str:
        return " ".join(
            f"{tool} takes the arguments "
            f"{json.dumps(dict.fromkeys(inspect.signature(function).parameters, '...'))}."
            for tool, function in self._functions.items()
            if tool == name or name not in self._functions
        )


def _arguments_of(tool: Callable[..., Any]) -> Any:
    """Checks and converts them. Under aliases, since pydantic keeps names such as `json`."""
    parameters = inspect.signature(tool, eval_str=True).parameters.values()
    fields: dict[str, Any] = {
        f"argument_{number}": (
            p.annotation,
            Field(... if p.default is p.empty else p.default, alias=p.name),
        )
        for number, p in enumerate(parameters)
    }
    return create_model(tool.__name__, __config__=_STRICT, **fields)
