"""Plays and grades episodes on a second thread, so that they go on while the trainer trains."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from queue import Queue

from glassloop import signals
from glassloop.clock import Clock
from glassloop.configs.schema import Config
from glassloop.rollout.replay_log import ReplayLog
from glassloop.rollout.scheduler import GroupScheduler, OpenGroup, SamplingTeacher
from glassloop.rollout.servers.pool import ServerPool
from glassloop.rollout.servers.requests import drain
from glassloop.rollout.task import Task
from glassloop.trajectory import Group

POLL_S = 0.005  # The thread looks this often for answers from servers and environments.
PATIENCE = 1.5  # To keep new groups in order, a step may stretch its wait by this factor.
MEET_S = 0.05  # While they wait, the ranks say at least this often which groups have ended.


class BackgroundScheduler(GroupScheduler):
    """The thread does no collective operation. The ranks meet only in the trainer's own calls."""

    def __init__(
        self,
        config: Config,
        task: Task,
        servers: ServerPool,
        teacher: SamplingTeacher | None,
        take_rows: Callable[[int], dict[str, int]],
        validation: bool,
    ) -> None:
        self._take_rows = take_rows
        self._servers, self._queue = servers, servers.new_queue(validation)
        super().__init__(config, task, self._queue, teacher, validation)
        self.step = 1  # the one that is collecting
        self.later_steps: Sequence[int] = ()  # the on-policy ones that its spare groups may go to
        self._ended: Queue[str | Exception] = Queue()  # group ids, or what went wrong
        self._lock, self._closed = threading.Lock(), threading.Event()  # The lock is the sampler's.
        self._thread = threading.Thread(target=self._play, name="episodes", daemon=True)
        self._thread.start()

    @property
    def room(self) -> int:
        """The most groups that may be left open for later steps."""
        settings = self._config.rollout
        return min(settings.spare_groups, settings.prompts_per_step * len(self.later_steps))

    def collect(
        self, new: Mapping[str, int], count: int, version: int, clock: Clock
    ) -> list[Group]:
        # Ages count in steps, so that groups are still collected in time if the sync is off.
        return super().collect(new, count, max(version, self.step - 1), clock)

    def count_ended(self) -> int:
        self._exchange(lambda: self._newly_ended(wait_s=0))
        return sum(group.ended for group in self.open.values())

    def let_batch_end(self, most_s: float) -> None:
        """Wait a little if the servers are busy with the last requests that the next step needs.

        A sync would make them read all those tokens again, and the trainer must wait for them in
        any case. This raises nothing, since a step cannot halt once it has changed the weights.
        """
        deadline, limit = time.monotonic() + most_s, self._queue.limit
        missing = self._config.rollout.prompts_per_step - sum(g.ended for g in self.open.values())
        while True:
            with self._lock:
                is_busy = limit / 2 <= self._sampler.requests <= limit and not signals.pending()
                own = is_busy and time.monotonic() < deadline, self._ended.qsize()
            busy, ended = zip(*self._cluster.gather(own), strict=True)
            if not any(busy) or sum(ended) >= missing:
                return
            time.sleep(POLL_S)

    def snapshot(self) -> dict[str, OpenGroup]:
        with self._lock:
            return super().snapshot()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._queue.close()
        super().close()

    def _open(self, key: str, group: OpenGroup, so_far: ReplayLog | None = None) -> None:
        with self._lock:
            super()._open(key, group, so_far)

    def _sample_until(self, count: int, too_old: int) -> list[str]:
        started, deadline = time.monotonic(), math.inf
        while True:
            self._servers.require_one()
            ended = [key for key, group in self.open.items() if group.ended][:count]
            if ended == list(self.open)[:count]:
                return ended
            if len(ended) == count and self._can_wait(others := self._all_but(ended)):
                if others[0].first_version < self.step - 1:
                    return ended
                # Of groups that started together, the first to end are the short ones. A batch of
                # those alone learns less, so the step waits a little longer for its own.
                deadline = min(deadline, started + (time.monotonic() - started) * PATIENCE)
                if self._cluster.gather(time.monotonic() > deadline)[0]:
                    return ended
            self._exchange(lambda: self._newly_ended(MEET_S))
            self._start_more_if_idle(count + self.room - len(self.open))

    def _start_more_if_idle(self, allowed: int) -> None:
        """If the servers wait while the trainer does, more groups must be under way at one time."""
        if allowed <= 0:
            return
        with self._lock:
            has_work = self._sampler.requests >= self._queue.limit / 2
        if not all(self._cluster.gather(has_work)):
            new = self._take_rows(min(allowed, self._cluster.size))
            self._cluster.gather_or_raise(lambda: self._start(new, self.step - 1))

    def _all_but(self, keys: list[str]) -> list[OpenGroup]:
        chosen = set(keys)
        return [group for key, group in self.open.items() if key not in chosen]

    def _can_wait(self, others: list[OpenGroup]) -> bool:
        """Whether later steps have room for these groups before any of them is too old."""
        settings = self._config.rollout
        places = (step for step in self.later_steps for _ in range(settings.prompts_per_step))
        return all(
            step - 1 - group.first_version <= settings.max_staleness
            for group, step in zip(others, places, strict=False)
        )

    def _pause(self) -> list[str]:
        return []  # Nothing pauses: that is what servers are for.

    def _newly_ended(self, wait_s: float) -> list[str]:
        signals.check()
        return drain(self._ended, wait_s)

    def _play(self) -> None:
        try:
            while not self._closed.wait(POLL_S):
                with self._lock:
                    for key in self._prefetch(self._sampler.work(wait_s=0)):
                        self._ended.put(key)
        except Exception as error:
            self._ended.put(error)
