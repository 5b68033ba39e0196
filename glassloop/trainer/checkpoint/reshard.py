"""Loads DeepSpeed's shards on another number of ranks, or at another ZeRO stage.

DeepSpeed's universal checkpoints cannot move between stage 3 and the others, and they need a
converted copy on the disk. Here each rank maps the stored files, and reads only its own part.
"""

import logging
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glassloop.trainer.checkpoint.state import State

log = logging.getLogger(__name__)

MOMENTS = "exp_avg", "exp_avg_sq"
# The shape of each trained weight, in the order of the optimizer's groups.
Shapes = Sequence[Mapping[str, torch.Size]]


class Place(NamedTuple):
    """Where one rank keeps its piece of a weight, in the masters and in both moments alike."""

    name: str
    group: int  # A rank has one flat tensor for each group.
    span: slice  # within that tensor
    start: int  # within the flattened weight


class StoredShards:
    def __init__(self, folder: Path, state: State) -> None:
        self._folder, self._ranks, self._stage = folder, state.ranks, state.zero_stage
        prefix = "zero_pp_rank_0_" if self._stage == 3 else ""
        self._model = _open(folder / f"{prefix}mp_rank_00_model_states.pt")
        self._shapes: Shapes = self._model["param_shapes"]

    def fit(self, engine: Any) -> bool:
        """Whether DeepSpeed can load them as they are. Some of its options reorder the weights."""
        orders = [[list(group.items()) for group in s] for s in (self._shapes, _shapes(engine))]
        now = engine.dp_world_size, engine.zero_optimization_stage(), orders[1]
        return (self._ranks, self._stage, orders[0]) == now

    def reshard(self, engine: Any, masters: list[Tensor]) -> None:
        """Give `engine` its part of the optimizer. `masters` are its flat master weights."""
        if _by_name(self._shapes) != _by_name(_shapes(engine)):
            raise ValueError("its optimizer holds other weights")
        optimizer, stage = engine.optimizer, engine.zero_optimization_stage()
        stored, own = list(self._optimizers()), optimizer.state_dict()
        adam = _adam(own)["state"] = {}
        if first := _adam(stored[0])["state"].get(0):  # AdamW has no state until its first update.
            for group, shard in enumerate(masters):
                adam[group] = {key: torch.zeros_like(shard) for key in MOMENTS}
                adam[group]["step"] = first["step"].clone()
        if engine.fp16_enabled():
            own["loss_scaler"] = stored[0]["loss_scaler"]

        pieces, sizes = self._pieces(stored), list(map(len, masters))
        for name, group, span, start in _places(own, _shapes(engine), sizes, engine.global_rank):
            copy_part(pieces[name, "master"], start, masters[group][span])
            for key in MOMENTS if adam else ():
                copy_part(pieces[name, key], start, adam[group][key][span])

        if stage == 3:  # It keeps some weights gathered, and those are about to be out of date.
            optimizer.checkpoint_event_prologue()
        optimizer.load_state_dict([own] * engine.dp_world_size, load_from_fp32_weights=True)
        if stage == 3:
            optimizer.checkpoint_event_epilogue()
        else:
            optimizer.update_lp_params()
        for name in self._model["module"].keys() & self._model["buffer_names"]:
            engine.module.get_buffer(name).copy_(self._model["module"][name])
        log.info(
            f"Resharded the checkpoint from {self._ranks} rank(s) at ZeRO {self._stage} to "
            f"{engine.dp_world_size} at ZeRO {stage}."
        )

    def _optimizers(self) -> Iterator[dict[str, Any]]:
        prefix = "bf16_" if self._model["ds_config"]["bf16"]["enabled"] else ""
        for rank in range(self._ranks):
            name = f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            yield _open(self._folder / name)["optimizer_state_dict"]

    def _pieces(self, stored: list[dict[str, Any]]) -> dict[tuple[str, str], list[Tensor]]:
        """For each weight's master and moments, the views that make it up when they are joined."""
        pieces, sizes = defaultdict(list), list(map(len, _masters(stored[0])))
        for rank, optimizer in enumerate(stored):
            masters, adam = _masters(optimizer), _adam(optimizer)["state"]
            for name, group, span, _ in _places(optimizer, self._shapes, sizes, rank):
                pieces[name, "master"].append(masters[group][span])
                for key in MOMENTS if adam else ():
                    pieces[name, key].append(adam[group][key][span])
        for name, shape in _by_name(self._shapes).items():
            for key in ("master", *MOMENTS) if _adam(stored[0])["state"] else ("master",):
                if sum(map(len, pieces[name, key])) != shape.numel():
                    raise ValueError(f"its shards do not add up to {name}")
        return pieces


def copy_part(pieces: Sequence[Tensor], start: int, target: Tensor) -> None:
    """Fill `target` with what the flat pieces hold from `start` on, without joining them."""
    for piece in pieces:
        part = piece[max(start, 0) : max(start + len(target), 0)]
        target[max(-start, 0) :][: len(part)].copy_(part)
        start -= len(piece)


def _places(
    optimizer: dict[str, Any], shapes: Shapes, sizes: list[int], rank: int
) -> Iterator[Place]:
    """One rank's layout, given the length of each group's shards. Padding belongs to no place.

    DeepSpeed stores such a map for ZeRO 1 and 2, but it is wrong under `round_robin_gradients`.
    """
    gaps = optimizer.get("param_alignment_paddings")
    for group, (weights, size) in enumerate(zip(shapes, sizes, strict=True)):
        offset = 0
        if optimizer.get("zero_stage") == 3:  # It pads each weight, and cuts it evenly.
            for name, shape in weights.items():
                share = -(-shape.numel() // optimizer["partition_count"])
                filled = min(share, max(shape.numel() - rank * share, 0))
                yield Place(name, group, slice(offset, offset + filled), rank * share)
                offset += share
            if offset != size:
                raise ValueError("an option such as NVMe offload keeps it from being resharded")
        else:  # ZeRO 1 and 2 join the weights of a group, and cut that evenly.
            for index, (name, shape) in enumerate(weights.items()):
                here = offset - rank * size
                first, last = max(here, 0), min(here + shape.numel(), size)
                if first < last:
                    yield Place(name, group, slice(first, last), first - here)
                offset += shape.numel() + (gaps[group][index] if gaps else 0)


def _masters(optimizer: dict[str, Any]) -> list[Tensor]:
    flat = optimizer.get("fp32_flat_groups") or optimizer["single_partition_of_fp32_groups"]
    return [shard.detach() for shard in flat]


def _adam(optimizer: dict[str, Any]) -> Any:
    return optimizer.get("optimizer_state_dict") or optimizer["base_optimizer_state"]


def _shapes(engine: Any) -> Any:
    return engine._get_zero_param_shapes()  # DeepSpeed stores these, but has no public getter.


def _by_name(shapes: Shapes) -> dict[str, torch.Size]:
    return {name: shape for group in shapes for name, shape in group.items()}


def _open(path: Path) -> Any:
    """The tensors stay in the file until they are read, and a write would not reach it."""
    return torch.load(path, "cpu", weights_only=False, mmap=zipfile.is_zipfile(path))
