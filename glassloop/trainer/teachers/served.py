"""A teacher behind a vLLM server. It is asked about all samples before the step's passes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from glassloop.rollout.engine import Generator
from glassloop.rollout.server import Server, TopK
from glassloop.trainer.cluster import Cluster
from glassloop.trainer.divergence import Opinion, TopTokens
from glassloop.trainer.packing import FILLER, Sample, to_device
from glassloop.trainer.teachers.base import Teacher, as_seen


class ServedTeacher(Teacher):
    def __init__(self, server: Server, k: int, width: int, cluster: Cluster) -> None:
        self._server, self._k, self._width, self._cluster = server, k, width, cluster
        self._known: dict[int, TopK] = {}

    @contextmanager
    def attending(self, samples: Sequence[Sample]) -> Iterator[None]:
        cluster = self._cluster
        shares = cluster.gather_or_raise(lambda: self._ask(samples[cluster.rank :: cluster.size]))
        self._known = {index: top for share in shares for index, top in share.items()}
        blank = np.zeros((len(FILLER.response_ids), self._k), np.float32)
        self._known[FILLER.index] = TopK(blank[:, 0], blank.astype(np.int32), blank)
        yield
        self._known = {}

    def opinion(self, samples: list[Sample]) -> Opinion:
        parts = zip(*(self._known[sample.index] for sample in samples), strict=True)
        own, ids, top = (to_device(np.concatenate(part), self._cluster.device) for part in parts)
        return lambda at: TopTokens(own[at], ids[at].long(), top[at])

    @contextmanager
    def writing(self) -> Iterator[Generator]:
        yield self._server

    def _ask(self, samples: Sequence[Sample]) -> dict[int, TopK]:
        seen = [as_seen(sample, self._width) for sample in samples]
        asked = [
            (s.prompt_ids.tolist() + s.response_ids.tolist(), len(s.response_ids)) for s in seen
        ]
        found = {}
        for sample, top in zip(samples, self._server.score(asked, self._k), strict=True):
            top.logprobs[sample.response_ids >= self._width] = np.nan
            found[sample.index] = top
        return found
