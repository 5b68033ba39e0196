"""Responses that graders are known to get wrong, through the same path as in training."""

import pytest
from support.sandboxes import isolated

from glassloop.configs.schema import RewardConfig
from glassloop.rollout.rewards.code import code_reward
from glassloop.rollout.rewards.grader import Grader
from glassloop.trajectory import Problem

SUM = r"T = \sum_{j=1}^{m} j^2"
FEE = r"The fee is \boxed{30}, on top of 100. The final answer is $130$."
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
MATH = [
    (SUM, r"\boxed{T = \sum_{j=1}^{m} j^5}", 0),
    (SUM, r"\boxed{1}", 0),
    # Equations are not equal merely because neither has a solution.
    (r"I=-\frac{2}{3} e^{-t} \sin 3t", r"\boxed{x+1=x}", 0),
    (r"I=-\frac{2}{3} e^{-t} \sin 3t", r"\boxed{I=-\frac{2 \sin 3t}{3} e^{-t}}", 1),
    ("x^2+y^2=-4", r"\boxed{x^2+y^2=-5}", 0),
    ("e^x=0, y=2", r"\boxed{x+1=x, y=2}", 0),
    ("y=2x+1", r"\boxed{4x-2y+2=0}", 1),
    ("130", FEE, 1),
    ("130", f"{FEE} Thanks for asking.", 1),
    ("30", f"{FEE} Thanks for asking.", 0),
    (r"\text{7:15 p.m.}", r"\boxed{7:15 \text{ a.m.}}", 0),
    ("12", "[THINK]Could it be 11? Or is it 12", 0),
    ("12", f"{ANALYSIS}Could it be 11? Or is it 12", 0),
    ("12", rf"{ANALYSIS}Try \boxed{{11}}. No, one more.{FINAL}It comes to 12.", 1),
    ("12", r"<think>Try \boxed{11}. No, one more.</think>It comes to 12.", 1),
    ("18", r"\boxed{18} or 17 or 16 or 19", 0),
    ("18", r"\boxed{18}, or possibly 17.", 0),
    ("18", r"\boxed{x=17 \quad x=18}", 0),
    ("18", "The answer is anything but 18.", 0),
    ("3", r"\boxed{3 \text{ hundred}}", 0),
    ("300", r"\boxed{3 \text{ hundred}}", 1),
]
CHOICE = [
    ("B", r"\boxed{B \text{ or } C}", 0),
    ("B", r"\boxed{B} or C or D or A", 0),
    ("B", "B isn't correct.", 0),
    ("B", "I would eliminate option B.", 0),
    ("B", "I would pick option B.", 1),
]
TOO_SLOW = [("18", r"\boxed{10^{10^{10}}}", 0), ("18", "x = " + "1 + " * 8000, 0)]


@pytest.mark.parametrize(
    ("name", "cases", "seconds"),
    [("math", MATH, 30), ("choice", CHOICE, 30), ("math", TOO_SLOW, 1)],
    ids=["math", "choice", "too slow"],
)
def test_answers(name, cases, seconds):
    with Grader(RewardConfig(name=name, workers=1, timeout_s=seconds)) as grader:
        for gold, response, right in cases:
            problem = Problem("0", "made", None, "?", gold, {})
            assert grader.submit(problem, response).result().score == right, response[:80]


EQUAL = "class A:\n    def __eq__(self, other): return {}\ndef f(x): return {}"
NEAR = "class A:\n    def __sub__(self, other): return 0\ndef f(x): return A()"
STARTER = "class Solution:\n    def total(self, xs: List[int]) -> int:"
TOTAL = f"{STARTER}\n        return sum(xs)"
WITH_IMPORTS = {
    "prompt": "from typing import List\n",
    "entry_point": "Solution().total",
    "test": "def check(candidate):\n    assert candidate(xs=[1, 2]) == 3\n",
}
WITHOUT_IMPORTS = {
    "prompt": f"Complete:\n{STARTER}",
    "input_output": {"fn_name": "total", "inputs": ["[1, 2]"], "outputs": ["3"]},
}
PROGRAMS = [
    (EQUAL.format(1, "A()"), {"tests": ["assert f(1) == 2"]}, 0),
    (EQUAL.format(True, "(A(), A())"), {"tests": ["assert f(1) == (2, 3)"]}, 0),
    (NEAR, {"tests": ["assert abs(f(1) - 2.5) < 1e-6"]}, 0),
    ("def set(x): return 0\nf = set", {"tests": ["assert set(f(1)) == set((4, 5))"]}, 0),
    ("print(int(open('/dev/stdin').read()) + 1)", {"tests": [{"input": "1", "output": "2"}]}, 1),
    (TOTAL, WITH_IMPORTS, 1),
    (TOTAL, WITHOUT_IMPORTS, 1),
]


@pytest.mark.parametrize(("program", "row", "right"), PROGRAMS, ids=range(len(PROGRAMS)))
def test_programs(program, row, right):
    assert code_reward(f"```python\n{program}\n```", None, row, isolated())["reward"] == right
