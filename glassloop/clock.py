"""Wall time by phase."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from glassloop.distributed import Cluster


class Clock:
    """A phase ends when the slowest rank leaves it. A phase that is entered again adds up."""

    def __init__(self, cluster: Cluster) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._cluster = cluster

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        with torch.profiler.record_function(phase):
            yield
        if self._cluster.device.type == "cuda":
            torch.cuda.synchronize()
        self._cluster.gather(None)
        self.seconds[phase] += time.perf_counter() - started
