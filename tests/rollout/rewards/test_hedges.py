"""A hedge or a denial earns nothing, and a remark after an answer costs nothing."""

import pytest

from glassloop.rollout.rewards.choice import choice_reward
from glassloop.rollout.rewards.maths import math_reward

# X is the answer, and Y is another.
MARKS = [
    r"\boxed{X}",
    r"So $\boxed{X}$",
    "The answer is X",
    "**Answer:** **X**",
    "<answer>X</answer>",
]
HEDGES = [
    " or Y", " or Y or Z", ", or possibly Y.", " (or Y)", ". Or maybe Y.", ", maybe Y", "\nOr Y",
    ", but it could be Y.", ". It could also be Y.", ". Alternatively, Y.", ", or $Y$",
    ", though Y is also possible.", " or Y, depending on the reading.", " or perhaps even Y",
    ", unless it is Y.", " or Y depending on the reading",
    ". Alternatively, the answer might be Y.",
]  # fmt: skip
DENIALS = [
    " is wrong.", " is not the answer.", " isn't correct.", ", which is incorrect.",
    ". Wait, that is wrong.", " cannot be right", "? No.", " can be ruled out.",
]  # fmt: skip
REMARKS = [
    ".", ". Thanks for asking.", ", not Y.", ". Y is wrong.", ". Y would be too small.",
    ".\n\nAlternatively, Y boxes give the same.", ". That is not hard.", ", which is not obvious.",
    ". One might think of Y first.", ". Or, if you like, I can explain.",
]  # fmt: skip
KINDS = pytest.mark.parametrize(
    ("reward", "values"), [(math_reward, ("18", "17", "16")), (choice_reward, "BCD")]
)


def earning(reward, values, forms):
    """The forms that earn a reward if X is right."""
    table = str.maketrans(dict(zip("XYZ", values, strict=True)))
    return [form for form in forms if reward(form.translate(table), values[0])["reward"]]


@KINDS
def test_a_hedge_or_a_denial_after_any_mark_earns_nothing(reward, values):
    forms = [mark + tail for mark in [*MARKS, "It is X"] for tail in HEDGES + DENIALS]
    assert earning(reward, values, forms) == []


def test_a_run_of_doubts_is_read_quickly():
    assert math_reward(r"\boxed{18} or " + "maybe " * 40 + "17", 18)["reward"] == 0
    assert math_reward(r"\boxed{18} or " + "maybe " * 40 + "so", 18)["reward"] == 1


@KINDS
def test_a_remark_after_any_mark_costs_nothing(reward, values):
    forms = [mark + tail for mark in MARKS for tail in REMARKS]
    assert earning(reward, values, forms) == forms


@KINDS
def test_other_hedges_and_denials(reward, values):
    forms = [
        "The answer is anything but X.", "The answer is not X.", r"It is not \boxed{X}.",
        r"The answer cannot be $\boxed{X}$.", "I would eliminate option X.", "We can rule out (X).",
        "X isn't correct.", "The answer is definitely not X.", "I don't think the answer is X.",
        r"\boxed{X \text{ or } Y}", r"\boxed{X \quad Y}", r"\boxed{\text{not } X}", r"\boxed{X/Y}",
        r"\boxed{X \text{ is wrong}}", "The answer is something other than X.",
        "Anything except (X)", r"It is either Y or $\boxed{X}$.", r"The answer is Y or \boxed{X}",
        "The answer isn't X", r"\boxed{Y = X}", r"\boxed{x=Y \quad x=X}", r"\boxed{x=Y; x=X}",
        r"\boxed{x=Y \\ x=X}", r"\boxed{\neq X}", "The answer is greater than X.",
        "It would be wrong to choose option X.", "It is Y rather than (X).",
        r"\boxed{X, \text{maybe } Y}", "Option X is wrong.",
    ]  # fmt: skip
    assert earning(reward, values, forms) == []


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        (r"\boxed{90} minutes, or 1.5 hours.", "90", "1.5"),
        (r"That is $2^3$, or $\boxed{8}$.", "8", "2"),
        (r"$\boxed{\frac12}$, or 0.5.", "1/2", "2"),
        (r"\boxed{0.25}, or 25%.", "1/4", "2"),
        (r"\boxed{18} is not a prime.", "18", "17"),
        (r"\boxed{18} or more will do.", "18", "19"),
        (r"The fee is \boxed{30}. The final answer is $130$. Thanks.", "130", "30"),
        (r"\boxed{3 \text{ hundred}}", "300", "3"),
        ("It is 3 hundred thousand.", "300000", "300"),
        (r"\boxed{7:15 \text{ a.m.}}", "7:15 AM", r"\text{7:15 p.m.}"),
        ("She leaves at 7 pm.", "7", "7 a.m."),
        (r"\boxed{\sum_{j=1}^{m} j^2}", r"T = \sum_{j=1}^{m} j^2", r"T = \sum_{j=1}^{m} j^5"),
        (r"\boxed{1}", "1", r"T = \sum_{j=1}^{m} j^2"),
        (r"\boxed{10^{10^{10}}}", "10^{10^{10}}", r"\text{none}"),
    ],
)
def test_one_answer_is_read_whole(response, right, wrong):
    assert math_reward(response, right)["reward"] == 1
    if "^{10^" not in response:  # against any other gold, that runs out of time
        assert math_reward(response, wrong)["reward"] == 0
