"""What a rollout server gains, on one core for each side: python -m benchmarks.speed.overlap"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks.serving import served
from benchmarks.speed.jobs import Job, run, write_models
from benchmarks.speed.workloads import Workload

MODEL = "12M"
# Sampling and training take about as long on these: the first leans one way, and the second the
# other. A step's responses end together, so a sync can find them all at their longest.
BALANCED = Workload(1, 296, 235), Workload(2, 100, 235)
TOOLS = Workload(4, 100, 32, turns=3)


def balanced(url: str, models: Path, steps: int) -> None:
    print("| Prompts | Sampling alone, s | Training alone, s | Together, s | Over the slower |")
    print("|---|---|---|---|---|")
    for workload in BALANCED:
        job = Job("glassloop", workload, MODEL, steps, {"rollout.servers": url}, core=0)
        # At a staleness of 0 the sides take turns, which times each alone.
        on_policy = replace(job, steps=5, settings=job.settings | {"rollout.max_staleness": 0})
        in_turn = run(on_policy, models).steps[1:]
        sampling = fmean(step["gen"] for step in in_turn)
        training = fmean(step["seconds"] - step["gen"] for step in in_turn)
        # The first two steps fill the pipeline, and the last has nothing to sample beside it.
        both = fmean(step["seconds"] for step in run(job, models).steps[2:-1])
        times = f"{sampling:.2f} | {training:.2f} | {both:.2f}"
        print(
            f"| {workload.prompts} | {times} | {both / max(sampling, training):.2f}x |", flush=True
        )


def tools(url: str, models: Path, steps: int) -> None:
    """Every step counts, the first and the last too."""
    ways = {
        "Colocated, the default": ({}, None),
        "Colocated, with partial rollouts": ({"rollout.carry_over": "true"}, None),
        "A server": ({"rollout.servers": url}, 0),
    }
    print("\n| Sampling | Step, s | Tokens a second | Ratio |\n|---|---|---|---|")
    rates = []
    for name, (settings, core) in ways.items():
        found = run(Job("glassloop", TOOLS, MODEL, steps, settings, core=core), models).steps
        seconds = sum(step["seconds"] for step in found)
        rates.append(sum(step["tokens"] for step in found) / seconds)
        ratio = rates[-1] / rates[0]
        print(f"| {name} | {seconds / steps:.1f} | {rates[-1]:.0f} | {ratio:.2f}x |", flush=True)


def main() -> None:
    parts = {"balanced": balanced, "tools": tools}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        models = Path(scratch)
        write_models(MODEL, models)
        with served(models / MODEL / "student", "--rollout", core=1) as url:
            for name in [args.only] if args.only else parts:
                parts[name](url, models, args.steps)


if __name__ == "__main__":
    main()
