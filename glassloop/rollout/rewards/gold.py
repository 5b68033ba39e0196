"""Reads and checks the rows' gold answers for the built-in rewards. It does not import sympy."""

import logging
import reprlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from glassloop.errors import UserError
from glassloop.rollout.data.tasks import basics_gold
from glassloop.rollout.rewards.choice import best_readings, choice_gold
from glassloop.rollout.rewards.code_tests import COLUMNS, read_tests
from glassloop.rollout.rewards.exact import exact_gold
from glassloop.rollout.rewards.extract import gold_entries
from glassloop.rollout.rewards.notation import math_gold, with_decimal_point
from glassloop.trajectory import Problem

log = logging.getLogger(__name__)

READERS = {"math": math_gold, "exact": exact_gold, "basics": basics_gold}
NEED_ANSWER = (*READERS, "choice")


class UnreadableGold(ValueError):
    """A built-in reward cannot use the row, whatever the response."""


def read_gold(reward: str, problem: Problem, reading: str | None = None) -> Any:
    """What a built-in reward compares a response with. `reading` is from `choice_readings`."""
    try:
        if reward == "code":
            return read_tests(problem.answer, problem.row)
        if reward == "choice":
            return choice_gold(problem.answer, problem.row, reading)
        return READERS[reward](problem.answer) if reward in READERS else None
    except ValueError as error:
        raise UnreadableGold(error) from None


def choice_readings(problems: Sequence[Problem]) -> dict[str, str]:
    """For each source, how its gold answers name an option."""
    by_source, readings = defaultdict(list), {}
    for problem in problems:
        by_source[problem.source].append(problem)
    for source, theirs in by_source.items():
        if best := best_readings((problem.answer, problem.row) for problem in theirs):
            readings[source] = best[0]
        if best[1:] and best[0] != "its label" and "index" in "".join(best):
            log.warning(
                f"The answers of {source} are read as {best[0]}, though {best[1]} would fit too. "
                "If that is wrong, give each answer as a letter."
            )
    return readings


def doubts(reward: str, problems: Sequence[Problem]) -> Iterator[str]:
    """A message for each kind of gold answer that could have been meant in another way."""
    if reward not in ("math", "exact"):
        return
    lists = "parts that are all needed" if reward == "math" else "alternatives"
    kinds = {
        f"several entries, which are read as {lists}": lambda x: len(gold_entries(x)) > 1,
        "a comma that may be a decimal comma, so both readings are accepted (and one before "
        "three digits separates thousands)": lambda x: with_decimal_point(str(x).strip()),
    }
    for kind, has in kinds.items():
        if found := [problem for problem in problems if has(problem.answer)]:
            first = found[0]
            yield (
                f"{len(found)} answers, such as {reprlib.repr(first.answer)} of row "
                f"{first.instance_id} in {first.source}, have {kind}. "
                "If that is wrong, rewrite them."
            )


def own_response(reward: str, problem: Problem, reading: str | None = None) -> str:
    entries = gold_entries(problem.answer)
    with suppress(UnreadableGold):
        if reward == "choice":
            return read_gold(reward, problem, reading)
        if reward == "math" and entries != [problem.answer]:
            return rf"\boxed{{{read_gold(reward, problem)}}}"
    return str(entries[0] if reward == "exact" and entries else problem.answer)


def check_gold(reward: str, problem: Problem, reading: str | None = None) -> None:
    try:
        read_gold(reward, problem, reading)
    except UnreadableGold as error:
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
