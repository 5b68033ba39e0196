"""A teacher behind a vLLM server. It is asked about each group as soon as that group has ended."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from glassloop.distributed import Cluster
from glassloop.rollout.engines.base import Generator
from glassloop.rollout.engines.scores import TopK
from glassloop.rollout.engines.vllm_client import VllmClient
from glassloop.trainer.divergence import TeacherOutput, TopTokens
from glassloop.trainer.model.packing import DUMMY_SAMPLE, to_device
from glassloop.trainer.teachers.base import Teacher
from glassloop.trajectory import Group, Problem, Sample

Answers = dict[tuple[str, int], TopK]  # by group id and repetition


class ServedTeacher(Teacher):
    """It asks for the top `k` tokens, and sends only the ids below `width`."""

    def __init__(self, client: VllmClient, k: int, width: int, cluster: Cluster) -> None:
        self._client, self._width, self._k, self._cluster = client, width, k, cluster
        self._pending: dict[str, Callable[[], Answers]] = {}  # this rank's requests, by group id
        self._answers: Answers = {}
        blank = np.zeros((len(DUMMY_SAMPLE.response_ids), k), np.float32)
        self._blank = TopK(blank[:, 0], blank.astype(np.int32), blank)

    def prefetch(self, group: Group) -> None:
        self._pending[group.group_id] = self._ask([group])

    def prepare(self, groups: Sequence[Group]) -> None:
        """Ask about any group that no rank has prefetched. Then wait, and share all the answers."""
        cluster = self._cluster
        asked = {key for share in cluster.gather(list(self._pending)) for key in share}
        missing = [group for group in groups if group.group_id not in asked]
        mine = [self._pending.pop(g.group_id) for g in groups if g.group_id in self._pending]
        mine.append(self._ask(missing[cluster.rank :: cluster.size]))
        shares = cluster.gather_or_raise(lambda: [wait() for wait in mine])
        self._answers = {key: top for share in shares for own in share for key, top in own.items()}

    def after_step(self, student: Any, updated: bool) -> None:
        self._answers = {}

    def output(self, samples: list[Sample]) -> TeacherOutput:
        answers = [
            self._blank
            if s is DUMMY_SAMPLE
            else self._answers[s.group_id, s.trajectory.repetition_id]
            for s in samples
        ]
        parts = zip(*answers, strict=True)
        own, ids, top = (to_device(np.concatenate(part), self._cluster.device) for part in parts)
        return lambda at: TopTokens(own[at], ids[at].long(), top[at])

    def engines(self, problems: Mapping[str, Problem]) -> Iterator[tuple[Generator, list[str]]]:
        yield self._client, list(problems)

    def _ask(self, groups: Sequence[Group]) -> Callable[[], Answers]:
        """Send the requests, and return a function that waits for their answers."""
        asked = [(group, t) for group in groups for t in group.trajectories if len(t.response_ids)]
        requests = []
        for group, t in asked:
            ids = np.append(group.prompt_of(t), t.response_ids)
            requests.append((np.where(ids < self._width, ids, 0).tolist(), len(t.response_ids)))
        wait = self._client.score(requests, self._k)

        def answers() -> Answers:
            found = {}
            for (group, trajectory), top in zip(asked, wait(), strict=True):
                top.logprobs[trajectory.response_ids >= self._width] = np.nan
                found[group.group_id, trajectory.repetition_id] = top
            return found

        return answers
