"""The series of all of a run's signals so far. Rules read nothing else."""

import math
from collections import defaultdict

from glassloop.metrics.diagnosis.series import Series, chance
from glassloop.metrics.diagnosis.signals import Reading, read_signals
from glassloop.metrics.logbook import MetricsRow


class History:
    """A `summary` is a log of a single step, so rules cannot wait for a fault to persist."""

    def __init__(self, summary: bool = False, batch: tuple[int, int] | None = None) -> None:
        self.summary, self._batch, self.step = summary, batch, 0
        self.not_finite: dict[str, str] = {}  # the key of each NaN or infinite signal, at this step
        self.keys: set[str] = set()  # the logged keys that the user's own rules read
        self._series: defaultdict[str, Series] = defaultdict(Series)

    def add(self, step: int, row: MetricsRow) -> None:
        self.step, self.not_finite = step, {}
        as_logged = [(key, Reading(key, row[key]), 1) for key in self.keys if key in row]
        for name, (key, value, origin), trials in [*read_signals(row, self._batch), *as_logged]:
            if math.isfinite(value) and trials > 0:
                self._series[name].key, self._series[name].origin = key, origin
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
        """Whether `seen` is too far from a healthy `rate`. Testing each step needs a higher bar."""
        return chance(seen, rate) < (0.05 if self.summary else 0.002)

    @property
    def learns_from_rewards(self) -> bool:
        """If a log has a teacher but no policy weight, assume that it is pure distillation."""
        taught = self.has("hinted") or self.has("distilled")
        return bool(self.latest("policy_weight", not taught))

    @property
    def learns_from_teacher(self) -> bool:
        return self.has("distilled") or not self.has("policy_weight")
