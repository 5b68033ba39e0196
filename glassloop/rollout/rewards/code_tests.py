"""Reads a row's tests for the `code` reward, in whichever layout its data set uses."""

import ast
import json
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from glassloop.rollout.data.columns import find_field, from_cell, in_metadata, is_blank

COLUMNS = ("tests", "test", "test_list", "test_cases", "input_output")
SETUP = ("test_imports", "test_setup_code")
FUNCTION = ("entry_point", "fn_name", "func_name")
INPUT = ("input", "inputs", "stdin")
OUTPUT = ("output", "outputs", "expected_output", "stdout", "expected")
UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Tests:
    kind: Literal["asserts", "calls", "stdin"]
    cases: list[Any]  # for each test: its source, the function's arguments, or the input text
    expected: list[Any] = field(default_factory=list)  # these never enter the sandbox
    function: str | None = None
    stub: str = ""  # HumanEval's prompt, which ends with the function's signature
    preamble: list[str] = field(default_factory=list)  # statements for both program and tests


def read_tests(answer: Any, row: dict[str, Any]) -> Tests:
    """Raises ValueError, with the reason, unless the row has tests that can run and can fail."""
    tests = _first(row, COLUMNS) or from_cell(answer)
    function = str(_first(row, FUNCTION) or "") or None
    if not tests:
        raise ValueError("it has none")
    if isinstance(tests, dict):
        function = _first(tests, FUNCTION) or function
        inputs, outputs = _pair(tests)
        if not (isinstance(inputs, list) and isinstance(outputs, list)):
            inputs, outputs = [inputs], [outputs]
        if not 0 < len(inputs) == len(outputs):
            raise ValueError(f"they have {len(inputs)} inputs and {len(outputs)} outputs")
        pairs = list(zip(inputs, outputs, strict=True))
    elif isinstance(tests, list) and not all(isinstance(test, str) for test in tests):
        pairs = [_pair(test) for test in tests]
    else:
        parts = [*(_first(row, [name]) or "" for name in SETUP), tests]
        classes, cases = _asserts("\n".join(map(_lines, parts)), function)
        preamble, prompt = _preamble(row, function), str(row.get("prompt"))
        stub = prompt if preamble and f"def {function}(" in prompt else ""
        return Tests("asserts", cases, function=function, stub=stub, preamble=preamble + classes)
    if function:
        arguments, results = zip(*(_call(*pair) for pair in pairs), strict=True)
        preamble = _preamble(row, function)
        return Tests("calls", list(arguments), list(results), str(function), preamble=preamble)
    return Tests("stdin", [_lines(given) for given, _ in pairs], [_lines(out) for _, out in pairs])


def parsed(source: str) -> ast.Module | None:
    with suppress(*UNPARSABLE), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return None


def _preamble(row: dict[str, Any], function: str | None) -> list[str]:
    """The statements of a `prompt` that is Python, with imports and helpers for the function."""
    prompt = row.get("prompt")
    tree = parsed(prompt) if function and isinstance(prompt, str) else None
    kinds = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
    is_code = tree and any(isinstance(statement, kinds) for statement in tree.body)
    return [ast.unparse(statement) for statement in tree.body] if tree and is_code else []


def _take_node_classes(tree: ast.Module) -> list[str]:
    """Remove and return the classes, such as `ListNode`, that open the tests and only hold data.

    The program may use them too. The imports before them come along.
    """
    taken: list[str] = []
    imports: list[str] = []
    for statement in list(tree.body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            imports += [] if "solution" in (text := ast.unparse(statement)) else [text]
        elif isinstance(statement, ast.ClassDef):
            methods = {n.name for n in statement.body if isinstance(n, ast.FunctionDef)}
            has_fields = "__init__" in methods or statement.decorator_list
            is_plain = all(name.startswith("__") and name != "__call__" for name in methods)
            if has_fields and is_plain and not statement.bases:
                taken, imports = [*taken, *imports, ast.unparse(statement)], []
                tree.body.remove(statement)
        elif not isinstance(statement, ast.FunctionDef | ast.Expr):
            break
    return taken


def _first(fields: dict[str, Any], names: Sequence[str]) -> Any:
    values = (find_field(fields, name) for name in in_metadata(names))
    return next(filter(None, (from_cell(v) for v in values if not is_blank(v))), None)


def _pair(test: Any) -> tuple[Any, Any]:
    if isinstance(test, dict):  # Parquet gives each object the fields of all the others, as nulls
        sides = [[test[key] for key in keys if key in test] for keys in (INPUT, OUTPUT)]
        test = [min(side, key=lambda value: value is None) for side in sides if side]
    if not isinstance(test, list | tuple) or len(test) != 2:
        raise ValueError("a test is neither an assert nor an input with its output")
    return test[0], test[1]


def _lines(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError("an input or output is not text, and no fn_name names a function to call")
    return "\n".join(map(str, lines))


def _call(given: Any, result: Any) -> tuple[list[Any], Any]:
    if isinstance(given, str):
        with suppress(ValueError):  # LiveCodeBench gives a line of JSON for each argument
            given = [json.loads(line) for line in given.strip().split("\n")]
            result = json.loads(result) if isinstance(result, str) else result
    return list(given) if isinstance(given, list | tuple) else [given], result


def _asserts(source: str, function: str | None) -> tuple[list[str], list[str]]:
    """The node classes, and the tests: each statement that checks something, with those before."""
    if not (tree := parsed(source)):
        raise ValueError("they are neither valid Python nor valid JSON")
    nodes = list(ast.walk(tree))
    modules = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    modules += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)]
    for module in modules:
        if module.partition(".")[0] not in {*sys.stdlib_module_names, "solution"}:
            raise ValueError(f"they import {module}, and the sandbox has only the standard library")
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    checkers: set[str] = set()  # the functions that assert
    cases: list[str] = []
    classes, pending, calls = _take_node_classes(tree), "", []
    for statement in tree.body:
        pending += ast.unparse(statement) + "\n"
        if isinstance(statement, ast.ClassDef | ast.AsyncFunctionDef) or not any(
            isinstance(node, ast.Assert) or (isinstance(node, ast.Name) and node.id in checkers)
            for node in ast.walk(statement)
        ):
            continue
        if not isinstance(statement, ast.FunctionDef):
            cases, pending = [*cases, pending], ""
            continue
        checkers.add(name := statement.name)
        if name == "check" and name not in used:
            if not function:
                raise ValueError("they define check, but the row has no entry_point to give it")
            calls.append(f"check({function})")
        elif name.startswith("test") and name not in used and not statement.args.args:
            calls.append(f"{name}()")
    if calls:
        cases += [pending + calls[0], *calls[1:]]
    elif cases:
        cases[-1] += pending
    else:
        raise ValueError("they run no assert")
    return classes, cases
