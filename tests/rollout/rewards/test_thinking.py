"""Rewards and tools agree on which part of a response is thinking."""

import pytest

from glassloop.rollout.envs.tool_calls import parse_calls
from glassloop.rollout.rewards.choice import choice_reward
from glassloop.rollout.rewards.code_blocks import find_program
from glassloop.rollout.rewards.code_tests import read_tests
from glassloop.rollout.rewards.exact import exact_reward
from glassloop.rollout.rewards.maths import math_reward
from glassloop.rollout.thinking import without_thinking

TAGS = pytest.mark.parametrize("tags", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
# In each form, `(` opens a thinking block and `)` closes one.
FORMS = [
    ("X", "X"), ("(so)X", "\nX"), ("so)X", "X"), ("X(so)Done", "X\nDone"), ("(a)X(b)", "\nX\n"),
    ("(a(b)X", "\nX"), ("X\r\nDone", "X\nDone"), ("(X)", "\n"), ("X)", ""), ("(X", ""),
    ("X(so", ""), ("(a)X(b", ""),
]  # fmt: skip


def written(form, tags, content="X"):
    return form.translate(str.maketrans({"(": tags[0], ")": tags[1], "X": content}))


@TAGS
@pytest.mark.parametrize(("form", "kept"), FORMS)
def test_only_the_text_outside_thinking_is_kept(tags, form, kept):
    assert without_thinking(written(form, tags)) == kept


@TAGS
@pytest.mark.parametrize(("form", "kept"), FORMS)
def test_every_reward_and_the_tools_read_the_same_part(tags, form, kept):
    counts = "X" in kept
    for reward, gold in [(math_reward, "18"), (choice_reward, "B"), (exact_reward, "Paris")]:
        assert reward(written(form, tags, f"<answer>{gold}</answer>"), gold)["reward"] == counts
    block, tests = "```python\ndef f(): pass\n```", read_tests("assert f()", {})
    assert bool(find_program(written(form, tags, block), tests)) == counts
    assert len(parse_calls(written(form, tags, '<tool_call>{"name": "f"}</tool_call>'))) == counts
