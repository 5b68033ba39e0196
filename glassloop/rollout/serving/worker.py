"""What a rollout server's workers need. vLLM imports this before it loads the model.

On GPUs, vLLM receives weights by its own NCCL engine. This adds one that does the same over gloo.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.nccl_engine import (
    NCCLWeightTransferEngine,
    NCCLWeightTransferInitInfo,
    NCCLWeightTransferUpdateInfo,
)
from vllm.platforms import current_platform

from glassloop.rollout.engines import text_model, vllm_cpu
from glassloop.rollout.servers.links import address_towards, gloo_group

TIMEOUT_S = 120.0  # A trainer that dies closes its connection, which ends the wait sooner.


class Extension:
    """vLLM adds these methods to its worker."""

    def forget_trainer(self: Any) -> None:
        """The last trainer may have died in the middle of a sync. Only a private flag tells."""
        if self._weight_update_active:
            with suppress(RuntimeError):
                self.finish_weight_update()
            self._weight_update_active = False
        self.shutdown_weight_transfer_engine()


class GlooTransferEngine(WeightTransferEngine):
    init_info_cls, update_info_cls = NCCLWeightTransferInitInfo, NCCLWeightTransferUpdateInfo

    def init_transfer_engine(self, info: Any) -> None:
        parallel, timeout = self.parallel_config, timedelta(seconds=TIMEOUT_S)
        rank = info.rank_offset + parallel.data_parallel_index * parallel.world_size + parallel.rank
        store = dist.TCPStore(info.master_address, info.master_port, timeout=timeout)
        address = address_towards(info.master_address)
        self._group = gloo_group(store, address, rank, info.world_size, TIMEOUT_S)

    def start_weight_update(self) -> None:
        vllm_cpu.unpack(self.model)

    def receive_weights(self, info: Any) -> None:
        pairs: Any = []
        for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
            pairs.append((name, torch.empty(shape, dtype=getattr(torch, dtype))))
            self._group.broadcast(pairs[-1][1], 0).wait()
        if self.vllm_config.load_config.load_format == text_model.LOAD_FORMAT:
            pairs = text_model.text_weights(self.model, pairs)
        self.model.load_weights(pairs)

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self._group = None


def refusing_stale_tensors(engine: Any) -> type:
    """vLLM would only log that a sync has missed a tensor, and sample with its old values."""

    class Checked(engine):
        def start_weight_update(self) -> None:
            self._stale = {name for name, _ in self.model.named_parameters()}
            super().start_weight_update()

        def receive_weights(self, info: Any) -> None:
            def load_weights(pairs: Any, load: Any = self.model.load_weights) -> None:
                loaded = load(pairs)
                self._stale -= self._stale if loaded is None else loaded

            self.model.load_weights = load_weights
            try:
                super().receive_weights(info)
            finally:
                del self.model.load_weights

        def finish_weight_update(self) -> None:
            super().finish_weight_update()
            if self._stale:
                raise RuntimeError(f"The sync has left tensors stale, such as {min(self._stale)}.")

    return Checked


for name, engine in (("gloo", GlooTransferEngine), ("checked_nccl", NCCLWeightTransferEngine)):
    WeightTransferEngineFactory.register_engine(name, refusing_stale_tensors(engine))
if current_platform.is_cpu():
    vllm_cpu.patch_vllm()
    vllm_cpu.register_text_loader()
