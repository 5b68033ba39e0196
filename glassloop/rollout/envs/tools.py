"""An environment that answers the model's tool calls, until a turn holds none."""

import inspect
import json
from collections.abc import Callable
from functools import wraps
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from glassloop.rollout.envs.loops import on_shared_loop
from glassloop.rollout.envs.tool_calls import CALL_ID, ToolCall, parse_calls, typed_arguments
from glassloop.text import as_text, shortened, text_or_json
from glassloop.trajectory import Message

MAX_CALLS = 8
MAX_REPLY = 1000
_STRICT = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class ToolError(Exception):
    """A failed tool call. The model gets the message as the tool's reply."""


class ToolEnv:
    """Offers plain or async functions as tools, described by their annotations and docstrings.

    A function's result is the reply, cut to `max_reply` characters. An exception becomes the reply
    too, and counts as a tool error, or as a tool timeout if it is a TimeoutError.
    """

    def __init__(self, *tools: Callable[..., Any], max_reply: int = MAX_REPLY) -> None:
        from glassloop.rollout.envs.returns import read_schemas  # slow: imports transformers

        self.tools = read_schemas(tools)
        self._functions = {tool.__name__: tool for tool in tools}
        self._validators = {tool.__name__: _validator(tool) for tool in tools}
        self._max_reply = max_reply

    def reset(self) -> None:
        """The row's own prompt opens the episode."""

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
            if isinstance(call.id, str) and CALL_ID.fullmatch(call.id):
                messages[-1]["tool_call_id"] = call.id
        return messages, False, info

    def _run(self, call: ToolCall) -> str:
        usage = self._usage(call.name)
        if not call.name or call.arguments is None:
            raise ToolError(f"The call is malformed: it needs a name and valid JSON. {usage}")
        if call.name not in self._functions:
            raise ToolError(f"There is no tool called {call.name[:64]}. {usage}")
        schema = self.tools[list(self._functions).index(call.name)]["function"]["parameters"]
        try:
            arguments = self._validators[call.name].validate_python(typed_arguments(call, schema))
        except ValidationError:
            raise ToolError(f"Wrong arguments. {usage}") from None
        reply = self._functions[call.name](**arguments)
        return text_or_json(on_shared_loop(reply).result() if inspect.isawaitable(reply) else reply)

    def _usage(self, name: str) -> str:
        return " ".join(
            f"{tool} takes the arguments "
            f"{json.dumps(dict.fromkeys(inspect.signature(function).parameters, '...'))}."
            for tool, function in self._functions.items()
            if tool == name or name not in self._functions
        )


def _validator(tool: Callable[..., Any]) -> TypeAdapter[Any]:
    """Checks and converts arguments. The stand-in has the tool's signature, and returns them."""
    stand_in: Any = wraps(tool)(lambda **arguments: arguments)
    return TypeAdapter(stand_in, config=_STRICT)
