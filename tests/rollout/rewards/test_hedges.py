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
    ". Alternatively, the answer might be Y.", ", Y, or Z.", " and/or Y", "\n\nor\n\nY",
    ". Another possibility is Y.", ", but I'm not sure; it could be Y.", ", though Y also works.",
    ", although Y is also a valid answer.",
]  # fmt: skip
DENIALS = [
    " is wrong.", " is not the answer.", " isn't correct.", ", which is incorrect.",
    ". Wait, that is wrong.", " cannot be right", "? No.", " can be ruled out.",
    " is not the correct value.", " is a distractor.", ". That's wrong.",
    "\n\nWait, that's not right.", ". Actually, no, it's Y.", ". Oops, I meant Y.",
]  # fmt: skip
REMARKS = [
    ".", ". Thanks for asking.", ", not Y.", ". Y is wrong.", ". Y would be too small.",
    ".\n\nAlternatively, Y boxes give the same.", ". That is not hard.", ", which is not obvious.",
    ". One might think of Y first.", ". Or, if you like, I can explain.",
    ". A common wrong answer is Y.", ". If it rained, the answer would be Y.",
    ".\n\nTo check the answer: Y is too small.",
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
        r"\boxed{X, \text{maybe } Y}", "Option X is wrong.", r"It's Y or \boxed{X}.",
        r"Y or \boxed{X}", r"Maybe Y, maybe \boxed{X}.", r"$\boxed{X} \quad \text{or} \quad Y$",
        r"Either \boxed{Y} or, more likely, \boxed{X}.", r"\boxed{Y} or maybe it's \boxed{X}",
        "It can't possibly be (X).", "It is unlikely to be (X).", "Option X fails.",
        "Option X doesn't work.", "I doubt it is X.", "We can rule out X.",
    ]  # fmt: skip
    assert earning(reward, values, forms) == []


@KINDS
def test_words_of_denial_that_are_about_something_else(reward, values):
    forms = [
        "There is no doubt that the answer is X.", r"Without a doubt the answer is \boxed{X}.",
        r"Statement \boxed{X} is false.", r"The outcome \boxed{X} is impossible.",
        r"It holds for each case except \boxed{X}.", r"The one she did not choose is \boxed{X}.",
        "The answer is X, which is incorrect because tin melts.", "Answer - X",
        "The answer is Y. Wait, that's wrong. It should be X.", '{"answer": "X"}',
        "So (X) is the correct answer: it fits", r"It is \boxed{X}, not \boxed{Y}.",
    ]  # fmt: skip
    assert earning(reward, values, forms) == forms


@pytest.mark.parametrize(
    "response",
    [
        "She has to discard 18 cards.", "The number of cards to discard is 18.",
        r"So we must exclude \boxed{18} numbers.", r"So \boxed{18} guests may be 21 or older.",
        r"She will finish on \boxed{18} May 2024.", r"\boxed{18}. Alternatively, $2(16-7) = 18$.",
        r"\boxed{18}. Otherwise, 3 eggs would be left.",
    ],
)  # fmt: skip
def test_a_problem_s_own_words_are_no_hedge(response):
    assert math_reward(response, 18)["reward"] == 1


@pytest.mark.parametrize(
    ("gold", "restated", "hedged"),
    [
        (r"\frac{1}{3}", [" or 0.333", " (or 33.3%)", ", or about 33%"], [" or 0.5", ", or 0.35"]),
        ("3.5", [", or 3 1/2"], [", or 3", " or about 4"]),
        (r"2\sqrt{2}", [", or 2.83"], [" or 7.5", ", or maybe 2.5", ", or 3"]),
        (r"\frac{\pi}{2}", [r", or $90^\circ$"], [r", or $\frac{\pi}{3}$"]),
        ("y = 2x + 3", [", or $2x - y + 3 = 0$"], [", or $y = 2x + 4$", " or $y = x^2$"]),
        ("24", [", or 2 dozen eggs", " dollars, or $168 a week"], [" apples or 23 pears"]),
    ],
)
def test_another_form_of_the_answer_is_no_hedge(gold, restated, hedged):
    earns = [x for x in restated + hedged if math_reward(rf"$\boxed{{{gold}}}${x}", gold)["reward"]]
    assert earns == restated


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("B\n\nTin is a metal, unlike option A.", "B"), ("B) Tin\n\nOption A is a gas.", "B"),
        ("B. Tin\n\nWhy:\nA. Neon is a gas.\nC. Air is too.", "B"), ("Answer: ✅ **B**", "B"),
        ("The answer is (B) I and II.", "B"), ("The answer is (B) Vitamin A or D.", "B"),
        ("Answer: D. A and C", "D"), ("Answer: (B) does not change", "B"),
        ("The answer is A as tin melts.", "A"), ("I choose B because neon isn't a metal.", "B"),
        ("A is a gas. That leaves B.", "B"), ("We are left with B.", "B"), ("My choice is B.", "B"),
        ("B\n\nWait, no. It is C.", "C"), ("B. Tin\n\nNo, sorry: C.", "C"),
        ("A. Neon\n\nB. Tin\n\nC. Sulphur", None), ("B and C are both correct.", None),
        (r"\boxed{B} and C", None), ("The answer is (B) Tin or (C) Sulphur.", None),
    ],
)  # fmt: skip
def test_letters_in_an_option_s_text_or_in_an_explanation_choose_nothing(response, letter):
    assert choice_reward(response, "B")["pred"] == letter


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
