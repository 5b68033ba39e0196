"""Time and memory as the work grows, and over many steps: python -m benchmarks.speed.scaling"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.speed.floors import forward_flops
from benchmarks.speed.jobs import Job, run
from benchmarks.speed.workloads import MODELS, Workload

BASE = Workload(1)
GROWN = {
    "8 x 235 tokens": BASE,
    "80 x 235": replace(BASE, prompts=10),
    "8 x 2,350": replace(BASE, response_tokens=2350),
}
LONG_RUN, WINDOW = Workload(2, 40, 24), 50


def growth(model: str, models: Path) -> None:
    print("| Samples | FLOPs | Step, s | Generation | The rest | Peak GiB |\n" + "|---" * 6 + "|")
    first: list[float] = []
    for name, workload in GROWN.items():
        result = run(Job("glassloop", workload, model, 2), models)
        step, gen = result.steps[1]["seconds"], result.steps[1]["gen"]
        found = [step, gen, step - gen, result.peak_memory]
        first = first or found
        work = forward_flops(MODELS[model][0], workload) / forward_flops(MODELS[model][0], BASE)
        cells = (f"{now:.2f} ({now / was:.1f}x)" for now, was in zip(found, first, strict=True))
        print(f"| {name} | {work:.1f}x | {' | '.join(cells)} |", flush=True)


def drift(model: str, models: Path) -> None:
    settings = {"rollout.carry_over": "true"}
    steps = run(Job("glassloop", LONG_RUN, model, 6 * WINDOW, settings), models).steps
    print("| Steps | Median step, s | Median resident GiB |\n|---|---|---|")
    for start in range(0, len(steps), WINDOW):
        seconds, resident = (
            median(step[key] for step in steps[start : start + WINDOW])
            for key in ("seconds", "resident")
        )
        print(f"| {start + 1}-{start + WINDOW} | {seconds:.3f} | {resident:.3f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or ["growth", "drift"]:
            {"growth": growth, "drift": drift}[part]("12M", Path(scratch))
