"""An environment that answers the model's tool calls, until a turn holds none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from glassloop.rollout.envs.tool_calls import Call, parse_calls
from glassloop.rollout.rewards.verdicts import as_text
from glassloop.rollout.sandbox import shortened
from glassloop.trajectory import Message

MAX_CALLS = 8
MAX_REPLY = 1000


class ToolError(Exception):
    """Its message is for the model."""


class ToolTimeout(ToolError):
    pass


@dataclass(frozen=True)
class ToolEnv:
    """One tool, which takes one text. It keeps no state, so episodes may share it."""

    name: str
    description: str
    parameter: str
    parameter_description: str
    function: Callable[[str], str]

    @property
    def tools(self) -> list[dict[str, Any]]:
        properties = {self.parameter: {"type": "string", "description": self.parameter_description}}
        parameters = {"type": "object", "properties": properties, "required": [self.parameter]}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return [{"type": "function", "function": function}]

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
                reply = self.function(self._argument(call))
            except Exception as error:
                info["tool_timeouts" if isinstance(error, ToolTimeout) else "tool_errors"] += 1
                reply = f"Error: {error}"
            name, content = as_text(call.name[:64]), shortened(as_text(reply), MAX_REPLY)
            messages.append({"role": "tool", "name": name or self.name, "content": content})
        return messages, False, info

    def _argument(self, call: Call) -> str:
        usage = f'{self.name} takes the arguments {{"{self.parameter}": "..."}}.'
        if not call.name or call.arguments is None:
            raise ToolError(f"The call is malformed: it needs a name and valid JSON. {usage}")
        if call.name != self.name:
            raise ToolError(f"There is no tool called {call.name[:64]}. {usage}")
        value = call.arguments.get(self.parameter)
        if len(call.arguments) != 1 or not isinstance(value, str | int | float):
            raise ToolError(f"Wrong arguments. {usage}")
        return str(value)
