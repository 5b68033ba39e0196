"""The `code` reward: 1 if the response's program passes all of the row's tests."""

import json
import math
import secrets
from contextlib import suppress
from typing import Any

from glassloop.rollout.rewards import harness
from glassloop.rollout.rewards.code_blocks import find_program
from glassloop.rollout.rewards.code_names import missing_imports, sort_names
from glassloop.rollout.rewards.code_tests import Tests, read_tests
from glassloop.rollout.rewards.harness.main import HEADER_BYTES
from glassloop.rollout.sandbox import Sandbox
from glassloop.text import shortened

NO_PROGRAM = "No program was found. Give the solution in a ```python block."


def code_reward(
    response: str, answer: Any, row: dict[str, Any], sandbox: Sandbox
) -> dict[str, Any]:
    try:
        tests = read_tests(answer, row)
    except ValueError as error:
        raise ValueError(f"the row's tests cannot be used: {error}") from None
    program = find_program(response, tests)
    failures = [NO_PROGRAM] if program is None else _failures(program, tests, sandbox)
    feedback = next(filter(None, failures), None)
    return {
        "reward": float(feedback is None),
        "feedback": feedback,
        "incorrect_format": float(program is None),
        "pass_fraction": failures.count(None) / len(tests.cases),
    }


def _failures(program: str, tests: Tests, sandbox: Sandbox) -> list[Any]:
    """For each test that was reached, the feedback on its failure, or None if it passed."""
    # Each report starts with this secret mark, so a program cannot pass by exiting or printing.
    mark = secrets.token_hex(16)
    # Neither the reports nor a long right answer may use up the output limit.
    spare = 1500 * len(tests.cases) + 2 * len(json.dumps(tests.expected, default=repr))
    result = sandbox.run(harness.source(), _job(program, tests, mark), spare_bytes=spare)
    printed, *parts = result.stdout.split(mark)
    failures = []
    for number, part in enumerate(parts[: len(tests.cases)]):
        line, _, following = part.partition("\n")
        try:
            report = json.loads(line)
        except ValueError:  # a limit has cut the report off
            break
        if "error" in report:
            failure = report["error"] or "The test failed."
        else:
            failure = _difference(tests, number, report.get("found", printed))
        failures.append(failure and _given(tests, number) + failure)
        printed = following
    if len(failures) < len(tests.cases):
        ending = f"The program {result.failure or 'exited before the tests were over'}."
        stderr = shortened(result.stderr.strip(), 600)
        failures.append(_given(tests, len(failures)) + f"{ending}\n{stderr}".strip())
    return failures


def _job(program: str, tests: Tests, mark: str) -> str:
    """The harness's input: first what the program's process may know, and then the tests."""
    preamble = "\n".join(tests.preamble)
    imports = missing_imports(program) | missing_imports(preamble)
    setup: dict[str, Any] = {"kind": tests.kind, "preamble": tests.preamble, "program": program}
    job: dict[str, Any] = {"cases": tests.cases, "function": tests.function, "mark": mark}
    if tests.kind == "asserts":
        names = sort_names("\n".join(tests.cases), preamble, tests.function)
        setup["own"] = sorted(names.own)
        job |= {"imports": names.imports, "optional": names.optional}
    first = json.dumps(setup | {"imports": imports})
    return f"{len(first):{HEADER_BYTES}}{first}{json.dumps(job, default=repr)}"


def _difference(tests: Tests, number: int, found: str) -> str | None:
    if tests.kind == "asserts":
        return None
    expected = tests.expected[number]
    if tests.kind == "stdin":
        a, b = ([line.split() for line in text.strip().split("\n")] for text in (found, expected))
        same = _same(a, b, text=True)
    else:
        expected = json.dumps(expected, default=repr)
        try:
            value, wanted = json.loads(found), json.loads(expected)
        except (ValueError, RecursionError):  # a number or a nesting too large to read
            same = found == expected
        else:
            # APPS wraps every result in a list.
            wrapped = all(isinstance(item, list) and len(item) == 1 for item in tests.expected)
            same = _same(value, wanted) or (wrapped and _same([value], wanted))
    return None if same else f"Expected: {_shown(expected)}\nFound: {_shown(found)}"


def _same(found: Any, expected: Any, text: bool = False) -> bool:
    """Equality that allows rounding where a decimal is expected. With `text`, values are words."""
    if found == expected:
        return True
    if isinstance(found, list) and isinstance(expected, list):
        pairs = zip(found, expected, strict=True)
        return len(found) == len(expected) and all(_same(a, b, text) for a, b in pairs)
    if "." in expected if text else isinstance(expected, float) and isinstance(found, int | float):
        with suppress(ValueError, OverflowError):
            return math.isclose(float(found), float(expected), rel_tol=1e-9, abs_tol=1e-6)
    return False


def _given(tests: Tests, number: int) -> str:
    case = tests.cases[number]
    if tests.kind == "calls":
        return f"Call: {tests.function}({_shown(repr(case)[1:-1])})\n"
    return f"Input: {_shown(case)}\n" if tests.kind == "stdin" else ""


def _shown(text: str) -> str:
    return shortened(text.strip(), 300) or "(nothing)"
