"""The `retry` environment: a wrong answer gets feedback and another try."""

from dataclasses import replace
from typing import Any

from glassloop.rollout.rewards.grader import Grader
from glassloop.trajectory import Message, Problem


class Retry:
    def __init__(self, problem: Problem, grader: Grader, tries: int) -> None:
        self._problem, self._grader, self._max_tries = problem, grader, tries
        self._tries = 0

    def reset(self) -> None:
        """The row's own prompt opens the episode."""

    def step(self, text: str) -> tuple[list[Message], bool, dict[str, Any]]:
        grade = self._grader.submit(self._problem, text).result()
        self._tries += 1
        if grade.score is None:
            return [], True, {"reward": grade}
        # Each further try halves a positive score, so that guessing first does not pay.
        score = min(grade.score, grade.score / 2 ** (self._tries - 1))
        extras = grade.extras | {"first_try": float(bool(grade.correct) and self._tries == 1)}
        info = {"reward": replace(grade, score=score, extras=extras)}
        if grade.correct or self._tries == self._max_tries:
            return [], True, info
        question = self._problem.messages[-1]["content"]
        reply = " ".join(filter(None, ["Wrong.", grade.feedback, question]))
        return [{"role": "user", "content": reply}], False, info
