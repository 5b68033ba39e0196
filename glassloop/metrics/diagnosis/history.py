"""A run's signals so far: all that a rule may look at."""

import math
from collections import defaultdict

from glassloop.metrics.diagnosis.series import Series, chance
from glassloop.metrics.diagnosis.signals import Row, read_signals


class History:
    """A `summary` is a log of a single step, for which rules cannot wait to see a fault last."""

    def __init__(self, summary: bool = False, batch: tuple[int, int] | None = None) -> None:
        self.summary, self._batch, self.step = summary, batch, 0
        self.not_finite: dict[str, str] = {}  # the newest row's such signals, with their keys
        self.keys: set[str] = set()  # that the user's own rules read, as they are logged
        self._series: defaultdict[str, Series] = defaultdict(Series)

    def add(self, step: int, row: Row) -> None:
        self.step, self.not_finite = step, {}
        as_logged = [(key, key, row[key], 1) for key in self.keys if key in row]
        for name, key, value, trials in [*read_signals(row, self._batch), *as_logged]:
            if math.isfinite(value) and trials > 0:
                self._series[name].key = key
                self._series[name].add(step, value, trials)
            else:
                self.not_finite[name] = key

    def __getitem__(self, name: str) -> Series:
        return self._series.get(name) or Series()

    def family(self, kind: str) -> dict[str, Series]:
        """The series of each `category`, `held_out` source or `held_out_category`."""
        named = ((name.partition(":"), series) for name, series in self._series.items())
        return {subject: series for (own, _, subject), series in named if own == kind and subject}

    def has(self, name: str) -> bool:
        return bool(self[name] or self.family(name))

    def latest(self, name: str, default: float = 0.0) -> float:
        return self[name].last if self[name] else default

    def lasting(self, steps: int) -> int:
        return 1 if self.summary else steps

    def rules_out(self, seen: Series, rate: float) -> bool:
        """Whether a healthy `rate` cannot explain it. A look at every step needs a higher bar."""
        return chance(seen, rate) < (0.05 if self.summary else 0.002)

    @property
    def learns_from_rewards(self) -> bool:
        """A log without that weight is taken for pure distillation if it has a teacher."""
        taught = self.has("hinted") or self.has("distilled")
        return bool(self.latest("policy_weight", not taught))

    @property
    def learns_from_teacher(self) -> bool:
        return self.has("distilled") or not self.has("policy_weight")
