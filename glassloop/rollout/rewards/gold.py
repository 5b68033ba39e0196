"""Checks that a built-in reward can use a row's gold answer or tests. It does not import sympy."""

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
    try:
        if reward == "code":
            read_tests(problem.answer, problem.row)
        elif reward in READERS:
            READERS[reward](problem.answer)
    except ValueError as error:
        cause = f"row {problem.instance_id} in {problem.source}: {error}"
        if reward == "code":
            raise UserError(
                f"The reward code cannot use the tests of {cause}. Give asserts, or inputs with "
                "their outputs, as the answer or in one of the columns "
                f"{', '.join(COLUMNS)}; or remove the row."
            ) from None
        raise UserError(
            f"The reward {reward} cannot use the answer {reprlib.repr(problem.answer)} of {cause}. "
            "Correct the row, set data.answer_key to the column with the answers, or choose "
            "another reward.name."
        ) from None
