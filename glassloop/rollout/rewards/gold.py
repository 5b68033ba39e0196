"""Whether a built-in reward can use a row's gold answer."""

from glassloop.errors import UserError
from glassloop.trajectory import Problem


def check_gold(reward: str, problem: Problem) -> None:
    if reward in ("math", "choice", "exact", "basics") and problem.answer is None:
        raise UserError(f"Row {problem.instance_id} has no answer. Set data.answer_key.")
