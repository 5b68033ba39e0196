"""This process's place among the ranks."""

import atexit
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from glassloop.errors import UserError

T = TypeVar("T")

# Ranks wait for each other while one writes a large checkpoint, which can outlast NCCL's own limit
# of 10 minutes. The watchdog notices a dead rank long before this.
TIMEOUT = timedelta(hours=3)
# The time for the trial connection. A rank that waits to be called allows five times as long.
CONNECT_TIMEOUT = timedelta(seconds=30)


class Cluster:
    def __init__(self) -> None:
        alone = os.environ.get("WORLD_SIZE", "1") == "1"
        if alone:  # DeepSpeed and vLLM read these
            os.environ.update(RANK="0", WORLD_SIZE="1")
            os.environ.setdefault("LOCAL_RANK", "0")
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            if self.device.index >= (count := torch.cuda.device_count()):
                raise UserError(f"This host has {count} GPUs: lower --nproc-per-node to that.")
            torch.cuda.set_device(self.device)
        if not dist.is_initialized():
            # One process needs no rendezvous, and so no free port.
            meeting: Any = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if alone else {}
            backend = "nccl" if self.device.type == "cuda" else "gloo"
            with nullcontext() if alone else _trial_connection():
                dist.init_process_group(backend, timeout=TIMEOUT, **meeting)
            atexit.register(dist.destroy_process_group)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Python objects travel on this group, which keeps them off the GPU.
        self._host_group = dist.new_group(backend="gloo", timeout=TIMEOUT)
        # The watchdog's. A dead process's connections close at once; a silent machine's do not.
        self.pulse_group = dist.new_group(backend="gloo", timeout=timedelta(minutes=10))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. It also serves as a barrier."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def exchange(self, parts: Sequence[T]) -> list[T]:
        """Send `parts[r]` to rank r alone, and return what each rank has sent to this one."""
        if self.size == 1:
            return list(parts)
        pickled = [b"" if r == self.rank else pickle.dumps(part) for r, part in enumerate(parts)]
        sizes = [len(part) for part in pickled]
        incoming = [theirs[self.rank] for theirs in self.gather(sizes)]
        sent = torch.frombuffer(bytearray().join(pickled), dtype=torch.uint8)
        received = torch.empty(sum(incoming), dtype=torch.uint8)
        dist.all_to_all_single(received, sent, incoming, sizes, group=self._host_group)
        return [
            parts[rank] if rank == self.rank else pickle.loads(part.numpy().data)
            for rank, part in enumerate(received.split(incoming))
        ]

    def gather_or_raise(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. A UserError on one rank is raised on all, so none waits on."""
        try:
            own: T | UserError = work()
        except UserError as error:
            own = error
        results = []
        for result in self.gather(own):
            if isinstance(result, UserError):
                raise result
            results.append(result)
        return results


@contextmanager
def _trial_connection() -> Iterator[None]:
    """Connect every pair of ranks by gloo. In a real group, a wrong address hangs for hours."""
    shared, rank, size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    store = dist.PrefixStore("trial", shared)
    # Ranks arrive at different times, which must not count against the short timeout.
    store.set(f"arrived/{rank}", "")
    store.wait([f"arrived/{other}" for other in range(size)])
    try:
        group: Any = dist.ProcessGroupGloo(store, rank, size, CONNECT_TIMEOUT)
        group.barrier().wait()
    except RuntimeError as error:
        raise UserError(
            f"Rank {rank} cannot connect to the other ranks. On each node, set GLOO_SOCKET_IFNAME "
            "to the network interface that reaches the other nodes (`ip -brief address` lists "
            "them), and let the firewall pass all TCP ports between the nodes. "
            f"It is now {os.environ.get('GLOO_SOCKET_IFNAME') or 'unset'}, and gloo says: {error}"
        ) from None
    yield  # The group stays open meanwhile, since a slower rank may still be in its barrier.


def unusable_gpus() -> str:
    """What is wrong if the driver shows cards that torch cannot use; else nothing."""
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return ""
    return (
        f"This machine has a GPU that torch cannot use. torch needs a driver for CUDA "
        f"{torch.version.cuda}: update the driver, or set CUDA_VISIBLE_DEVICES= to use the CPU."
    )


@cache
def join_cluster() -> Cluster:
    """The process joins once, however many runs it makes."""
    return Cluster()
