"""The standard types that are copied between the tests and the program, and how they are copied."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain

TYPE_CHECKING = False  # importing `typing` would slow every run down
if TYPE_CHECKING:
    from typing import Any

ATOMS = {type(None), bool, int, float, str}  # JSON holds these as they are


def _attributes(names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names.split()]


# For each type that is copied once, the parts from which `build` makes it again.
FROZEN: dict[str, Callable[[Any], Iterable[Any]]] = {
    "builtins.tuple": iter,
    "builtins.frozenset": iter,
    "builtins.dict_keys": iter,
    "builtins.dict_values": iter,
    "builtins.dict_items": iter,
    "builtins.int": lambda value: [int.__int__(value)],
    "builtins.float": lambda value: [float.__float__(value)],
    "builtins.str": lambda value: [str.__str__(value)],
    "builtins.bytes": lambda value: [value.decode("latin-1"), "latin-1"],
    "builtins.complex": _attributes("real imag"),
    "builtins.range": _attributes("start stop step"),
    "builtins.slice": _attributes("start stop step"),
    "builtins.BaseException": lambda value: value.args,
    "array.array": lambda value: [value.typecode, tuple(value)],
    "datetime.date": _attributes("year month day"),
    "datetime.time": _attributes("hour minute second microsecond tzinfo"),
    "datetime.datetime": _attributes("year month day hour minute second microsecond tzinfo"),
    "datetime.timedelta": _attributes("days seconds microseconds"),
    "datetime.timezone": lambda value: [value.utcoffset(None)],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": _attributes("numerator denominator"),
    "pathlib.PosixPath": lambda value: [str(value)],
    "re.Pattern": _attributes("pattern flags"),
    "uuid.UUID": _attributes("hex"),
    "zoneinfo.ZoneInfo": _attributes("key"),
}
# These are copied again whenever either side has changed them.
MUTABLE = {
    "builtins.list", "builtins.set", "builtins.dict", "builtins.bytearray", "collections.deque",
    "collections.Counter", "collections.OrderedDict", "collections.defaultdict",
}  # fmt: skip
_VIEWS: dict[type, Callable[[list[Any]], Any]] = {
    type({}.keys()): lambda parts: dict.fromkeys(parts).keys(),
    type({}.values()): lambda parts: dict(enumerate(parts)).values(),
    type({}.items()): lambda parts: dict(parts).items(),
}
_UNNAMED = {cls.__name__: cls for cls in (*_VIEWS, *ATOMS, object)}
_bases: dict[type, type | None] = {}


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def plain_base(cls: type) -> Any:
    """The nearest of the types above that a class derives from, or None."""
    if cls not in _bases:
        names = FROZEN.keys() | MUTABLE
        _bases[cls] = next((base for base in cls.__mro__ if full_name(base) in names), None)
    return _bases[cls]


def standard_class(module: str, name: str) -> type | None:
    """The class of that name, if it is one of the types above or a standard exception."""
    if module == "builtins" and name in _UNNAMED:
        return _UNNAMED[name]
    if f"{module}.{name}" in FROZEN or f"{module}.{name}" in MUTABLE:
        return getattr(__import__(module), name)
    if module.partition(".")[0] in sys.stdlib_module_names:
        found = getattr(sys.modules.get(module), name, None)
        if isinstance(found, type) and issubclass(found, BaseException):
            return found
    return None


def build(cls: Any, parts: list[Any]) -> Any:
    """An instance of a FROZEN type or of its subclass. The subclass's own code does not run."""
    base = plain_base(cls)
    if base in _VIEWS:
        return _VIEWS[base](parts)
    if base is BaseException:
        standard = next(c for c in cls.__mro__ if c.__module__ == "builtins")
        error = standard.__new__(cls, *parts)
        with suppress(TypeError):
            standard.__init__(error, *parts)
        return error
    if full_name(base) == "re.Pattern":
        return __import__("re").compile(*parts)
    arguments = [parts] if base in (tuple, frozenset) else parts
    return base(*arguments) if cls is base else base.__new__(cls, *arguments)


def fields(value: Any) -> dict[str, Any]:
    """An object's attributes, slots included."""
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


def contents(value: Any) -> list[Any]:
    """What a MUTABLE value holds, or what the fields of any other object are, as a flat list."""
    base = plain_base(type(value))
    if base is None:
        return [*chain.from_iterable(fields(value).items())]
    if issubclass(base, dict):
        factory = value.default_factory if base.__name__ == "defaultdict" else None
        return [factory, *chain.from_iterable(base.items(value))]
    return [value.maxlen, *base.__iter__(value)] if base is deque else [*base.__iter__(value)]


def refill(value: Any, items: list[Any]) -> None:
    """Give a value the `contents` that its copy on the other side has."""
    base = plain_base(type(value))
    if base is None:
        getattr(value, "__dict__", {}).clear()
        for name, item in zip(items[::2], items[1::2], strict=True):
            if is_field(value, name):
                with suppress(AttributeError):  # the class has slots, and none of this name
                    object.__setattr__(value, name, item)
    elif issubclass(base, dict):
        base.clear(value)
        if base.__name__ == "defaultdict":
            base.__init__(value, items[0])
        for key, item in zip(items[1::2], items[2::2], strict=True):
            base.__setitem__(value, key, item)
    elif base is deque:
        deque.__init__(value, items[1:], items[0])
    else:
        base.__init__(value, items)


def is_field(value: Any, name: str) -> bool:
    """Whether setting this attribute would store data, and not replace a method."""
    return not name.startswith("__") and not callable(getattr(type(value), name, None))
