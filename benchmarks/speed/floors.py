"""The least time that this machine's arithmetic and memory allow for each phase of a step."""

import time

import torch

from benchmarks.speed.workloads import MODELS, Shape, Workload
from glassloop.trainer.perf import peak_flops


def forward_flops(shape: Shape, workload: Workload) -> float:
    """Over a step's samples, with each prompt computed once."""
    prompt, fed = workload.prompt_tokens, [length - 1 for length in workload.lengths]
    tokens = workload.prompts * prompt + sum(fed)
    pairs = workload.prompts * prompt**2 / 2 + sum(n * prompt + n**2 / 2 for n in fed)
    dense = shape.in_layers * tokens + shape.in_head * sum(workload.lengths)
    return 2 * dense + 4 * shape.layers * shape.width * pairs


class Machine:
    def __init__(self) -> None:
        on_gpu = torch.cuda.is_available()
        device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
        self.flops, self._bytes = peak_flops(torch.device(device), dtype), dtype.itemsize
        large, seconds = torch.ones(2**31 if on_gpu else 2**27, device=device, dtype=dtype), []
        for _ in range(5):
            started = time.perf_counter()
            large.sum().item()
            seconds.append(time.perf_counter() - started)
        self.bandwidth = large.nbytes / min(seconds)

    def floors(self, model: str, workload: Workload) -> dict[str, float]:
        """Generation has two: `compute` and `memory`."""
        student, teacher = MODELS[model]
        forward, weights = forward_flops(student, workload), student.in_layers + student.in_head
        # Each round of decoding reads the weights, and every running sample's keys and values.
        cached = sum(n * workload.prompt_tokens + n**2 / 2 for n in workload.lengths)
        read = weights * workload.longest + 2 * student.layers * student.kv_width * cached
        learning = 1 - int(workload.unanimous * workload.prompts) / workload.prompts
        update = forward * (1 + 2 * learning) + workload.teacher * forward_flops(teacher, workload)
        return {
            "compute": forward / self.flops,
            "memory": read * self._bytes / self.bandwidth,
            "update": update / self.flops,
            "sync": 2 * weights * self._bytes / self.bandwidth,
        }
