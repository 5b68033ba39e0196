"""A Problem that leaves its large fields on disk, so that holding thousands of them is cheap."""

import pickle
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from glassloop.rollout.data.columns import DataRow
from glassloop.trajectory import Problem

LARGE = 4096  # bytes, pickled


class _OnDisk:
    """Reads a field again at each use. A value in the instance's own dict takes precedence."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, problem: Any, owner: type) -> Any:
        if problem is None:
            return self
        row = problem._read()
        return row if self._name == "row" else getattr(problem._make(row), self._name)


class StoredProblem(Problem):
    row: Any = _OnDisk()
    prompt: Any = _OnDisk()
    answer: Any = _OnDisk()
    completion: Any = _OnDisk()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process, such as a reward's, gets a plain Problem."""
        whole = vars(self)["_make"](self.row) if "_make" in vars(self) else self
        return Problem, tuple(getattr(whole, field.name) for field in fields(Problem))


def stored(
    whole: Problem, read: Callable[[], DataRow], make: Callable[[DataRow], Problem]
) -> Problem:
    """The problem without its row or any other large field. `make(read())` gives them again."""
    kept = vars(whole) | {"_read": read, "_make": make}
    del kept["row"]
    for name in ("prompt", "answer", "completion"):
        if len(pickle.dumps(kept[name])) > LARGE:
            del kept[name]
    problem = object.__new__(StoredProblem)
    vars(problem).update(kept)
    return problem
