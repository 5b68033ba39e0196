"""The most memory that some work takes."""

import threading
import time
from collections.abc import Callable

import psutil
import torch

from glassloop.distributed import Cluster
from glassloop.trainer.check.trial import Verdict

LOOK_EVERY_S = 0.005


def measure(cluster: Cluster, work: Callable[[], str]) -> Verdict:
    """What the work says, after the peak memory of the fullest rank."""
    on_gpu, process = cluster.device.type == "cuda", psutil.Process()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    resident, done, started = process.memory_info().rss, threading.Event(), time.perf_counter()

    def watch() -> None:
        nonlocal resident
        while not done.wait(LOOK_EVERY_S):
            resident = max(resident, process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        said = work()
    finally:
        done.set()
        watcher.join()
    peaks = f"{max(cluster.gather(resident)) / 2**30:.2f} GiB of host memory"
    if on_gpu:
        used, total = max(cluster.gather(_gpu_peak()))
        peaks = f"{used / 2**30:.1f} of the GPU's {total / 2**30:.0f} GiB and {peaks}"
    return Verdict(True, f"Peak {peaks}, in {time.perf_counter() - started:.0f} s. {said}")


def _gpu_peak() -> tuple[int, int]:
    """The bytes in use at the peak, and all that there are.

    torch's own count misses CUDA graphs and NCCL, and includes what a sleeping engine gave back.
    So this is the driver's count now, plus what torch has released since its peak.
    """
    free, total = torch.cuda.mem_get_info()
    released = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    return total - free + released, total
