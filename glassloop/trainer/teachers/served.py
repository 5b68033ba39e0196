"""A teacher behind a vLLM server. It is asked about each group as soon as that group has ended."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from glassloop.distributed import Cluster
from glassloop.rollout.engines.base import Generator
from glassloop.rollout.engines.scores import TopK
from glassloop.rollout.engines.vllm_client import VllmClient
from glassloop.trainer.divergence import TeacherOutput, TopTokens
from glassloop.trainer.model.packing import DUMMY_SAMPLE, to_device
from glassloop.trainer.teachers.base import Teacher
from glassloop.trainer.update import samples_of
from glassloop.trajectory import Group, Problem, Sample

Key = tuple[str, int, int]  # a group id, a repetition and a segment
Answers = dict[Key, TopK]


class ServedTeacher(Teacher):
    """It asks for the top `k` tokens, and sends only the ids below `width`."""

    def __init__(self, client: VllmClient, k: int, width: int, cluster: Cluster) -> None:
        self._client, self._width, self._k, self._cluster = client, width, k, cluster
        self._pending: dict[str, Callable[[], Answers]] = {}  # this rank's requests, by group id
        self._held: Answers = {}  # the answers to them
        self._answers: Answers = {}  # those that this rank needs for the current pass
        blank = np.zeros((len(DUMMY_SAMPLE.response_ids), k), np.float32)
        self._blank = TopK(blank[:, 0], blank.astype(np.int32), blank)

    def prefetch(self, group: Group) -> None:
        self._pending[group.group_id] = self._ask([group])

    def prepare(self, groups: Sequence[Group]) -> None:
        """Ask about any group that no rank has prefetched. Then wait for the answers."""
        cluster = self._cluster
        asked = {key for share in cluster.gather(list(self._pending)) for key in share}
        missing = [group for group in groups if group.group_id not in asked]
        mine = [self._pending.pop(g.group_id) for g in groups if g.group_id in self._pending]
        mine.append(self._ask(missing[cluster.rank :: cluster.size]))
        self._held = {}
        cluster.gather_or_raise(lambda: [self._held.update(wait()) for wait in mine])

    def expect(self, shares: Sequence[Sequence[Sample]]) -> None:
        """Each answer goes from the rank that asked for it to the one that needs it."""
        keys = [map(_key, share) for share in shares]
        parts = [{key: self._held[key] for key in own if key in self._held} for own in keys]
        received = self._cluster.exchange(parts)
        self._answers = {key: top for part in received for key, top in part.items()}

    def after_step(self, student: Any, updated: bool) -> None:
        self._held, self._answers = {}, {}

    def output(self, samples: list[Sample]) -> TeacherOutput:
        answers = [self._blank if s is DUMMY_SAMPLE else self._answers[_key(s)] for s in samples]
        parts = zip(*answers, strict=True)
        own, ids, top = (to_device(np.concatenate(part), self._cluster.device) for part in parts)
        return lambda at: TopTokens(own[at], ids[at].long(), top[at])

    def engines(self, problems: Mapping[str, Problem]) -> Iterator[tuple[Generator, list[str]]]:
        yield self._client, list(problems)

    def _ask(self, groups: Sequence[Group]) -> Callable[[], Answers]:
        """Send the requests, and return a function that waits for their answers."""
        asked = [s for group in groups for s in samples_of(group, count()) if len(s.response_ids)]
        requests = []
        for s in asked:
            ids = np.append(s.prompt_ids, s.response_ids)
            requests.append((np.where(ids < self._width, ids, 0).tolist(), len(s.response_ids)))
        wait = self._client.score(requests, self._k)

        def answers() -> Answers:
            found = {}
            for sample, top in zip(asked, wait(), strict=True):
                top.logprobs[sample.response_ids >= self._width] = np.nan
                found[_key(sample)] = top
            return found

        return answers


def _key(sample: Sample) -> Key:
    return sample.group_id, sample.trajectory.repetition_id, sample.segment
