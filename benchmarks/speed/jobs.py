"""One trainer on one workload, in a process of its own."""

import json
import os
import pickle
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.serving import on_core
from benchmarks.speed.workloads import MODELS, Workload, write_model, write_rows
from glassloop.console import library_output_to

ALLOCATORS = {
    "default": {},
    # glibc then keeps freed memory, so that large tensors cause no page faults.
    "tuned": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)},
}


@dataclass(frozen=True)
class Job:
    trainer: str  # "glassloop" or "trl"
    workload: Workload
    model: str
    steps: int
    settings: dict[str, Any] = field(default_factory=dict)  # in that trainer's own keys
    allocator: str = "default"
    core: int | None = None  # the only one that it may use


@dataclass(frozen=True)
class Result:
    steps: list[dict[str, float]]  # `seconds`, `gen`, `tokens`, `resident`, and the trainer's own
    start_up: float
    peak_memory: float  # GiB: on the GPU, or else resident in all the trainer's processes


def write_models(model: str, models: Path, teacher: bool = False) -> None:
    import torch

    for shape, name in zip(MODELS[model], ("student", "teacher"), strict=True):
        folder = models / model / name
        if not folder.exists() and (name == "student" or teacher):
            with library_output_to(None):
                write_model(shape, folder, torch.cuda.is_available())


def run(job: Job, models: Path) -> Result:
    write_models(job.model, models, job.workload.teacher)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_rows(job.workload, job.steps, MODELS[job.model][0].vocabulary, folder / "rows.jsonl")
        (folder / "job").write_bytes(pickle.dumps((job, models / job.model)))
        started = time.time()
        resident = watch([f"benchmarks.speed.in_{job.trainer}", scratch], job.allocator, job.core)
        found = json.loads((folder / "result.json").read_text())
    tokens = sum(step["tokens"] for step in found["steps"])
    if tokens != job.steps * job.workload.turns * sum(job.workload.lengths):
        sys.exit(f"{job.trainer} trained on {tokens} tokens, which is not the workload's number.")
    return Result(found["steps"], found["began"] - started, found["on_gpu"] or resident)


def watch(module: list[str], allocator: str = "default", core: int | None = None) -> float:
    """Run `python -m module`, and return the sum of its processes' peak resident GiB."""
    # Joining a cluster leaves variables that are meant for this process alone.
    environment = {k: v for k, v in os.environ.items() if not k.endswith(("RANK", "WORLD_SIZE"))}
    peak = 0.0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            [*on_core(core), sys.executable, "-m", *module],
            stdout=log,
            stderr=log,
            env=environment | ALLOCATORS[allocator],
        )
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):  # with any reward workers and wandb's service
                peak = max(peak, sum(map(_peak, [process, *process.children(recursive=True)])))
            time.sleep(0.5)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{log.read()[-4000:]}\n{' '.join(module)} failed.")
    return peak


def _peak(process: psutil.Process) -> float:
    """The kernel's own high-water mark, which polling cannot miss. A zombie has none."""
    with suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                return int(line.split()[1]) / 2**20
    return 0.0


class Recorder:
    """The other end: the job, as the trainer's process sees it, and the clock of its steps."""

    def __init__(self) -> None:
        self.folder = Path(sys.argv[1])
        self.job, self.models = pickle.loads((self.folder / "job").read_bytes())
        self._steps: list[dict[str, float]] = []
        self._began = self._last = 0.0

    def begin(self) -> None:
        self._began = self._last = time.time()

    def step(self, **measured: float) -> None:
        """A step lasts from the end of the one before, so logging is charged to it."""
        now, resident = time.time(), psutil.Process().memory_info().rss / 2**30
        self._steps.append(measured | {"seconds": now - self._last, "resident": resident})
        self._last = now

    def finish(self) -> None:
        import torch

        on_gpu = torch.cuda.is_available() and torch.cuda.max_memory_allocated() / 2**30
        found = {"steps": self._steps, "began": self._began, "on_gpu": on_gpu}
        (self.folder / "result.json").write_text(json.dumps(found))
