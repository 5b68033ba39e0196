import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassloop.rollout.rewards import maths
from glassloop.rollout.rewards.choice import choice_reward
from glassloop.rollout.rewards.exact import exact_reward
from glassloop.rollout.rewards.maths import math_reward


def score(response, answer, reward=math_reward):
    return reward(response=response, answer=answer, row={})["reward"]


def box(text):
    return rf"Hence $\boxed{{{text}}}$."


FORMS = [
    "N", "N.", "#### N", "3 + 4 = 7\n#### N\n\nQuestion: what is 2 + 2?", "So 3 are left.\nA: N",
    "<answer>N</answer> for 3 days", "<answer>\nShe earns $N.\n</answer>", r"\fbox{N}",
    r"<answer>\boxed{N}</answer>", r"$\boxed N$", r"\boxed{\textbf{N}}", r"\boxed{\$N}",
    r"\boxed{N \text{ cm}^2}", r"\boxed{N\,\mathrm{m/s}}", r"\boxed{N\%}", r"\boxed{N^{\circ}}",
    r"\boxed{x = N}", r"\boxed{\text{N apples}}", r"\boxed{\boxed{N}}", "The answer is N.",
    "The answer is N. That took 3 steps.", "The answer is N because 3 are left.",
    "The answer is N dollars for 3 days.", "The answer is N (3 boxes).",
    "The answer is 3 + 4 * 5 = N", "**Answer:** $N", "**Answer**: **N** km/h",
    "**Final Answer:**\n\nN%", "Answer: Nkg", "## Final Answer\nN\n\nIt took 3 steps.",
    "The final answer is $N$. I hope it is correct.", "The answer is:\n\\[\nN\n\\]",
    "Answer: In 3 days she earns $N.", "She pays $3 and gets $N.", "It covers **N** m^2.",
    "After day 3, N remain.", r"So \(y = N\) is the value of $y$.",
    "#### Step 1: add 3\nThat makes N.", "#### Final answer: N", "It is N. This answer is correct.",
    r"First \boxed{3}. Wait, that is wrong: \boxed{N}", r"\boxed{3} is a slip. The answer is N.",
    "\\boxed{N}\nThe answer is 3 more than before.", r"\boxed{N}, \boxed{N}",
    "It is 3.\r\nA: N\r\n", r"<think>\boxed{3}</think>It is N", r"so \boxed{3}</think>It is N",
    "The answer is N, not 3.", "Answer: She starts with 3.\n#### N",
    "The answer is N. This answer is based on 3 steps.",
    "Answer:\n1. She sold 3.\nSo she sold N in all.", "#### **N**\nI used 3 steps", "Answer: N!",
    r"\[ \text{Total} = 3 + 4 = N \text{ clips} \]", "<answer>N</answer> Use <answer> tags.",
    '{"answer": "N", "steps": 3}', "So it is N and not 3.", r"\boxed{N} goes in \boxed{}",
]  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_math_reads_the_final_answer(form):
    for written, value in [("18", "18"), ("1,080.00", "1080"), ("−2.5", "-2.5")]:
        result = math_reward(form.replace("N", written), value, {})
        assert result == {"reward": 1, "pred": value, "incorrect_format": 0}
        assert score(form.replace("N", written), 3) == 0


@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{17} or \boxed{18}", r"$\boxed{17}$, $\boxed{18}$", "\\boxed{17}\n\\boxed{18}",
        r"\boxed{17, 18}", r"\boxed{17 \text{ or } 18}", r"$\boxed{18}$ or 17.", "17 or 18",
        "The answer is 18 or 17.", "The answer is either 17 or 18", "#### 17\n#### 18", "17 18",
        "The answer is 18 dollars, or maybe 17 dollars.", "<answer>17</answer><answer>18</answer>",
        "It is one of 16, 17, 18.", "The answer is 17. The answer is 18.", r"\boxed{18 \pm 1}",
        "x = 17 or x = 18", "The answer is 17-18", "The answer is 18 (or 17)",
    ],
)  # fmt: skip
def test_hedging_earns_nothing(response):
    assert score(response, 17) == score(response, 18) == 0


@pytest.mark.parametrize(
    "response", ["", "I do not know.", r"<think>\boxed{18}", r"18, so \boxed{18", r"Use \boxed{}."]
)
def test_no_answer_is_a_format_failure(response):
    assert math_reward(response, 18, {}) == {"reward": 0, "pred": None, "incorrect_format": 1}


@pytest.mark.parametrize(
    ("gold", "same", "other"),
    [
        (r"\frac13", "2/6", "0.333333333333333333"), ("1000000", "10^6", "1000000.1"),
        ("0.0000001", r"1 \times 10^{-7}", "0.0000002"), (r"10,\!080", "10{,}080", "10.08"),
        (r"\frac{1}{2^{99}}", "2^{-99}", "2^{-100}"),
        (r"\sqrt2", r"2^{0.5}", "1.41421356237309505"), (r"137 \frac{1}{2}", "137.5", "68.5"),
        (r"-1\frac{4}{5}", "-1 4/5", "-0.2"), ("52_8", "52_{8}", "52_9"),
        (r"90^\circ", r"90 \text{ degrees}", "-90"), (r"\$32,\!348", "32348", "32"),
        (r"25\%", "0.25", r"0.25\%"), ("1800000", "1.8 million", "1.8"),
        (r"\frac{270}7\text{ degrees}", r"\dfrac{270}{7}", "270"),
        (r"864 \mbox{ inches}^2", "864", "2"), (r"\text{east}", "East", r"\text{seat}"),
        (r"\text{(C)}", "C", r"\text{(B)}"), ("x=5", "5", "x=6"),
        ("y = 2x + 3", "y - 3 = 2x", "y = 2x"), ("2t", "t+t", "2"),
        ("1,-2", r"-2 \text{ and } 1", "1"), ("3, 5, 7", "7,5,3", "3, 5"), ("4ab", "4ba", "4"),
        (r"1 \pm \sqrt{19}", r"1-\sqrt{19}, 1+\sqrt{19}", r"1+\sqrt{19}"),
        (r"\{1\pm\sqrt{5},-2\}", r"-2, 1+\sqrt5, 1-\sqrt5", "-2"),
        ("(3,4]", r"3 < x \le 4", "(3,4)"), (r"x \in [-2,7]", "[-2, 7]", "[-2, 7)"),
        (r"(0,9) \cup (9,36)", r"(9,36)\cup(0,9)", "(0,36)"),
        (r"(2,\infty)", "x > 2", r"[2,\infty)"),
        (r"\left( \frac{3}{2}, -13 \right)", "(1.5,-13)", "(-13, 1.5)"),
        (r"(1, \frac13, 2)", "(1, 1/3, 2.0)", "(1, 0.3333333, 2)"), ("6 - 5i", "-5i+6", "6+5i"),
        ("(a+5)(b+2)", "ab+2a+5b+10", "ab+10"), (r"\cot x", r"\frac{\cos x}{\sin x}", r"\tan x"),
        (r"18+2\pi", "2π + 18", "18"), (r"3\sqrt{13}", r"\sqrt{117} \text{ units}", "3"),
        (r"\frac{\pi}{2}", r"0.5\pi", "1.5707963"), (r"\text{4:30 p.m.}", "4:30 pm", "2:15"),
        ("6", "2(3)", "2(4)"), ("x=5", "x = 5.0", "y=5"), ("1/3", r"33\frac13\%", r"33.33\%"),
        (r"\frac12", r"\frac 1 2", "12"), ("6", r"3\sqrt{4}", r"4\sqrt{4}"), ("5", "5/hour", "5/h"),
        ("5x - 7y + 4 = 0", "-5x + 7y - 4 = 0", "5x + 7y + 4 = 0"), ("-2 + 7i", "-2 + 7 i", "5"),
        (
            r"\begin{pmatrix} -1/3 \\ 2 \end{pmatrix}",
            r"\begin{bmatrix} -\frac13 \\ 2.0 \end{bmatrix}",
            r"\begin{pmatrix} -0.3333333 \\ 2 \end{pmatrix}",
        ),
    ],
)  # fmt: skip
def test_math_compares_values_exactly(gold, same, other):
    for form in (box, "The answer is ${}$.".format):
        assert [score(form(text), gold) for text in (gold, same, other)] == [1, 1, 0]


@pytest.mark.parametrize(
    "gold",
    [1080, 1080.0, Decimal(1080), "2*540=<<2*540=1080>>\n#### 1,080", "2\nA: 1080", box(1080)],
)
def test_gold_may_be_a_number_or_a_worked_solution(gold):
    assert (score("#### 1080", gold), score("#### 2", gold)) == (1, 0)


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        ("So we get 2√3 here", r"2\sqrt3"),
        ("The answer is 2π meters", r"2\pi"),
        ("Evelyn", "Evelyn"),
    ],
)
def test_an_answer_need_not_be_latex(response, gold):
    assert [score(response, answer) for answer in (gold, 2, 3)] == [1, 0, 0]


def test_roots_may_have_a_box_each():
    assert score(r"$x = \boxed{-2}$ and $x = \boxed{1}$", "1,-2") == 1


@pytest.mark.parametrize(
    "same",
    [("0.50", r"\frac12", "2/4", "x=.5"), ("1, 2", "2,1"), ("1+x", "x + 1"), ("Even", "even")],
)
def test_equal_answers_vote_together(same):
    assert len({math_reward(box(text), 7, {})["pred"] for text in same}) == 1


@given(st.integers(-(10**40), 10**40), st.integers(0, 30), st.sampled_from(FORMS))
def test_the_last_digit_counts(digits, places, form):
    value, neighbour = (Decimal(f"{n}e-{places}") for n in (digits, digits + 1))
    response = form.replace("N", f"{value:,f}")
    assert (score(response, f"{value:f}"), score(response, f"{neighbour:f}")) == (1, 0)


PIECES = [
    r"\boxed{", "}", "{", "$", "#### ", "A: ", "answer is ", "<answer>", "</answer>", "\n", " ",
    "1", "0", ".", ",", "/", "-", "=", "(", ")", "]", "x", "B", " or ", r"\frac", r"\text{", "%",
    "\\", "<",
]  # fmt: skip


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_garbled_text_is_wrong_and_not_an_error(response):
    assert score(response, "77") == score(response, "77", exact_reward) == 0
    assert score(response, "D", choice_reward) == 0


def test_a_runaway_number_is_merely_wrong():
    assert score("A: " + "3" * 5000, 3) == score("A: 0." + "3" * 5000, "1/3") == 0


def test_math_works_off_the_main_thread():
    maths._parsed.cache_clear()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score, box(r"\frac{\sqrt2}{2}"), r"\frac{1}{\sqrt{2}}").result() == 1


OPTIONS = "A: water\nB: salt\nC: sand\nD: air"


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("<reasoning>\nThe answer is A?\n</reasoning>\n<answer>\nB\n</answer>", "B"),
        ("<answer>A: CC(C)O</answer>", "A"), ("<answer>B", "B"), ("(B)", "B"), ("b", "B"),
        ("B) salt", "B"), ("B: Vitamin C", "B"), ("A: water", "A"),
        ("I think the answer is b", "B"), ("**Answer:** (C) sand", "C"), (r"\boxed{\text{D}}", "D"),
        ("#### C", "C"), ("Therefore, B.", "B"), ("The answer is A because it is wet.", "A"),
        ("The answer is B. A is wrong.", "B"), ("The correct option is **B**.", "B"),
        ("A salt forms, so I choose option C.", "C"), ("A is wrong. So B is correct.", "B"),
        ("B. salt\nIt dissolves.", "B"),
        (f"{OPTIONS}\n\nThe answer is C.", "C"), (f"{OPTIONS}\n\nC", "C"),
        ("A molecule of water forms.", None), ("The answer is a salt.", None),
        ("Answer: A strong acid", None), ("I cannot tell.", None), (OPTIONS, None),
        (f"<answer>{OPTIONS}</answer>", None), (f"Answer:\n{OPTIONS}", None),
        ("A) water B) salt C) sand", None), ("The answer is A or B.", None), ("A, B, C, D", None),
        ("<answer>A B C D</answer>", None), ("<answer>A\nB</answer>", None), ("ABCD", None),
        ("<answer>A</answer> <answer>B</answer>", None), ("Answer: (A) water or (B) salt", None),
        ("<think>The answer is B", None), ("It is not (B).", None),
        ("<answer>CC(C)O</answer>", None),
    ],
)  # fmt: skip
def test_choice(response, letter):
    for gold in "ABCD":
        expected = {"reward": gold == letter, "pred": letter, "incorrect_format": letter is None}
        assert choice_reward(response, gold, {}) == expected


@pytest.mark.parametrize(
    ("response", "gold", "expected"),
    [
        ("  paris.\n", "Paris", 1), ("The answer is **St. Louis**. Enjoy!", "St. Louis", 1),
        ("<answer>New  York</answer>", "new york", 1), (r"\boxed{\text{yes}}", "Yes", 1),
        ("It comes to $1,080.00", 1080, 1), ("True", True, 1), ("7", "007", 0), ("C", "C++", 0),
        ("not Paris", "Paris", 0), ("Answer: Paris or Rome", "Paris", 0),
        ("<think>Paris", "Paris", 0), (r"\boxed{Rome} or \boxed{Paris}", "Paris", 0),
        ("1000000.1", 1000000, 0),
    ],
)  # fmt: skip
def test_exact(response, gold, expected):
    assert score(response, gold, exact_reward) == expected


# Worked solutions in the style of competition problems, each with its answer.
SOLUTIONS = [
    (r"There are $\binom{9}{2} = 36$ pairs, and 4 are ruled out, leaving $\boxed{32}$.", "32"),
    (
        "We have \\begin{align*}\n7x - 2 &= 3 \\\\\nx &= \\boxed{\\frac{5}{7}}.\n\\end{align*}",
        r"\frac{5}{7}",
    ),
    (
        "The diagonal is $\\sqrt{44} = \\boxed{2\\sqrt{11}}$ cm.\n\n"
        '[asy]\ndraw((0,0)--(6,0)--(6,2.8)--cycle);\nlabel("$6$", (3,0), S);\n[/asy]',
        r"2\sqrt{11}",
    ),
    (r"Here $r = 4$, so the point is \[\boxed{\left( 4, \frac{\pi}{6} \right)}.\]", r"(4,\pi/6)"),
    (r"The angles add up to $540^\circ$, so each is $\boxed{108^\circ}$.", r"108^\circ"),
    (r"$(x+2)(x-6) = \boxed{x^2 - 4x - 12}$. Note that $x = 1$ gives $-15$.", "x^2-4x-12"),
    (r"We need $x > 1$ and $x \le 8$, so $x \in \boxed{(1,8]}.$", "(1,8]"),
    (r"The product is $3 + 9i - i + 3 = \boxed{6+8i}$.", "6 + 8i"),
    (r"Since $46 = 1 \cdot 25 + 4 \cdot 5 + 1$, it is $\boxed{141_5}$.", "141_5"),
    (r"She saves $12 \times \$1,\!150 = \boxed{\$13,\!800}$ in 12 months.", r"13,\!800"),
    (r"The speeds are 3, 5 and 4 km/h, so $\boxed{\text{Noor}}$ is fastest.", r"\text{Noor}"),
]


@pytest.mark.parametrize(("solution", "gold"), SOLUTIONS, ids=range(len(SOLUTIONS)))
def test_a_worked_solution_matches_its_own_answer_and_no_other(solution, gold):
    last_digit_changed = re.sub(r"\d(?=\D*$)", lambda m: str(int(m[0]) % 9 + 1), gold)
    answers = {last_digit_changed, *(answer for _, answer in SOLUTIONS)}
    assert {answer for answer in answers if score(solution, answer)} == {gold}


@pytest.mark.parametrize(
    ("question", "options"),
    [
        ("Which is the product?", ["CC(C)O", "B(O)(O)C", "C[C@H](N)C(=O)O", "[I-].[K+]"]),
        ("What is its molar mass (in g/mol)?", ["46.07", "58.10", "60.10", "-0.5"]),
        ("A solution turns blue. Why?", ["A base formed.", "Vitamin C", "It is not wet", "I2"]),
    ],
)
def test_a_quoted_option_is_chosen_but_an_echoed_prompt_is_not(question, options):
    lines = [f"{letter}: {option}" for letter, option in zip("ABCD", options, strict=True)]
    prompt = "\n".join([question, "", *lines, "Think it through before you reply."])
    assert choice_reward(prompt, "A", {})["pred"] is None
    for line in lines:
        assert choice_reward(f"<answer>{line}</answer>", "A", {})["pred"] == line[0]
