"""Whether a built-in reward can use a row's gold answer, found without importing sympy."""

import reprlib

from glassloop.errors import UserError
from glassloop.rollout.data.tasks import basics_gold
from glassloop.rollout.rewards.choice import choice_gold
from glassloop.rollout.rewards.code_tests import COLUMNS, read_tests
from glassloop.rollout.rewards.exact import exact_gold
from glassloop.rollout.rewards.notation import math_gold
from glassloop.trajectory import Problem

READERS = {"math": math_gold, "choice": choice_gold, "exact": exact_gold, "basics": basics_gold}


def check_gold(reward: str, problem: Problem) -> None:
    if reward == "code":
        _check_tests(problem)
    if reward not in READERS:
        return
    try:
        READERS[reward](problem.answer)
    except ValueError as error:
        raise UserError(
            f"The reward {reward} cannot use the answer {reprlib.repr(problem.answer)} of row "
            f"{problem.instance_id} in {problem.source}: {error}. Correct the row, set "
            "data.answer_key to the column with the answers, or choose another reward.name."
        ) from None


def _check_tests(problem: Problem) -> None:
    try:
        read_tests(problem.answer, problem.row)
    except ValueError as error:
        raise UserError(
            f"The reward code cannot use the tests of row {problem.instance_id} in "
            f"{problem.source}: {error}. Give asserts, or inputs with their outputs, as the answer "
            f"or in one of the columns {', '.join(COLUMNS)}; or remove the row."
        ) from None
