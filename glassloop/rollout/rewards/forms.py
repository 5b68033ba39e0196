"""Calls a reward in the form that it was written for: ours, TRL's, ms-swift's or verl's."""

import asyncio
import inspect
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from glassloop.errors import UserError
from glassloop.rollout.data.columns import find_field, from_cell
from glassloop.rollout.rewards.grades import describe_error, finite, to_grade
from glassloop.trajectory import Grade, Message, Problem

# A function has the first form of which it names a parameter.
FORMS = {
    "response": {"response"},
    "trl": {"completions", "completion_ids", "prompts"},
    "verl": {"solution_str"},
    "verl_batch": {"solution_strs"},
    "group": {"responses"},
}
GOLD_NAMES = ("solution", "answer", "ground_truth")  # With no such column, these get the answer.
SHAPE_ERRORS = (TypeError, AttributeError, IndexError)  # as from messages in place of text


@dataclass(frozen=True)
class Response:
    """A response to grade. Only other trainers' forms read more than `text`."""

    text: str  # the last turn
    plain: str | None = None  # all turns without special tokens, as other trainers decode them
    ids: list[int] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # with an environment, the episode's
    num_turns: int = 1
    finish_reason: str = "stop"
    step: int = 0  # the steps completed so far, of `max_steps`
    max_steps: int = 1


class Call(NamedTuple):
    name: str
    problem: Problem
    responses: Sequence[Response]


class Form(NamedTuple):
    """What the trainer knows of a reward, which it never imports itself."""

    kind: str = "response"
    is_async: bool = False
    columns: tuple[str, ...] = ()  # the columns that it cannot be called without
    arguments: tuple[str, ...] = ()  # the keys of `reward.args` that it takes

    @property
    def takes_groups(self) -> bool:
        return self.kind not in ("response", "verl")

    @property
    def is_foreign(self) -> bool:
        return self.kind not in ("response", "group")


class Reward:
    def __init__(self, name: str, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
        """A class, or a function that makes a reward, is first called with its part of `args`."""
        used: dict[str, Any] = {}
        if _kind(function) is None:
            function = _made(name, function, used := _accepted(function, args))
        self._function, kind = function, _kind(function) or ""
        self._args = _accepted(function, {k: v for k, v in args.items() if k not in used})
        self._is_swift = any(base.__name__ == "ORM" for base in type(function).__mro__)
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.form = Form(kind, is_async, (), (*used, *self._args))
        empty = Call(name, Problem("", "", None, "", None, {}), [Response("")])
        given = {*next(self._arguments(empty, {})), *self._args}
        self._columns = [needed for needed in _required(function) if needed not in given]
        if self._columns and kind != "trl":
            raise UserError(
                f"{name} needs the argument {self._columns[0]}, which a reward is not called "
                f"with. Set reward.args.{self._columns[0]}, or give it a default."
            )
        self.form = self.form._replace(columns=tuple(self._columns))

    def grade(self, call: Call, runner: asyncio.Runner) -> list[Grade]:
        errors: list[BaseException] = []
        for attempt, logged in self._attempts(call, errors):
            try:
                if inspect.isawaitable(returned := attempt()):
                    returned = runner.run(asyncio.wait_for(returned, None))  # it needs a coroutine
                return self._read(returned, len(call.responses), logged)
            except BaseException as error:  # sys.exit included
                errors.append(error)
        return [Grade(error=describe_error(errors[0]))] * len(call.responses)

    async def grade_async(self, call: Call) -> list[Grade]:
        errors: list[BaseException] = []
        for attempt, logged in self._attempts(call, errors):
            try:
                return self._read(await attempt(), len(call.responses), logged)
            except BaseException as error:
                errors.append(error)
        return [Grade(error=describe_error(errors[0]))] * len(call.responses)

    def _attempts(
        self, call: Call, errors: list[BaseException]
    ) -> Iterator[tuple[Callable[[], Any], dict[str, Any]]]:
        """The call to make, and a second one if the first stumbled over the completions' shape."""
        logged: dict[str, Any] = {}
        for arguments in self._arguments(call, logged):
            absent = {name: [None] * len(call.responses) for name in self._columns}
            given = absent | _accepted(self._function, arguments) | self._args
            yield (lambda given=given: self._function(**given)), logged  # type: ignore[misc]
            if not isinstance(errors[-1], SHAPE_ERRORS):
                return

    def _arguments(self, call: Call, logged: dict[str, Any]) -> Iterator[dict[str, Any]]:
        problem, responses, kind = call.problem, call.responses, self.form.kind
        ours = {"answer": problem.answer, "row": problem.row}
        if kind == "response":
            yield ours | {"response": responses[0].text}
        elif kind == "group":
            yield ours | {"responses": [response.text for response in responses]}
        elif kind == "verl":
            yield _verl_arguments(problem, responses[0])
        elif kind == "verl_batch":
            each = [_verl_arguments(problem, response) for response in responses]
            yield {f"{name}s": [one[name] for one in each] for name in each[0]}
        else:
            # TRL gives messages if the prompt is messages. ms-swift always gives text.
            in_messages = isinstance(problem.row.get("prompt"), list) and not self._is_swift
            gold = {name: problem.answer for name in GOLD_NAMES if name in _named(self._function)}
            # Beside a `prompt`, a column `messages` is data. It often ends with the reference.
            keeps_column = {"prompt", "messages"} <= problem.row.keys() and not self._is_swift
            own = {"messages": [problem.row["messages"]] * len(responses)} if keeps_column else {}
            for shape in (in_messages, not in_messages):
                yield _trl_arguments(problem, responses, gold, shape, logged) | own

    def _read(self, returned: Any, count: int, logged: dict[str, Any]) -> list[Grade]:
        read = _verl_grade if self.form.kind.startswith("verl") else to_grade
        if not self.form.takes_groups:
            return [read(returned)]
        results = returned.tolist() if hasattr(returned, "tolist") else returned
        results = list(results) if isinstance(results, Iterator | tuple) else results
        if not isinstance(results, list) or len(results) != count:
            error = f"returned {reprlib.repr(returned)}, not a list of {count} rewards"
            return [Grade(error=error)] * count
        grades = []
        for number, result in enumerate(results):
            abstains = self.form.kind == "trl" and isinstance(result, float) and math.isnan(result)
            grade = read(None if abstains else result)
            own = {k: v[number] if isinstance(v, list) else v for k, v in logged.items()}
            extras = {str(k): x for k, value in own.items() if (x := finite(value)) is not None}
            grades.append(replace(grade, extras=extras | grade.extras))
        return grades


def _trl_arguments(
    problem: Problem,
    responses: Sequence[Response],
    gold: dict[str, Any],
    in_messages: bool,
    logged: dict[str, Any],
) -> dict[str, Any]:
    """Each argument is a list with an entry for each response, and each column is an argument."""
    count, first = len(responses), responses[0]
    texts = [_plain(response) for response in responses]
    turns = [
        response.messages or [{"role": "assistant", "content": text}]
        for response, text in zip(responses, texts, strict=True)
    ]
    question = problem.messages[-1]["content"]
    columns = {str(name): [value] * count for name, value in (gold | problem.row).items()}
    ids = [response.ids for response in responses]
    return columns | {
        "prompts": [problem.messages if in_messages else question] * count,
        "completions": turns if in_messages else texts,
        "completion_ids": ids,
        "trainer_state": SimpleNamespace(global_step=first.step, max_steps=first.max_steps),
        "log_metric": lambda name, value: logged.update({name: value}),
        "log_extra": lambda column, values: logged.update({column: list(values)}),
        # These are ms-swift's.
        "messages": [problem.messages + own for own in turns],
        "response_token_ids": ids,
        "finish_reason": [response.finish_reason for response in responses],
        "is_truncated": [response.finish_reason == "length" for response in responses],
    }


def _verl_arguments(problem: Problem, response: Response) -> dict[str, Any]:
    info, answer = from_cell(problem.row.get("extra_info")), problem.answer
    turns = {"num_turns": 2 * response.num_turns}  # verl counts the prompt and the replies too.
    blank = find_field(problem.row, "reward_model.ground_truth")
    return {
        "data_source": problem.source,
        "solution_str": _plain(response),
        "ground_truth": blank if answer is None else answer,
        "extra_info": (info if isinstance(info, dict) else {}) | turns,
    }


def _verl_grade(returned: Any) -> Grade:
    if isinstance(returned, tuple | list) and returned:
        returned = returned[0]
    if not isinstance(returned, Mapping):
        return to_grade(returned)
    fields = dict(returned)
    if "score" not in fields:
        return Grade(error=f"returned a dict without the key 'score': {reprlib.repr(returned)}")
    if (accuracy := finite(fields.get("acc"))) is not None:
        fields["correct"] = accuracy >= 0.5
        if accuracy in (0, 1):  # It would only repeat `correct`.
            del fields["acc"]
    fields["reward"] = fields.pop("score")
    return to_grade(fields)


def _plain(response: Response) -> str:
    return response.text if response.plain is None else response.plain


def _made(name: str, maker: Callable[..., Any], args: dict[str, Any]) -> Callable[..., Any]:
    advice = (
        f"Define it as `def {name.rpartition(':')[2]}(response, answer, row)`, or in another of "
        "the forms in docs/own_rewards.md."
    )
    if missing := [needed for needed in _required(maker) if needed not in args]:
        raise UserError(
            f"{name} cannot be called as a reward, since it needs {', '.join(missing)}. {advice} "
            "If it is a class or a function that makes a reward, give those in reward.args."
        )
    try:
        made = maker(**args)
    except Exception as error:
        raise UserError(f"Making the reward {name} {describe_error(error)}.") from None
    if not callable(made) or _kind(made) is None:
        raise UserError(f"{name} is not a reward, and does not make one. {advice}")
    return made


def _kind(function: Callable[..., Any]) -> str | None:
    named = _named(function)
    if inspect.isclass(function):
        return "response" if "response" in named else None
    default = "response" if _takes_any(function) else None
    return next((kind for kind, names in FORMS.items() if names & named.keys()), default)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Some functions written in C have no signature.
        return {}


def _named(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = _parameters(function).values()
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _takes_any(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in _parameters(function).values())


def _required(function: Callable[..., Any]) -> list[str]:
    return [name for name, p in _named(function).items() if p.default is p.empty]


def _accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    named, takes_any = _named(function), _takes_any(function)
    return {name: value for name, value in arguments.items() if takes_any or name in named}
