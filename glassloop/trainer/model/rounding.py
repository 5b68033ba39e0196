"""Measures what low precision costs: noise in the log-probs, and updates that round away."""

from collections.abc import Iterator
from contextlib import contextmanager
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassloop.distributed import Cluster
from glassloop.trainer.model import lora
from glassloop.trainer.model.zero import ZeroModel

SAMPLED_WEIGHTS = 2**18  # on each rank
SAMPLED_LAYERS = 16  # with LoRA, the adapted layers that are measured


class UpdateSurvival:
    """Measures how much of the master weights' change has reached the sampling weights.

    Make it before a checkpoint is restored, so that a resumed run measures from the same start.
    """

    def __init__(self, zero: ZeroModel, model: Any, cluster: Cluster) -> None:
        self._zero, self._model, self._cluster = zero, model, cluster
        layers = lora.adapted_layers(model)
        self._layers = Random(0).sample(layers, min(SAMPLED_LAYERS, len(layers)))
        self._stride = sum(map(len, zero.master_shards())) // SAMPLED_WEIGHTS | 1
        self._start = self._masters()

    def measure(self) -> float | None:
        """Project the sampling weights' change on the masters'. Return None if nothing moved."""
        sums = np.zeros(2)
        for exact, sampled in self._changes():
            sums += float((sampled * exact).sum()), float((exact * exact).sum())
        kept, whole = np.sum(self._cluster.gather(sums), axis=0)
        return float(kept / whole) if whole else None

    def _masters(self) -> Tensor:
        return torch.cat([shard[:: self._stride] for shard in self._zero.master_shards()])

    def _changes(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pairs of changes since the start: the master weights' and the sampling weights'."""
        if not self._layers:  # Without LoRA, the sampling weights are the rounded master weights.
            now = self._masters()
            yield now - self._start, now.to(self._model.dtype) - self._start
        for name in self._layers:
            layer = self._model.get_submodule(name)
            held = {f"{name}.{key}": tensor for key, tensor in self._zero.weights(layer)}
            masters = {f"{name}.{key}": tensor for key, tensor in self._zero.master_weights(layer)}
            exact, sampled = (
                dict(lora.merged(self._model, weights.items()))[f"{name}.weight"]
                for weights in ({key: t.float() for key, t in held.items()} | masters, held)
            )
            base = held[f"{name}.base_layer.weight"].float()
            yield exact - base, sampled - base


@contextmanager
def rounding_differently(model: Any) -> Iterator[None]:
    """Move the embeddings by one rounding error, so that all later operations round another way.

    A pass in this block then differs from a usual one about as much as a healthy engine does.
    """
    generator = torch.Generator().manual_seed(0)

    def nudge(_: Any, __: Any, embedded: Tensor) -> Tensor:
        error = torch.rand(embedded.shape[-1], generator=generator).to(embedded.device) - 0.5
        return (embedded * (1 + error * torch.finfo(embedded.dtype).eps)).to(embedded.dtype)

    with model.get_input_embeddings().register_forward_hook(nudge):
        yield
