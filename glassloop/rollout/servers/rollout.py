"""`next_batch` and `update_weights` with rollout servers, which sample during the update."""

from typing import Any

from glassloop import signals
from glassloop.clock import Clock
from glassloop.configs.schema import Config
from glassloop.distributed import join_cluster
from glassloop.rollout.collect import Rollout, Weights
from glassloop.rollout.off_policy import is_on_policy
from glassloop.rollout.scheduler import SamplingTeacher
from glassloop.rollout.servers.pool import ServerPool
from glassloop.rollout.servers.probes import Probe, probes_from
from glassloop.rollout.servers.scheduler import BackgroundScheduler
from glassloop.rollout.task import Task
from glassloop.trajectory import Group


class ServerRollout(Rollout):
    """A step starts the groups of later steps too. They go on while it trains and syncs."""

    scheduler: BackgroundScheduler

    def __init__(
        self, config: Config, task: Task, servers: ServerPool, teacher: SamplingTeacher | None
    ) -> None:
        self._servers = servers
        self._probes: list[Probe] = []
        self._stats: dict[str, Any] = {}
        self._slowest = 0  # the most steps that a group has taken
        super().__init__(config, task, servers, teacher)

    def next_batch(self, step: int, clock: Clock) -> list[Group]:
        settings = self._config.rollout
        later = range(step + 1, min(step + settings.max_staleness, self._config.train.steps) + 1)
        self.scheduler.step = step
        self.scheduler.later_steps = [
            number for number in later if is_on_policy(number, self._config.on_policy_fraction)
        ]
        groups = super().next_batch(step, clock)
        self._probes = probes_from(groups)
        return groups

    def update_weights(self, model: Any, weights: Weights, version: int, clock: Clock) -> None:
        """Requests pause for the transfer, and go on with the new weights."""
        with clock("gen"):
            self.scheduler.let_batch_end(most_s=clock.seconds.get("update_actor", 0) / 2)
        with clock("sync_weights"):
            self._stats = self._servers.stats()
            if any(join_cluster().gather(signals.pending())):
                return  # Nothing more will be sampled, so the save need not wait for a transfer.
            if self._config.rollout.sync_weights:
                self._servers.version = self.version = version
                self._servers.sync(model, weights)
            self._servers.start_probes(self._probes)

    def stats(self) -> dict[str, Any]:
        return super().stats() | self._stats

    def _spare_groups(self, step: int) -> int:
        """Replace the groups that this step takes, unless finished ones pile up and age."""
        batch, scheduler = self._config.rollout.prompts_per_step, self.scheduler
        surplus = max(0, scheduler.count_ended() - 2 * batch)
        ages = [step - group.first_version for group in scheduler.open.values() if not group.ended]
        self._slowest = max([self._slowest, *ages])
        # The last step waits for every group, so these start as early as a slow one needs to.
        if self._config.train.steps - step <= self._slowest:
            return scheduler.room
        return min(max(len(scheduler.open) - surplus, batch), scheduler.room)

    def _new_scheduler(self, validation: bool = False) -> BackgroundScheduler:
        parts = self._config, self._task, self._servers, self._teacher
        return BackgroundScheduler(*parts, self._take_rows, validation)
