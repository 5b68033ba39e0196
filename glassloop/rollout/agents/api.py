"""The requests, answers and errors of OpenAI's API for chat completions."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile
from secrets import token_hex
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from glassloop.rollout.data.messages import TEXT_ONLY
from glassloop.rollout.engines.base import Sampling
from glassloop.text import text_or_json
from glassloop.trajectory import Message

MAX_REQUEST_BYTES = 4 * 2**20
# These say nothing about how to sample, so an agent is not told that they have no effect.
_BOOKKEEPING = (
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
    "prompt_cache_retention",
)  # fmt: skip
# `apply_chat_template` would read these itself, and return something else than a prompt.
_NOT_FOR_TEMPLATES = {
    "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message",
    "tokenize", "return_assistant_tokens_mask",
}  # fmt: skip


class ApiError(Exception):
    def __init__(
        self, message: str, code: str | None = None, status: int = 400, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.code, self.status = code, status
        error = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
        self.body = {"error": error}


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(TEXT_ONLY)
        return "\n".join(map(str, texts))  # as vLLM's server does


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    model: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # This one is vLLM's.

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [] if not stop else [stop] if isinstance(stop, str) else stop

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[Any] | None) -> list[Any] | None:
        for function in (tool.get("function") for tool in tools or ()):
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ValueError('each must be {"type": "function", "function": {"name": ...}}')
        return tools

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_variables(cls, args: dict[str, Any] | None) -> dict[str, Any] | None:
        if own := _NOT_FOR_TEMPLATES.intersection(args or ()):
            raise ValueError(f"{min(own)} is the endpoint's to set")
        return args

    @classmethod
    def parse(cls, body: bytes) -> "ChatRequest":
        try:
            return cls.model_validate_json(body)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            param = ".".join(map(str, error["loc"])) or None
            problem = error["msg"].removeprefix("Value error, ")
            raise ApiError(
                f"{param or 'The request'} is invalid: {problem}.", param=param
            ) from None

    @property
    def has_late_system(self) -> bool:
        is_system = [message.role in ("system", "developer") for message in self.messages]
        return any(dropwhile(bool, is_system))

    def conversation(self) -> list[Message]:
        """The messages as dicts. Templates know no `developer`, and may need a reply's tool."""
        calls = [call for message in self.messages for call in message.tool_calls or ()]
        tool_of = {call.id: call.function.name for call in calls}
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        for message in messages:
            if message["role"] == "developer":
                message["role"] = "system"
            if message["role"] == "tool" and message.get("tool_call_id") in tool_of:
                message.setdefault("name", tool_of[message["tool_call_id"]])
            if not message.get("tool_calls"):  # A template may take an empty list for a call.
                message.pop("tool_calls", None)
        return messages

    def overruled(self, sampling: Sampling, model: str) -> dict[str, str]:
        """What it asks for and does not get, with each value as JSON."""
        given = dict(self.model_extra or {}, model=self.model, tool_choice=self.tool_choice)
        granted: dict[str, list[Any]] = {
            "model": [model],
            "temperature": [sampling.temperature],
            "top_p": [sampling.top_p],
            "top_k": [sampling.top_k, sampling.top_k or -1],
            "repetition_penalty": [1],
            "tool_choice": ["auto", "none"],
            "response_format": [{"type": "text"}],
            "seed": [],
        }
        return {
            name: text_or_json(value)
            for name, value in given.items()
            if value is not None and name not in _BOOKKEEPING
            if value not in granted.get(name, [0, {}, []])
        }


@dataclass
class Answer:
    """A `choice` has a `message`, a `finish_reason` and `logprobs`."""

    model: str
    choices: list[dict[str, Any]]
    prompt_tokens: int
    completion_tokens: int

    def whole(self) -> dict[str, Any]:
        choices = [{"index": index, **choice} for index, choice in enumerate(self.choices)]
        return self._head("chat.completion") | {"choices": choices, "usage": self._usage()}

    def chunks(self, with_usage: bool) -> Iterator[dict[str, Any]]:
        """The same answer as a stream: each choice's message, and then why it ended."""
        head = self._head("chat.completion.chunk")
        for index, choice in enumerate(self.choices):
            delta = dict(choice["message"])
            if calls := delta.get("tool_calls"):
                delta["tool_calls"] = [{"index": at, **call} for at, call in enumerate(calls)]
            empty: dict[str, Any] = {"index": index, "delta": {}, "finish_reason": None}
            yield head | {"choices": [empty | {"delta": {"role": delta.pop("role")}}]}
            yield head | {"choices": [empty | {"delta": delta, "logprobs": choice["logprobs"]}]}
            yield head | {"choices": [empty | {"finish_reason": choice["finish_reason"]}]}
        if with_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _head(self, kind: str) -> dict[str, Any]:
        name = f"chatcmpl-{token_hex(12)}"
        return {"id": name, "object": kind, "created": int(time.time()), "model": self.model}

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
