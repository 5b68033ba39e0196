"""The trainer's end of a weight transfer: NCCL between GPUs, and gloo between CPUs.

Each server has a process group of its own, so that one can die and come back without the others.
"""

import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor


def address_towards(host: str) -> str:
    """The address at which `host` reaches this machine. No packet is sent to find it."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((host, 9))
        return str(route.getsockname()[0])


def gloo_group(store: Any, address: str, rank: int, size: int, timeout_s: float) -> Any:
    """A group apart from the process's own. Only private options choose the address to use."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timedelta(seconds=timeout_s)
    return gloo(store, rank, size, options)


class Link:
    """`open` and `send` block until the server, which is told by HTTP, has done its part."""

    def __init__(self, url: str, workers: int, device: torch.device, timeout_s: float) -> None:
        self._device, self._timeout_s, self._size = device, timeout_s, workers + 1
        self._address = address_towards(urlsplit(url).hostname or "")
        self._listener = socket.create_server((self._address, 0))
        self._port = self._listener.getsockname()[1]
        self._group: Any = None

    @property
    def init_info(self) -> dict[str, Any]:
        """What vLLM's `/init_weight_transfer_engine` takes. The trainer is rank 0."""
        meeting = {"master_address": self._address, "master_port": self._port}
        return meeting | {"rank_offset": 1, "world_size": self._size}

    def open(self) -> None:
        if self._device.type == "cuda":
            from vllm.distributed.weight_transfer.nccl_common import trainer_init

            self._listener.close()  # vLLM listens on this port itself.
            with torch.cuda.device(self._device):
                self._group = trainer_init(self.init_info)
            return
        store = dist.TCPStore(
            self._address,
            self._port,
            is_master=True,
            timeout=timedelta(seconds=self._timeout_s),
            master_listen_fd=self._listener.detach(),
            use_libuv=False,
        )
        self._group = gloo_group(store, self._address, 0, self._size, self._timeout_s)

    def send(self, tensors: Sequence[Tensor]) -> None:
        group = self._group
        if self._device.type != "cuda":
            for tensor in tensors:
                group.broadcast(tensor, 0).wait()
            return
        # On a stream of its own, a broadcast to a dead server holds up no other work.
        with torch.cuda.device(self._device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.default_stream())
            for tensor in tensors:
                group.broadcast(tensor, src=0, stream=stream)
            stream.synchronize()

    def close(self) -> None:
        self._listener.close()
        group, self._group = self._group, None
        if group and self._device.type == "cuda":
            group.destroy()  # This also ends a broadcast that hangs.
