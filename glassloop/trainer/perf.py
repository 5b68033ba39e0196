"""FLOP counts, the device's peak speed, memory use and profiler traces."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from glassloop.clock import Clock
from glassloop.configs.schema import TrainConfig
from glassloop.distributed import Cluster, join_cluster
from glassloop.trainer.model.packing import Work
from glassloop.trainer.model.towers import below_head

# Dense bfloat16 FLOP/s by NVIDIA's data sheets. The first name that matches counts.
_PEAKS = {"NVL": 835e12, "H100 PCIe": 756e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


def forward_flops(model: Any, trained_only: bool = False) -> Callable[[Work], int]:
    """Return a function that counts a forward pass's FLOPs. An embedding lookup costs none.

    A backward pass costs as much again, plus the `trained_only` count for weight gradients.
    """
    config = model.config.get_text_config()
    weight = model.get_output_embeddings().weight
    head = weight.numel() if weight.requires_grad or not trained_only else 0
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    layers = sum(
        # transformers stacks a layer's experts in one tensor, and a token visits only some.
        parameter[0].numel() * chosen if name.endswith(".experts") else parameter.numel()
        for name, module in below_head(model).named_modules()
        if not isinstance(module, torch.nn.Embedding)
        for parameter in module.parameters(recurse=False)
        if parameter.requires_grad or not trained_only
    )
    heads = getattr(config, "num_attention_heads", 0)
    width = heads * config.head_dim if getattr(config, "head_dim", None) else config.hidden_size
    attention = config.num_hidden_layers * width if heads else 0
    return lambda work: int(
        2 * (layers * work.fed + head * work.predicted + attention * work.pairs)
    )


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the data sheet's FLOP/s if it is known, or else time a few large matrix products."""
    on_gpu = device.type == "cuda"
    if on_gpu and dtype == torch.bfloat16:
        for name, peak in _PEAKS.items():
            if name in torch.cuda.get_device_name(device):
                return peak
    size = 8192 if on_gpu else 192
    # A CPU that has no arithmetic for the dtype would take half a minute over the full size.
    while (seconds := _time_product(size, device, dtype)) < 0.05 and size < 1536:
        size *= 2
    return 2 * size**3 / seconds


def _time_product(size: int, device: torch.device, dtype: torch.dtype) -> float:
    matrix, seconds = torch.ones(size, size, device=device, dtype=dtype), []
    for _ in range(3):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def machine_stats(cluster: Cluster, dtype: torch.dtype) -> dict[str, float]:
    size = {"world_size": cluster.size, "peak_flops": peak_flops(cluster.device, dtype)}
    return size | memory_use(cluster)


def memory_use(cluster: Cluster) -> dict[str, float]:
    """Return the most memory that any rank uses, in GiB."""
    used = {"host_memory": psutil.virtual_memory().used}
    if cluster.device.type == "cuda":
        used["allocated_memory"] = torch.cuda.max_memory_allocated()
        used["reserved_memory"] = torch.cuda.max_memory_reserved()
    ranks = cluster.gather(used)
    return {name: max(rank[name] for rank in ranks) / 2**30 for name in used}


@contextmanager
def profiled(step: int, config: TrainConfig, folder: Path, clock: Clock) -> Iterator[None]:
    """Write a Chrome trace of the block, if the step is one of `train.profile_steps`."""
    if step not in config.profile_steps:
        yield
        return
    path = folder / "profiles" / f"step_{step:06d}_rank{join_cluster().rank}.json.gz"
    profiler = torch.profiler.profile()
    with clock("start_profile"):
        profiler.start()
    try:
        yield
    except BaseException:
        profiler.stop()
        raise
    with clock("stop_profile"):
        profiler.stop()
        path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(path))
