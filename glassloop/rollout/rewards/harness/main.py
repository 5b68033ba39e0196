"""Runs a program against its tests, and prints a report after each test.

Stdin holds the length of the setup, the setup and then the tests, both as JSON. Asserts run in
another process than the program, which is forked before they are read.
"""

from __future__ import annotations

import ast
import atexit
import builtins
import gc
import json
import os
import reprlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from types import ModuleType

from glassloop.rollout.rewards.harness.peer import PLACE, Peer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HEADER_BYTES = 12
STDIN_FILE = ".stdin"  # in the sandbox, /dev/stdin is a link to it
PR_SET_DUMPABLE = 4

sources: dict[str, tuple[str, str]] = {}  # each text that was run and its role, by its label
compared: list[Any] = []  # the left side of the `assert a == b` that has just failed


def place_of(error: BaseException) -> str:
    """The last line that the exception passed in the tests, and the last in the solution."""
    places, trace = {}, error.__traceback__
    while trace:
        source, role = sources.get(trace.tb_frame.f_code.co_filename, ("", "preamble"))
        if role != "preamble":
            line = source.split("\n")[(trace.tb_lineno or 1) - 1].strip()[:300]
            places[role] = (
                f"Failed: {line}" if role == "test" else f"Line {trace.tb_lineno}: {line}"
            )
        trace = trace.tb_next
    return "\n".join(filter(None, [*places.values(), vars(error).get(PLACE, "")[:400]]))


def describe(error: BaseException) -> str:
    cause = f"{type(error).__name__[:100]}: {str(error)[:300]}".removesuffix(": ")
    if compared and isinstance(error, AssertionError):
        short = reprlib.Repr()
        short.maxlist = short.maxtuple = short.maxdict = short.maxset = 20
        short.maxstring = short.maxother = 200
        cause = f"The left side was {short.repr(compared[0])[:300]}"
    return f"{place_of(error)}\n{cause}".lstrip()


def equal(left: Any, right: Any) -> bool:
    same = left == right
    compared[:] = [] if same else [left]
    return same


def execute(source: str, module: ModuleType, role: str, number: int | None = None) -> None:
    """Run the "preamble", the "solution" or a "test". A test's `assert a == b` uses `equal`."""
    file = role if number is None else f"{role} {number}"
    sources[file] = source, role
    tree = ast.parse(source, file)
    pending: list[Any] = [tree] if role == "test" else []
    for node in pending:
        match node:
            case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right])):
                name = ast.copy_location(ast.Name("__equal__", ast.Load()), node)
                node.test = ast.copy_location(ast.Call(name, [left, right], []), node)
        pending += [n for n in ast.iter_child_nodes(node) if not isinstance(n, ast.expr)]
    exec(compile(tree, file, "exec", dont_inherit=True), vars(module))


def imported(paths: dict[str, list[str]]) -> dict[str, Any]:
    """For each name, the module at its path, or the member of that module."""
    modules = {name: import_module(path[0]) for name, path in paths.items()}
    return {n: getattr(m, paths[n][1]) if paths[n][1:] else m for n, m in modules.items()}


def prepared(setup: dict[str, Any], name: str) -> ModuleType:
    """A new module in which the preamble has run."""
    module = sys.modules[name] = ModuleType(name)
    vars(module)["__builtins__"] = builtins
    for number, source in enumerate(setup["preamble"]):
        with suppress(ImportError):  # it matters only to a program that uses the package
            execute(source, module, "preamble", number)
    return module


class Names(dict[str, "Any"]):
    """The tests' builtins. A name that is not among them is looked up in the program."""

    def __init__(self, peer: Peer, known: dict[str, Any], defaults: dict[str, Any]) -> None:
        super().__init__(known)
        self.peer, self.defaults = peer, defaults

    def __missing__(self, name: str) -> Any:
        if not (found := self.peer.ask("lookup", name)):
            return self.defaults[name]
        if name[0].isupper() and isinstance(found[0], type):
            self.peer.named_classes.add(id(found[0]))
        return found[0]

    def member(self, name: str) -> Any:
        """What `from solution import name` gives."""
        with suppress(KeyError):
            return [] if name == "__all__" else self.__missing__(name)
        raise AttributeError(name)


def start_program(setup: dict[str, Any], module: ModuleType) -> Peer:
    """Fork the program's process, which waits for requests. Returns the tests' end."""
    if sys.platform == "linux":  # no other process may then read this one's memory
        __import__("ctypes").CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    names, down, up = vars(module), os.pipe(), os.pipe()
    classes = {
        name: value
        for name, value in names.items()
        if isinstance(value, type) and value.__module__ == "solution" and name not in setup["own"]
    }
    gc.freeze()  # or the fork copies all of our memory when it collects garbage
    child = os.fork()
    ours, theirs = ((up[0], down[1]), (down[0], up[1]))[:: 1 if child else -1]
    for descriptor in theirs:
        os.close(descriptor)
    peer = Peer(ours, bool(child), place_of)
    for name, cls in classes.items():
        peer.share(name, cls)
    if child:
        peer.child = child
        return peer

    def load() -> None:
        execute(setup["program"], module, "solution")
        names["__name__"] = "__main__"
        for name in classes:  # the program may have written a class of the preamble out again
            if isinstance(names.get(name), type):
                peer.share(name, names[name])

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    peer.operations |= {"load": load, "lookup": lambda n: (names[n],) if n in names else ()}
    peer.serve()
    os._exit(1)


def asserts(setup: dict[str, Any], job: dict[str, Any], module: ModuleType, peer: Peer) -> Any:
    names = vars(module)
    known = vars(builtins) | imported(job["imports"])
    hidden = {name: known.pop(name) for name in setup["own"] if name in known}
    for name in setup["own"]:
        names.pop(name, None)
    lookup = Names(peer, known, hidden if job["optional"] else {})
    names |= {"__name__": "__main__", "__equal__": equal, "__builtins__": lookup}
    solution = sys.modules["solution"] = ModuleType("solution")
    vars(solution)["__getattr__"] = lookup.member
    sys.modules["__main__"] = module
    sys.setrecursionlimit(10_000)  # tests compare long linked lists by recursion
    peer.ask("load")
    for name in setup["own"]:  # the preamble's helpers may call these too
        with suppress(KeyError):
            if callable(found := lookup[name]):  # a variable may change, so it is read at each use
                names[name] = found
    for number, case in enumerate(job["cases"]):
        compared.clear()
        try:
            execute(case, module, "test", number)
            yield {}
        except (Exception, SystemExit) as error:
            yield {"error": describe(error)}


def calls(setup: dict[str, Any], job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """These share the program's process, as the expected results are not in the sandbox."""
    module = prepared(setup, "solution")  # under this name, its `__main__` part is skipped
    execute(setup["program"], module, "solution")
    names, function = vars(module), job["function"]
    names["__name__"] = "__main__"
    if hasattr(names.get("Solution"), function):
        function = f"Solution().{function}"
    for case in job["cases"]:
        try:
            # A bare name is never one of the builtins, which may hold a function of that name.
            called = getattr(module, function) if function.isidentifier() else eval(function, names)
            yield {"found": json.dumps(called(*case), default=repr)}
        except Exception as error:
            yield {"error": describe(error)}


def scripts(setup: dict[str, Any], job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Run the program in a fork for each input, which is much quicker than a sandbox for each."""
    gc.freeze()
    for case in job["cases"]:
        with open(STDIN_FILE, "w+", errors="replace") as file:
            file.write(case)
            file.seek(0)
            os.dup2(file.fileno(), 0)
        if not (child := os.fork()):
            sys.stdin = open(0, closefd=False)  # noqa: SIM115
            # Python flushes only the current stdout, and a program may have put a buffer there.
            atexit.register(sys.stdout.flush)
            execute(setup["program"], prepared(setup, "__main__"), "solution")
            sys.exit()  # unlike os._exit, this waits for threads and flushes the output
        if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            sys.exit(code if code > 0 else 128 - code)
        yield {}


def main() -> None:
    # This read is unbuffered, so none of the tests is in memory yet.
    setup = json.loads(os.read(0, int(os.read(0, HEADER_BYTES))))
    try:
        vars(builtins).update(imported(setup["imports"]))
        if setup["kind"] == "asserts":
            module = prepared(setup, "solution")
            peer = start_program(setup, module)
            reports = asserts(setup, job := json.load(sys.stdin), module, peer)
        else:
            run = scripts if setup["kind"] == "stdin" else calls
            reports = run(setup, job := json.load(sys.stdin))
        out = os.dup(1)
        for report in reports:
            with open(out, "w", closefd=False) as file:
                file.write(f"{job['mark']}{json.dumps(report)}\n")
    except Exception as error:
        sys.exit(describe(error))
    os._exit(0)  # do not wait for any threads that the solution has left running
