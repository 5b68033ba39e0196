"""Keeps each row's history of scores, and lets `data.curriculum` pass over rows by it."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from glassloop.configs.schema import Config
from glassloop.errors import Halt
from glassloop.rollout.order import DataOrder
from glassloop.trajectory import Group
from glassloop.user_code import load_callable

if TYPE_CHECKING:
    from glassloop.rollout.prompts import Prompts

History = Sequence[Sequence[float]]  # the scores of each of a row's groups, oldest first

KEPT_GROUPS = 16  # A row's history holds this many.


def chosen_curriculum(config: Config) -> Callable[..., Any] | None:
    name = config.data.curriculum
    return load_callable(name, "data.curriculum", "row", "history") if name else None


class Curriculum:
    """When a row's turn comes in the data's order, its weight is the chance that it is used."""

    def __init__(self, config: Config, prompts: "Prompts", order: DataOrder) -> None:
        self._weigh, self._seed = chosen_curriculum(config), config.run.seed
        self._prompts, self._order = prompts, order
        self.histories: dict[int, History] = {}  # by row, up to the last completed step
        self._noted: Sequence[Group] = ()

    def take(self, count: int) -> list[int]:
        order = self._order
        if self._weigh is None:
            return order.take(count)
        from glassloop.distributed import join_cluster

        def choose() -> tuple[list[int], int]:
            return [self._next_row() for _ in range(count - len(rows))], order.position

        rows, cluster = order.take(min(count, len(order.returned))), join_cluster()
        # One rank chooses for all, since a user's function may give each of them other weights.
        work = choose if cluster.rank == 0 else lambda: ([], 0)
        chosen, order.position = cluster.gather_or_raise(work)[0]
        return rows + chosen

    def note(self, groups: Sequence[Group]) -> None:
        """The scores count once `complete_step` is called, since the step may yet be cut short."""
        self._noted = groups

    def complete_step(self) -> None:
        for group in self._noted:
            if scores := [x for t in group.trajectories if (x := t.grade.score) is not None]:
                earlier = self.histories.get(group.index, ())
                self.histories[group.index] = (*earlier[1 - KEPT_GROUPS :], tuple(scores))
        self._noted = ()

    def restore(self, stored: Mapping[str, History]) -> None:
        self.histories = {int(row): tuple(map(tuple, groups)) for row, groups in stored.items()}

    def _next_row(self) -> int:
        """If two epochs' worth of rows are all passed over, one of them is drawn by its weight."""
        passed: dict[int, float] = {}
        for _ in range(2 * len(self._prompts)):
            rng = np.random.default_rng([self._seed, self._order.position, 1])
            (row,) = self._order.take(1)
            passed[row] = self._weight(row)
            if rng.random() < passed[row]:
                return row
        weights = np.array(list(passed.values()))
        if not weights.any():
            raise Halt(
                "data.curriculum gives every row a weight of 0, so none is left to train on."
            )
        return int(rng.choice(list(passed), p=weights / weights.sum()))

    def _weight(self, row: int) -> float:
        assert self._weigh
        history = [list(scores) for scores in self.histories.get(row, ())]
        weight = self._weigh(self._prompts[row].problem.row, history)
        if not (isinstance(weight, Real | np.bool_) and 0 <= float(weight) <= 1):
            raise Halt(
                f"data.curriculum gave a row the weight {reprlib.repr(weight)}. Return the chance "
                "that the row is used, from 0 to 1."
            )
        return float(weight)
