"""Stand-ins for the objects and classes that stay in the other process.

A stand-in passes on attribute reads, calls and the like, which only yield more data. It never lets
the program compare its object with a value of the tests, or measure the distance between them.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from glassloop.rollout.rewards.harness.plain import plain_base

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ORDER = ["lt", "le", "gt", "ge"]
ARITHMETIC = [
    "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor",
    "lshift", "rshift",
]  # fmt: skip
DISTANCES = ["add", "sub", "truediv", "mod", "xor"]  # these can show how far two values differ
MEASURES = ["abs", "bool", "complex", "float", "index", "int", "len", "round"]
TEXT = ["str", "repr"]
FIELDS = "__dataclass_fields__"
OTHERS = [
    "call", "iter", "next", "reversed", "getitem", "setitem", "delitem", "enter", "exit", "format",
    "neg", "pos", "invert",
]  # fmt: skip
# The methods by which a text, list or set compares itself with their argument.
SEARCHES = {
    "startswith", "endswith", "count", "index", "find", "issubset", "issuperset", "isdisjoint",
    "difference", "symmetric_difference", "intersection",
}  # fmt: skip


def ask(value: Any, operation: str, *arguments: Any) -> Any:
    return value.__peer__.ask(operation, value, *arguments)


def _is_guarded(value: Any) -> bool:
    """Whether this is the program's object, and the tests did not build it from a class."""
    return value.__peer__.is_tests and id(value) not in value.__peer__.built


class MirrorClass(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        peer = cls.__peer__
        if id(cls) not in peer.keys:
            raise TypeError("the tests and the program cannot derive from each other's classes")
        made = _call(cls, *arguments, **keywords)
        if id(cls) in peer.named_classes:
            peer.built.add(id(made))
        return made

    def __getattr__(cls, name: str) -> Any:
        if name == FIELDS:  # `dataclasses` ignores fields that were made in another process
            names, make = ask(cls, "field_names"), __import__("dataclasses").make_dataclass
            return getattr(make("Fields", map(str, names), init=False, eq=False), FIELDS)
        if name.startswith("__") and name != "__members__":
            raise AttributeError(name)
        return ask(cls, "getattr", name)

    def __setattr__(cls, name: str, value: Any) -> None:
        ask(cls, "setattr", name, value)

    def __iter__(cls) -> Any:
        return ask(cls, "iter")

    def __getitem__(cls, key: Any) -> Any:
        return ask(cls, "getitem", key)

    def __len__(cls) -> int:
        return ask(cls, "len")

    def __bool__(cls) -> bool:
        return True


class Mirror:
    """The base of all stand-ins. One for a subclass of a plain type also holds its plain value."""

    def __getattr__(self, name: str) -> Any:
        if name == FIELDS:
            return getattr(type(self), name)
        if name in SEARCHES and _is_guarded(self):
            if callable(found := ask(self, "getattr", name)):
                return _without_arguments(found, name)
            return found
        return ask(self, "getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or self.__peer__.copying:
            object.__setattr__(self, name, value)
        else:
            ask(self, "setattr", name, value)

    def __delattr__(self, name: str) -> None:
        ask(self, "delattr", name)

    def __deepcopy__(self, memo: Any) -> Any:
        return ask(self, "deepcopy")

    def __copy__(self) -> Any:
        return ask(self, "copy")


def _without_arguments(method: Any, name: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        if arguments:
            raise TypeError(f"{name} needs a plain value, not an object of the program's own class")
        return method()

    return call


def _call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return ask(self, "call", arguments, tuple(keywords.items()))


def _equal(self: Any, other: Any) -> Any:
    if self is other or self.__peer__.copying:
        return self is other
    if not self.__peer__.is_tests:
        return ask(self, "eq", other)
    return ask(self, "equal", other) is True if _is_opaque(other) else NotImplemented


def _contains(self: Any, item: Any) -> bool:
    return item in iter(self) if _is_guarded(self) else ask(self, "contains", item)


def _is_opaque(value: Any) -> bool:
    return isinstance(value, Mirror) and plain_base(type(value)) is None


def _attribute(name: str) -> Any:
    return property(lambda self: ask(self, "getattr", name))


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any) -> Any:
        if name in MEASURES and id(self) in self.__peer__.mixed:
            raise TypeError(f"{name} needs a plain value, not an object of the program's own class")
        return ask(self, name, *arguments)

    return method


def _binary(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        peer = self.__peer__
        mixed = peer.is_tests and not _is_opaque(other)
        if mixed and name in ORDER:
            return NotImplemented
        # An object that the tests built may take their values, as in `bag += 1` or `m @ [1, 2]`.
        mixed &= name in DISTANCES or _is_guarded(self)
        result = peer.ask(name, other, self) if reflected else peer.ask(name, self, other)
        # `vector * 2` may give a vector, but `abs(result - 2.5)` must not give a number.
        if mixed or id(self) in peer.mixed or id(other) in peer.mixed:
            if not _is_opaque(result):
                return NotImplemented
            peer.mixed.add(id(result))
        return result

    return method


SPECIAL: dict[str, Any] = {
    **{f"__{name}__": _forward(name) for name in MEASURES + TEXT + OTHERS},
    **{f"__{name}__": _binary(name) for name in ORDER + ARITHMETIC},
    **{f"__r{name}__": _binary(name, reflected=True) for name in ARITHMETIC},
    **{f"__i{name}__": _binary(f"i{name}") for name in ARITHMETIC},
    "__call__": _call,
    "__contains__": _contains,
}


def special_methods(cls: type) -> list[str]:
    return sorted({name for base in cls.__mro__ for name in SPECIAL.keys() & vars(base).keys()})


def mirror_class(peer: Any, name: str, bases: list[type], special: list[str]) -> type:
    """A class that stands in for one of the other process, with the special methods of that one."""
    plain = [base for base in bases if plain_base(base)]
    names = {"__peer__": peer, "__doc__": _attribute("__doc__")}
    if plain:  # the plain value does all comparing and arithmetic
        names |= {f"__{method}__": SPECIAL[f"__{method}__"] for method in TEXT}
    else:
        names |= {method: SPECIAL[method] for method in special}
        names |= {"__eq__": _equal, "__hash__": lambda self: peer.hashes[id(self)]}
        names["__dict__"] = _attribute("__dict__")
    mirrors: list[type] = [base for base in bases if isinstance(base, MirrorClass)] or [Mirror]
    others = [base for base in bases if base not in (*mirrors, object)]
    with suppress(TypeError):  # a class of the preamble may have a metaclass of its own
        return MirrorClass(name, (*mirrors, *others), names)
    return MirrorClass(name, (Mirror, *map(plain_base, plain[:1])), names)
