"""The source that the `code` reward runs in the sandbox. It prints a report after each test."""

import ast
import gc
import json
import os
import reprlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

sources: dict[str, tuple[str, str]] = {}  # each text that was run and its role, by its label
compared: list[Any] = []  # the left side of the `assert a == b` that has just failed


def describe(error: BaseException) -> str:
    """The exception, with the last line that it passed in the tests and in the solution."""
    places, trace = {}, error.__traceback__
    while trace:
        if (file := trace.tb_frame.f_code.co_filename) in sources:
            source, role = sources[file]
            line = source.split("\n")[(trace.tb_lineno or 1) - 1].strip()[:300]
            is_test = role != "solution"
            places[is_test] = f"Failed: {line}" if is_test else f"Line {trace.tb_lineno}: {line}"
        trace = trace.tb_next
    cause = f"{type(error).__name__}: {str(error)[:300]}".removesuffix(": ")
    if compared and isinstance(error, AssertionError):
        short = reprlib.Repr()
        short.maxlist = short.maxtuple = short.maxdict = short.maxset = 20
        short.maxstring = short.maxother = 200
        cause = f"The left side was {short.repr(compared[0])[:300]}"
    return "\n".join([*places.values(), cause])


def equal(left: Any, right: Any) -> bool:
    # An object that claims to equal anything would pass every test.
    same = left == right and not any((side == object()) is True for side in (left, right))
    compared[:] = [] if same else [left]
    return same


def execute(source: str, module: ModuleType, role: str, number: int | None = None) -> None:
    """Run the "stub", the "solution" or a "test". A test's `assert a == b` goes through `equal`."""
    file = role if number is None else f"{role} {number}"
    sources[file] = source, role
    tree = ast.parse(source, file)
    for node in ast.walk(tree) if role == "test" else ():
        match node:
            case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right])):
                node.test = ast.Call(ast.Name("__equal__", ast.Load()), [left, right], [])
                ast.fix_missing_locations(node)
    exec(compile(tree, file, "exec"), vars(module))


def in_process(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    module = sys.modules["solution"] = ModuleType("solution")  # so its `__main__` part is skipped
    execute(job["stub"], module, "stub")
    execute(job["program"], module, "solution")
    names = vars(module)
    names |= {"__name__": "__main__", "__equal__": equal}
    for number, case in enumerate(job["cases"]):
        compared.clear()
        try:
            if job["kind"] == "asserts":
                execute(case, module, "test", number)
                yield {}
            else:
                is_method = job["function"] not in names and "Solution" in names
                owner = names["Solution"]() if is_method else module
                yield {"found": json.dumps(getattr(owner, job["function"])(*case), default=repr)}
        except Exception as error:
            yield {"error": describe(error)}


def as_scripts(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Run the program in a fork for each input, which is much quicker than a sandbox for each."""
    gc.freeze()  # or each fork copies all of our memory when it collects garbage on its way out
    for case in job["cases"]:
        with open(".input", "w+", errors="replace") as file:
            os.remove(".input")
            file.write(case)
            file.seek(0)
            os.dup2(file.fileno(), 0)
        if not (child := os.fork()):
            sys.stdin = open(0, closefd=False)  # noqa: SIM115
            module = sys.modules["__main__"] = ModuleType("__main__")
            execute(job["program"], module, "solution")
            sys.exit()  # unlike os._exit, this waits for threads and flushes the output
        if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            sys.exit(code if code > 0 else 128 - code)
        yield {}


def main() -> None:
    job, out = json.load(sys.stdin), os.dup(1)
    try:
        for report in as_scripts(job) if job["kind"] == "stdin" else in_process(job):
            with open(out, "w", closefd=False) as file:
                file.write(f"{job['mark']}{json.dumps(report)}\n")
    except Exception as error:
        sys.exit(describe(error))
    os._exit(0)  # do not wait for any threads that the solution has left running


if __name__ == "__main__":
    main()
