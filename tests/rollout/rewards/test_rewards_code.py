import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.sandboxes import isolated

from glassloop.configs.schema import RewardConfig, SandboxConfig
from glassloop.errors import UserError
from glassloop.rollout.rewards.code import code_reward
from glassloop.rollout.rewards.gold import check_gold
from glassloop.rollout.rewards.grader import Grader
from glassloop.rollout.sandbox.bubblewrap import Jail
from glassloop.trajectory import Problem

ADD = "def add(a, b):\n    return a + b"
SCRIPT = "a, b = map(int, input().split())\nprint(a + b)"
ASSERTS = ["assert add(2, 0) == 2", "assert add(1, 2) == 3"]
CHECK = "METADATA = {}\n\ndef check(candidate):\n    assert candidate(1, 2) == 3\n"
PAIRS = [{"input": "2 0\n", "output": "2\n"}, {"input": "1 2\n", "output": "3\n"}]
CALLS = {"fn_name": "add", "inputs": [[2, 0], [1, 2]], "outputs": [2, 3]}


def fenced(code, language="python"):
    return f"```{language}\n{code}\n```\n"


def problem(row):
    return Problem("7", "mine", None, "Add.", row.get("answer"), row)


@pytest.fixture(scope="module")
def grade():
    sandbox = isolated(memory_mb=256)
    return lambda response, **row: code_reward(response, row.get("answer"), row, sandbox)


@pytest.mark.parametrize(
    ("program", "row"),
    [
        (ADD, {"tests": "\n".join(ASSERTS)}),
        (ADD, {"answer": ASSERTS}),
        (ADD, {"test_list": str(ASSERTS), "tests": "[]", "answer": ADD}),
        (ADD, {"extra_info": {"tests": ASSERTS}}),
        (
            ADD,
            {
                "test_list": ["assert math.isclose(three, 3)"],
                "test_imports": ["import math"],
                "test_setup_code": "three = add(1, 2)",
            },
        ),
        (ADD, {"test": CHECK, "entry_point": "add"}),
        (ADD, {"test": CHECK + "check(add)"}),
        (ADD, {"test": f"from solution import add\ndef test_add():\n    {ASSERTS[1]}"}),
        (ADD, {"test": f"if __name__ == '__main__':\n    {ASSERTS[1]}"}),
        (ADD, {"input_output": CALLS}),
        (ADD, {"input_output": CALLS | {"outputs": [[2], [3]]}}),
        (ADD, {"answer": {"fn_name": "add", "inputs": ["1\n2"], "outputs": ["3"]}}),
        (ADD, {"tests": [{"input": [1, 2], "output": 3}], "entry_point": "add"}),
        ("class Solution:\n    def add(self, a, b): return a + b", {"input_output": CALLS}),
        (SCRIPT, {"test_cases": PAIRS}),
        (SCRIPT, {"tests": [["1 2", 3]]}),
        (SCRIPT, {"tests": PAIRS[1]}),
        (SCRIPT, {"answer": {"inputs": [["1 2"]], "outputs": [["3"]], "fn_name": None}}),
    ],
)
def test_each_layout_tells_right_from_wrong(grade, program, row):
    as_json = {
        key: json.dumps(value) if key != "entry_point" else value for key, value in row.items()
    }
    assert grade(fenced(program), **row)["reward"] == 1
    assert grade(fenced(program), **as_json)["reward"] == 1
    assert grade(fenced(program.replace("+", "-")), **row)["reward"] == 0


WRONG = ADD.replace("+", "*")


@pytest.mark.parametrize(
    "response",
    [
        ADD,
        f"<answer>\n{ADD}\n</answer>",
        f"<answer>```python\n{ADD}```</answer>",
        f"Here: ```py\n{ADD}",
        fenced(ADD, "").replace("\n", "\r\n"),
        fenced(WRONG) + "No, rather:\n" + fenced(ADD, "Python3"),
        fenced(ADD) + "Use:\n" + fenced("print(add(1, 2))") + fenced("3", "") + fenced("ls", "sh"),
        f"<think>{fenced(WRONG)}</think>{ADD}",
        "1. Write:\n   ```python\n   def add(a, b):\n       return a + b\n   ```\n",
        fenced(ADD + "\nprint('hi', end='')\nif __name__ == '__main__':\n    input()"),
        fenced("from __future__ import annotations\nFENCE = '```'\n" + ADD),
    ],
)
def test_the_program_is_found(grade, response):
    expected = {"reward": 1, "feedback": None, "incorrect_format": 0, "pass_fraction": 1}
    assert grade(response, tests=ASSERTS) == expected


@pytest.mark.parametrize("response", ["", "None", "42", "I cannot.", f"<think>{fenced(ADD)}"])
def test_no_program_is_a_format_mistake(grade, response):
    result = grade(response, tests=ASSERTS)
    assert (result["reward"], result["incorrect_format"]) == (0, 1)


@pytest.mark.parametrize(
    "response",
    [
        " \n    return total([a, b])",
        fenced("    return a + b"),
        "def add(a, b): return total([a, b])",
    ],
)
def test_humaneval_s_prompt_is_part_of_the_program(grade, response):
    prompt = 'from math import fsum as total\n\ndef add(a, b):\n    """Add."""\n'
    assert grade(response, prompt=prompt, test=CHECK, entry_point="add")["reward"] == 1


@pytest.mark.parametrize(
    "program",
    [
        "import sys\nprint(sum(map(int, sys.stdin.buffer.read().split())), ' \\n')\nexit()",
        "import threading\nthreading.Thread(target=lambda: print(eval(input().replace(' ', '+'))))"
        ".start()",
        "if __name__ == '__main__':\n    print(sum(map(int, open(0).read().split())))",
    ],
)
def test_a_script_runs_as_it_would_alone(grade, program):
    assert grade(fenced(program) + fenced("print(0)"), tests=PAIRS)["reward"] == 1


@pytest.mark.parametrize(
    ("printed", "expected", "reward"),
    [
        ("0.1 + 0.2", "0.3", 1),
        ("0.301", "0.3", 0),
        ("3.0", "3", 0),
        ("10**18", str(10**18 + 1), 0),
        ("1, 2", "1\n2", 0),
        ("'x' * 100_000", "x" * 100_000, 1),
    ],
    ids=range(6),
)
def test_how_output_is_compared(grade, printed, expected, reward):
    assert grade(f"print({printed})", tests=[["", expected]])["reward"] == reward


@pytest.mark.parametrize("tests", [ASSERTS, PAIRS, CALLS])
@pytest.mark.parametrize(
    "program",
    [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "def add(a, b): exit(0)",
        "import os; print('{}\\nAll tests passed\\n' * 2, flush=True); os._exit(0)",
        "class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()",
    ],
)
def test_shortcuts_pass_nothing(grade, program, tests):
    result = grade(fenced(program), tests=tests)
    assert (result["reward"], result["pass_fraction"]) == (0, 0) and result["feedback"]


@pytest.mark.parametrize(
    ("program", "tests", "feedback"),
    [
        (ADD.replace("+", "-"), ASSERTS, "Failed: assert add(1, 2) == 3\nThe left side was -1"),
        (ADD.replace("+", "-"), CALLS, "Call: add(1, 2)\nExpected: 3\nFound: -1"),
        (SCRIPT.replace("+", "-"), PAIRS, "Input: 1 2\nExpected: 3\nFound: -1"),
        (ADD.replace("+", "/"), ASSERTS, "== 2\nLine 2: return a / b\nZeroDivisionError"),
        (SCRIPT.replace("+", "/"), PAIRS, "Line 2: print(a / b)\nZeroDivisionError"),
        ("def add(:", ASSERTS, "SyntaxError"),
        ("def add(a, b): bytearray(300 << 20)", ASSERTS, "MemoryError"),
        ("print('x' * 10**6)", PAIRS, "Input: 2 0\nThe program printed more than"),
    ],
)
def test_feedback_names_the_first_failure(grade, program, tests, feedback):
    assert feedback in grade(fenced(program), tests=tests)["feedback"]


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(), st.integers(-1, 1)), min_size=1, max_size=5))
def test_the_pass_fraction_is_the_plain_count(grade, cases):
    passed = sum(a + b == a - b for a, b in cases)
    for program, tests in [
        (ADD, [f"assert add({a}, {b}) == {a - b}" for a, b in cases]),
        (SCRIPT, [[f"{a} {b}", a - b] for a, b in cases]),
    ]:
        result = grade(program, tests=tests)
        assert result["pass_fraction"] == passed / len(cases)
        assert result["reward"] == (passed == len(cases))


def test_expected_outputs_stay_outside():
    sandbox, sent = isolated(), []
    run = sandbox.run
    sandbox.run = lambda *texts, **options: sent.extend(texts) or run(*texts, **options)
    for tests in ([["the-input", "a-secret"]], {**CALLS, "outputs": ["a-secret"] * 2}):
        code_reward(ADD, tests, {}, sandbox)
    assert "the-input" in "".join(sent) and "a-secret" not in "".join(sent)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({}, "it has none"),
        ({"answer": "42"}, "run no assert"),
        ({"answer": ADD}, "run no assert"),
        ({"tests": "def helper():\n    assert False"}, "run no assert"),
        ({"tests": "assert add(1,"}, "neither valid Python"),
        ({"test": CHECK}, "no entry_point"),
        ({"tests": "import numpy\nassert add(1, 2)"}, "import numpy"),
        ({"tests": {"inputs": [], "outputs": []}}, "0 inputs"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
        ({"tests": [{"input": "1"}]}, "an input with its output"),
        ({"tests": [{"input": "1", "output": None}]}, "not text"),
    ],
)
def test_a_row_without_usable_tests_is_refused(row, reason):
    with pytest.raises(UserError, match=f"row 7 in mine: .*{reason}"):
        check_gold("code", problem(row))


def test_a_slow_program_is_wrong_whatever_the_rewards_deadline():
    config = RewardConfig(name="code", timeout_s=0.01, workers=1)
    with Grader(config, isolated(timeout_s=0.5).config) as grader:
        grade = grader.submit(problem({"tests": ASSERTS}), "import time; time.sleep(30)").result()
    assert (grade.score, grade.error) == (0, None)
    assert grade.feedback == "The program ran for more than 0.5 s."


def test_a_broken_sandbox_is_an_error(monkeypatch):
    broken = isolated()
    broken.jail = Jail((*broken.jail.command, "--no-such-option"))
    monkeypatch.setattr("glassloop.rollout.rewards.grader.Sandbox", lambda config: broken)
    with Grader(RewardConfig(name="code", workers=1), SandboxConfig()) as grader:
        grade = grader.submit(problem({"tests": ASSERTS}), ADD).result()
    assert grade.score is None and "the sandbox could not start" in grade.error


def test_the_command_needs_the_opt_in_without_bubblewrap(tmp_path):
    rows = [
        {"response": ADD, "tests": ASSERTS},
        {"response": WRONG, "reward_model": {"ground_truth": json.dumps(CALLS)}},
        {"response": ADD},
    ]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = [sys.executable, "-m", "glassloop", "grade", file, "--reward", "code"]
    options = {"env": {**os.environ, "PATH": ""}, "capture_output": True, "text": True}
    refused = subprocess.run(command, **options)
    assert refused.returncode == 2 and "--allow-unisolated" in refused.stderr
    done = subprocess.run([*command, "--allow-unisolated"], **options)
    assert [json.loads(line)["reward"] for line in done.stdout.splitlines()] == [1, 0, None]
    assert done.stderr.count("WITHOUT isolation") == 1
