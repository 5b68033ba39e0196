"""Gold answers as data sets publish them: in lists, as indexes and with decimal commas."""

import pytest

from glassloop.configs.schema import RewardConfig
from glassloop.errors import UserError
from glassloop.rollout.rewards.exact import exact_reward
from glassloop.rollout.rewards.gold import check_gold, choice_readings, doubts, own_response
from glassloop.rollout.rewards.grader import Grader
from glassloop.rollout.rewards.maths import math_reward
from glassloop.trajectory import Problem

METALS = ["Neon", "Tin", "B vitamins", "Iodine"]


def problems(answers, choices=METALS, source="mine"):
    return [Problem("7", source, None, "?", answer, {"choices": choices}) for answer in answers]


@pytest.mark.parametrize(
    ("reward", "gold", "right", "wrong"),
    [
        (math_reward, [r"$\frac{9}{2}$"], ["4.5"], ["9"]),
        (math_reward, r'["$\\frac{9}{2}$"]', ["4.5"], ["9"]),
        (math_reward, "['7']", ["7"], ["8"]),
        (math_reward, ["$1$", -2], ["-2, 1"], ["1", "-2"]),
        (math_reward, ["0.5", "1/2"], ["2/4"], ["2"]),
        (math_reward, "[1, 2]", ["[1,2]"], ["1", "(1, 2)"]),
        (math_reward, "2,5", ["2.5", "2,5", "2{,}5", "5/2"], ["25", "2", "5"]),
        (math_reward, "2,500", ["2500"], ["2.5"]),
        (exact_reward, ["New York", "NYC", 5], ["nyc", "New York", "5.0"], ["NYC, New York"]),
        (exact_reward, '["NYC", "New York"]', ["NYC", '["NYC", "New York"]'], ["York"]),
        (exact_reward, {"target": ["NYC"]}, ["NYC"], ["target"]),
        (exact_reward, "[1, 2]", ["[1, 2]"], ["1"]),
        (exact_reward, "-0,25", ["-0.25", "-0,25"], ["25"]),
    ],
)
def test_lists_and_decimal_commas(reward, gold, right, wrong):
    assert [x for x in right + wrong if reward(rf"\boxed{{{x}}}", gold)["reward"]] == right
    own = own_response("math" if reward is math_reward else "exact", problems([gold])[0])
    assert reward(own, gold)["reward"] == 1


def test_a_gold_with_two_meanings_gets_a_message():
    assert not list(doubts("math", problems(["2.5", "2,500", ["3"], "[1, 2]"])))
    entries, comma = doubts("math", problems(["2,5", ["3", "4"]]))
    assert "all needed" in entries and "decimal comma" in comma


@pytest.mark.parametrize(
    ("answers", "choices", "letters"),
    [
        ([1], METALS, "B"),
        ([1, 0, 3.0, [2]], METALS, "BADC"),
        ([1, 4], METALS, "AD"),
        (["1", "0"], METALS, "BA"),
        (["1", "4"], METALS, "AD"),
        (["tin", "B vitamins", "D"], METALS, "BCD"),
        (["A", "AB"], ["B", "A", "AB"], "BC"),
        (["A", "C"], ["B", "A", "AB"], "AC"),
        ([2, 8], [2, 4, 6, 8], "AD"),
        ([2, 0], [2, 4, 6, 8], "CA"),
        (["2"], ["2", "4", "6", "8"], "A"),
    ],
)
def test_a_source_s_answers_together_tell_how_they_name_an_option(answers, choices, letters):
    rows = problems(answers, choices)
    reading = choice_readings(rows)["mine"]
    assert "".join(own_response("choice", row, reading) for row in rows) == letters


@pytest.mark.parametrize(
    ("answers", "choices", "reason"),
    [
        (["1", "2"], METALS, "from 0 or from 1"),
        ([0, 4], METALS, "other rows"),
        ([1], None, "a column holds the options"),
        (["Tin"], ["Tin", "Tin"], "the text of one"),
        ([["A", "B"]], METALS, "one option"),
    ],
)
def test_an_option_that_cannot_be_known_is_refused(answers, choices, reason):
    rows = problems(answers, choices)
    with pytest.raises(UserError, match=reason):
        check_gold("choice", rows[-1], choice_readings(rows).get("mine"))


def test_each_source_keeps_its_own_way_of_counting(caplog):
    rows = [*problems([1], source="from 0"), *problems([1, 4], source="from 1")]
    with Grader(RewardConfig(name="choice", workers=1)) as grader:
        grader.check(rows)
        assert [grader.submit(row, "B").result().score for row in rows] == [1, 0, 0]
        assert [grader.own_response(row) for row in rows] == ["B", "A", "D"]
    assert len(caplog.messages) == 1 and "from 0 are read as an index from 0" in caplog.text
