"""One end of the connection between the tests' process and the program's. Messages are JSON.

Plain values are copied. Each message also carries the changes to those that both sides still hold,
so an argument can be changed in place. All other objects stay where they are, behind a stand-in.
"""

from __future__ import annotations

import builtins
import json
import os
import sys
from _thread import RLock
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from operator import is_
from types import CodeType, CoroutineType, FrameType, GeneratorType, ModuleType, TracebackType

from glassloop.rollout.rewards.harness.mirrors import MirrorClass, mirror_class, special_methods
from glassloop.rollout.rewards.harness.plain import (
    ATOMS,
    FROZEN,
    MUTABLE,
    build,
    contents,
    full_name,
    plain_base,
    refill,
    standard_class,
)
from glassloop.rollout.rewards.harness.requests import OPERATIONS, check_allowed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

# These lead to a process's own variables, so the other side gets None for them.
PRIVATE = (FrameType, CodeType, TracebackType, ModuleType)
# When the tests replace one of these, as to capture output, it is replaced for the program too.
STREAMS = {"stdin": sys, "stdout": sys, "stderr": sys, "input": builtins, "print": builtins}
ORIGINALS = {name: getattr(module, name) for name, module in STREAMS.items()}
PLACE = "<place>"  # the attribute of an exception that gives the line which raised it


class Peer:
    def __init__(
        self, pipes: tuple[int, int], is_tests: bool, place_of: Callable[[BaseException], str]
    ) -> None:
        self._reader, self._writer = open(pipes[0], "rb"), open(pipes[1], "wb")  # noqa: SIM115
        self.is_tests, self._place_of, self._lock = is_tests, place_of, RLock()
        self.operations = dict(OPERATIONS)
        self.child = 0  # the program's process, on the tests' side
        self.objects: dict[Any, Any] = {}  # all that has crossed and has an identity, by key
        self.keys: dict[int, Any] = {}  # the key of each of those, by id
        self._new_keys = count(int(is_tests), 2)
        self._copied: dict[Any, list[Any]] = {}  # the contents that both sides last agreed on
        self._unsent: list[Any] = []  # the keys of the values whose contents must be sent
        self._records: set[type] = set()  # the classes of the preamble, whose objects are copied
        self._replaced: dict[str, Any] = {}  # the streams from before the tests replaced them
        self.copying = False
        # These hold ids, and are read by the stand-ins.
        self.hashes: dict[int, int] = {}
        self.named_classes: set[int] = set()  # the program's classes that the tests call by name
        self.built: set[int] = set()  # the objects that the tests built from those
        self.mixed: set[int] = set()  # the results of arithmetic with a value of the tests

    def share(self, name: str, cls: type) -> None:
        """Treat a class that both sides have under this name as one class."""
        self._remember(name, cls)
        for member, value in getattr(cls, "__members__", {}).items():  # those of an Enum
            self._remember(f"{name}.{member}", value)
        if cls.__new__ is object.__new__:
            self._records.add(cls)

    def ask(self, operation: str, *arguments: Any) -> Any:
        with self._lock:
            streams = [(n, getattr(module, n)) for n, module in STREAMS.items() if self.is_tests]
            replaced = tuple(pair for pair in streams if pair[1] is not ORIGINALS[pair[0]])
            self._send("ask", operation, replaced, *arguments)
            try:
                return self.serve()
            except StopIteration as error:
                if operation in ("next", "send"):
                    raise
                # It would end a test's `all(map(...))` early, as a success.
                raise RuntimeError("StopIteration was raised outside an iterator") from error

    def serve(self) -> Any:
        """Answer the other side's requests, until it answers ours."""
        while True:
            kind, *message = self._receive()
            if kind == "return":
                return message[0]
            if kind == "raise":
                vars(message[0])[PLACE] = str(message[1])
                raise message[0]
            self._answer(*message)

    def _answer(self, operation: str, streams: Any, *arguments: Any) -> None:
        try:
            if self.is_tests:
                if not any(id(argument) in self.keys for argument in arguments[:2]):
                    raise TypeError("the tests have not shared that")
                check_allowed(operation, *arguments)
            elif streams or self._replaced:
                self._replace_streams(dict(streams))
            result = self.operations[operation](*arguments)
        except BaseException as error:
            self._send("raise", error, self._place_of(error))
        else:
            self._send("return", result)

    def _replace_streams(self, streams: dict[str, Any]) -> None:
        for name, stream in self._replaced.items():
            setattr(STREAMS[name], name, stream)
        self._replaced = {name: getattr(STREAMS[name], name) for name in streams}
        for name, stream in streams.items():
            setattr(STREAMS[name], name, stream)

    def _send(self, *message: Any) -> None:
        try:
            dropped = self._find_changes()
            values, changes = self._encode_all(message), []
            for key in self._unsent:  # encoding adds to this list, so long chains need no recursion
                self._copied[key] = contents(self.objects[key])
                changes.append([key, self._encode_all(self._copied[key])])
            self._unsent = []
            self._writer.write(json.dumps([values, changes, dropped]).encode() + b"\n")
            self._writer.flush()
        except BaseException as error:
            self._end(error)

    def _receive(self) -> list[Any]:
        try:
            if not (line := self._reader.readline()):
                raise BrokenPipeError
            values, changes, dropped = json.loads(line)
            self.copying = True
            message = self._decode_all(values)
            changes = [(key, self._decode_all(items)) for key, items in changes]
            # Objects come before containers, since a set may need an object's fields to hash it.
            changes.sort(key=lambda change: type(self.objects[change[0]]) not in self._records)
            for key, items in changes:
                if key not in self._copied:
                    raise ValueError("only a copied value may be changed")
                refill(self.objects[key], items)
                self._copied[key] = contents(self.objects[key])
            for key in dropped:
                self._forget(key)
            self.copying = False
            kind = message[0]
            if kind not in ("ask", "return", "raise") or len(message) < (
                2 if kind == "return" else 3
            ):
                raise ValueError("the message is not known")
            return message
        except BaseException as error:
            self._end(error)

    def _end(self, error: BaseException) -> NoReturn:
        """Exit at once, since a test could catch an exception and count it as the expected one."""
        code = 1
        if not isinstance(error, BrokenPipeError):
            reason = f"A value could not pass between the program and the tests: {error!r}"
            os.write(2, reason.encode(errors="replace"))
        elif self.child:
            code = os.waitstatus_to_exitcode(os.waitpid(self.child, 0)[1])
        os._exit(code if code >= 0 else 128 - code)

    def _find_changes(self) -> list[Any]:
        """Queue the changed copies. Forget those no longer in use, and return their keys."""
        dropped = []
        for key in list(self._copied):
            if not self._is_unchanged(key):
                self._unsent.append(key)
            # The two references are the table's and the argument's.
            elif sys.getrefcount(self.objects[key]) <= 2 and self._is_copy(type(self.objects[key])):
                dropped.append(key)
                self._forget(key)
        return dropped

    def _is_unchanged(self, key: Any) -> bool:
        before, now = self._copied[key], contents(self.objects[key])
        return len(before) == len(now) and all(map(is_, before, now))

    def _is_copy(self, cls: type) -> bool:
        """Whether a copy of such an object is complete, and so never needs the original."""
        return cls in self._records or cls is plain_base(cls)

    def _remember(self, key: Any, value: Any) -> Any:
        self.objects[key], self.keys[id(value)] = value, key
        return value

    def _forget(self, key: Any) -> None:
        del self._copied[key], self.keys[id(self.objects.pop(key))]

    def _encode_all(self, values: Any) -> list[Any]:
        return [value if type(value) in ATOMS else self._encode(value) for value in values]

    def _encode(self, value: Any) -> Any:
        if id(value) in self.keys:
            return ["known", self.keys[id(value)]]
        cls, base = type(value), plain_base(type(value))
        if cls is tuple:
            return ["tuple", *self._encode_all(value)]
        if isinstance(value, PRIVATE):
            return None
        if cls is GeneratorType:
            return ["generator", self._encode(value.send)]
        if cls is CoroutineType:
            return ["coroutine", self._encode(lambda: __import__("asyncio").run(value))]
        parts = FROZEN.get(full_name(base)) if base else None
        if parts and cls is base:
            return ["frozen", None, *self._encode_all([cls, *parts(value)])]
        self._remember(key := next(self._new_keys), value)
        if isinstance(value, type):
            names = [str(value.__module__), value.__name__, special_methods(value)]
            return ["class", key, *names, *self._encode_all(value.__bases__)]
        if parts:
            return ["frozen", key, *self._encode_all([cls, *parts(value)])]
        if base or cls in self._records:
            self._unsent.append(key)
            return ["mutable", key, self._encode(cls)]
        code = 0
        with suppress(Exception):
            code = hash(value)
        return ["object", key, self._encode(cls), code]

    def _decode_all(self, values: list[Any]) -> list[Any]:
        return [self._decode(*value) if type(value) is list else value for value in values]

    def _decode(self, kind: str, *parts: Any) -> Any:
        if kind == "known":
            return self.objects[parts[0]]
        if kind == "tuple":
            return tuple(self._decode_all([*parts]))
        if kind in ("generator", "coroutine"):
            return (self._generator if kind == "generator" else _coroutine)(self._decode(*parts[0]))
        key, *rest = parts
        if key in self.objects:
            raise ValueError("the key is taken")
        if kind == "class":
            module, name, special, *bases = rest
            bases = self._decode_all(bases)
            cls = standard_class(module, name) or mirror_class(self, name, bases, special)
            return self._remember(key, cls)
        cls, *rest = self._decode_all(rest)
        base = plain_base(cls)
        if kind == "frozen" and full_name(base) in FROZEN:
            return build(cls, rest) if key is None else self._remember(key, build(cls, rest))
        if kind == "mutable" and (cls in self._records or full_name(base) in MUTABLE):
            value = self._remember(key, (base or object).__new__(cls))
            self._copied[key] = []
            return value
        if kind == "object" and (isinstance(cls, MirrorClass) or cls is object):
            value = self._remember(key, object.__new__(cls))
            self.hashes[id(value)] = int(rest[0])
            return value
        raise TypeError(f"{cls.__name__} cannot be copied")

    def _generator(self, send: Any) -> Iterator[Any]:
        sent = None
        while True:
            try:
                item = self.ask("send", send, sent)
            except StopIteration as end:
                return end.value
            sent = yield item


async def _coroutine(run: Callable[[], Any]) -> Any:
    return run()
