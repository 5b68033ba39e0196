"""A teacher behind a vLLM server. It is asked about each group as that ends."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from glassloop.distributed import Cluster
from glassloop.rollout.engines.base import Generator
from glassloop.rollout.engines.vllm_client import TopK, VllmClient
from glassloop.trainer.divergence import Opinion, TopTokens
from glassloop.trainer.model.packing import DUMMY_SAMPLE, Sample, to_device
from glassloop.trainer.teachers.base import Teacher, as_seen
from glassloop.trajectory import Group


class ServedTeacher(Teacher):
    works_ahead = True

    def __init__(self, server: VllmClient, k: int, width: int, cluster: Cluster) -> None:
        self._server, self._k, self._width, self._cluster = server, k, width, cluster
        self._known: dict[int, TopK] = {}

    def look_ahead(self, group: Group) -> Callable[[], None]:
        answer = self._ask(
            [
                Sample(number, group.group_id, group.prompt_of(t), t.response_ids)
                for number, t in enumerate(group.trajectories)
                if len(t.response_ids)
            ]
        )

        def attach() -> None:
            for number, opinion in answer().items():
                group.trajectories[number].opinion = opinion

        return attach

    @contextmanager
    def attending(self, samples: Sequence[Sample]) -> Iterator[None]:
        cluster = self._cluster
        unseen = [sample for sample in samples if sample.opinion is None]
        self._known = {sample.index: sample.opinion for sample in samples}
        for share in cluster.gather_or_raise(self._ask(unseen[cluster.rank :: cluster.size])):
            self._known |= share
        blank = np.zeros((len(DUMMY_SAMPLE.response_ids), self._k), np.float32)
        self._known[DUMMY_SAMPLE.index] = TopK(blank[:, 0], blank.astype(np.int32), blank)
        yield
        self._known = {}

    def opinion(self, samples: list[Sample]) -> Opinion:
        parts = zip(*(self._known[sample.index] for sample in samples), strict=True)
        own, ids, top = (to_device(np.concatenate(part), self._cluster.device) for part in parts)
        return lambda at: TopTokens(own[at], ids[at].long(), top[at])

    @contextmanager
    def writing(self) -> Iterator[Generator]:
        yield self._server

    def _ask(self, samples: Sequence[Sample]) -> Callable[[], dict[int, TopK]]:
        seen = [as_seen(sample, self._width) for sample in samples]
        asked = [
            (s.prompt_ids.tolist() + s.response_ids.tolist(), len(s.response_ids)) for s in seen
        ]
        answer = self._server.score(asked, self._k)

        def by_index() -> dict[int, TopK]:
            found = {}
            for sample, top in zip(samples, answer(), strict=True):
                top.logprobs[sample.response_ids >= self._width] = np.nan
                found[sample.index] = top
            return found

        return by_index
