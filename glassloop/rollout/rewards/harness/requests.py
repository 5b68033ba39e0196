"""What one process may ask the other to do with an object, and the little that the tests allow."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress

from glassloop.rollout.rewards.harness.mirrors import ARITHMETIC, FIELDS, ORDER
from glassloop.rollout.rewards.harness.plain import fields, is_field

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _equal(a: Any, b: Any) -> bool:
    """`a == b` for two of the program's objects, unless that ignores what they hold."""
    if not a == b:  # noqa: SIM201
        return False
    for one, other in ((a, b), (b, a)):
        start = getattr(type(other).__init__, "__code__", None)
        if not fields(other) and (start is None or len(start.co_varnames) == 1):
            continue  # such a class has nothing to hold
        with suppress(Exception):
            decoy = object.__new__(type(other))
            for name in fields(other):
                object.__setattr__(decoy, name, object())
            if one == decoy:
                return False
    return True


def _field_names(cls: type) -> list[str]:
    if not hasattr(cls, FIELDS):
        raise AttributeError(FIELDS)
    return [field.name for field in __import__("dataclasses").fields(cls)]


_BUILT_IN: list[Any] = [
    getattr, setattr, delattr, abs, bool, complex, float, int, len, round, str, repr, format, iter,
    next, reversed,
]  # fmt: skip
_OPERATORS = [
    *ORDER, *ARITHMETIC, *(f"i{name}" for name in ARITHMETIC), "eq", "contains", "getitem",
    "setitem", "delitem", "index", "neg", "pos", "invert",
]  # fmt: skip
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _BUILT_IN},
    **{name: getattr(operator, f"__{name}__") for name in _OPERATORS},
    "call": lambda function, arguments, keywords: function(*arguments, **dict(keywords)),
    "send": lambda send, value: send(value),
    "enter": lambda value: value.__enter__(),
    "exit": lambda value, *error: value.__exit__(*error),
    "copy": lambda value: __import__("copy").copy(value),
    "deepcopy": lambda value: __import__("copy").deepcopy(value),
    "equal": _equal,
    "field_names": _field_names,
}


def check_allowed(operation: str, value: Any, name: Any = None, *rest: Any) -> None:
    """The program may use what the tests gave it, but not look behind it or change its code."""
    if operation == "getattr":
        # A text's `format` can read any attribute of its arguments.
        allowed = name == "__name__" or not name.startswith(("__", "format"))
    elif operation in ("setattr", "delattr"):
        allowed = not isinstance(value, type) and is_field(value, name)
    else:
        allowed = True
    if not allowed:
        raise AttributeError(f"the tests do not share {name}")
