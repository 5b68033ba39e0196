"""What a run's precision costs it: the noise in its log-probs, and the updates that round away."""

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
SAMPLED_LAYERS = 16  # with LoRA, of those that have an adapter


class UpdateSurvival:
    """How much of the master weights' change since the start the sampling weights have.

    Make it before a checkpoint is restored, so that a resumed run has the same start.
    """

    def __init__(self, zero: ZeroModel, model: Any, cluster: Cluster) -> None:
        self._zero, self._model, self._cluster = zero, model, cluster
        layers = lora.adapted_layers(model)
        self._layers = Random(0).sample(layers, min(SAMPLED_LAYERS, len(layers)))
        self._stride = sum(map(len, zero.master_shards())) // SAMPLED_WEIGHTS | 1
        self._start = self._masters()

    def measure(self) -> float | None:
        """The projection of one change on the other; None until a weight has moved."""
        sums = np.zeros(2)
        for exact, sampled in self._merged_changes() if self._layers else self._changes():
            sums += float((sampled * exact).sum()), float((exact * exact).sum())
        kept, whole = np.sum(self._cluster.gather(sums), axis=0)
        return float(kept / whole) if whole else None

    def _masters(self) -> Tensor:
        return torch.cat([shard[:: self._stride] for shard in self._zero.master_shards()])

    def _changes(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The sampling weights are the master weights, rounded to the nearest."""
        now = self._masters()
        yield now - self._start, now.to(self._model.dtype) - self._start

    def _merged_changes(self) -> Iterator[tuple[Tensor, Tensor]]:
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
