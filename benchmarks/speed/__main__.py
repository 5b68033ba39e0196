"""glassloop beside TRL, in turn on this machine: python -m benchmarks.speed [WORKLOAD ...]"""

import argparse
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean, median

import torch

from benchmarks.speed.floors import Machine
from benchmarks.speed.jobs import ALLOCATORS, Job, Result, run
from benchmarks.speed.workloads import MODELS, ON_CPU, ON_GPU, Workload

ON_A_GPU = torch.cuda.is_available()
# TRL's fastest on 2 CPU cores, and guesses for a GPU. --trl-micro-batch tries several.
MICRO_BATCH = {"long": 4, "tail": 2} if ON_A_GPU else {"long": 1}
USUAL_MICRO_BATCH = 16 if ON_A_GPU else 2
# The defaults leave room for a small card. These are as untried as TRL's.
OURS = {"train.micro_batch_tokens": 8192, "train.head_chunk_tokens": 2048} if ON_A_GPU else {}
# Carry-over waits for its stragglers once in five steps, so it is timed over two such rounds.
CARRY_OVER_STEPS = 10


class Timing:
    """Of a result's warm steps. With carry-over the steps differ by design, so all are averaged."""

    def __init__(self, result: Result, carried: bool = False) -> None:
        self.result, self._typical = result, fmean if carried else median
        self._steps = result.steps if carried else result.steps[1:]
        self.step, self.gen = self.of("seconds"), self.of("gen", "sync_weights")
        self.rest = self._typical(
            [s["seconds"] - _sum(s, "gen", "sync_weights") for s in self._steps]
        )

    def of(self, *phases: str) -> float:
        return self._typical([_sum(step, *phases) for step in self._steps])

    def cells(self) -> str:
        seconds = [step["seconds"] for step in self._steps]
        return (
            f"{self.step:.1f} ({min(seconds):.1f}-{max(seconds):.1f}) | {self.gen:.1f} "
            f"| {self.rest:.1f} | {self.result.peak_memory:.2f} | {self.result.start_up:.0f}"
        )


def _sum(step: dict[str, float], *phases: str) -> float:
    return sum(step.get(phase, 0) for phase in phases)


def compare(name: str, workload: Workload, args: argparse.Namespace, models: Path) -> Timing:
    """Prints a row for each run. The ratios are to the fastest of TRL's."""
    job, theirs = Job("trl", workload, args.model, 1 + args.steps, {}, args.allocator), []
    sizes = args.trl_micro_batch or [MICRO_BATCH.get(name, USUAL_MICRO_BATCH)]
    # Only vLLM can be told each response's length, and `generate` would drag all along with one.
    for engine, size in product(["vllm"] if workload.tail else args.trl_engine, sizes):
        settings = {"engine": engine, "micro_batch": size, "checkpointing": args.trl_checkpointing}
        theirs.append(Timing(run(replace(job, settings=settings), models)))
        print(
            f"| {name} | TRL, {engine}, micro-batch {size} | {theirs[-1].cells()} | | |", flush=True
        )
    job = replace(job, trainer="glassloop", settings=OURS | dict(s.split("=", 1) for s in args.set))
    if workload.tail:
        settings = {"rollout.carry_over": "true"} | job.settings
        job = replace(job, steps=CARRY_OVER_STEPS, settings=settings)
    ours, best = Timing(run(job, models), workload.tail), min(theirs, key=lambda t: t.step)
    ratios = f"{best.step / ours.step:.2f}x | {best.rest / ours.rest:.2f}x"
    print(f"| {name} | glassloop | {ours.cells()} | {ratios} |", flush=True)
    return ours


def main() -> None:
    workloads = ON_GPU if ON_A_GPU else ON_CPU
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(workloads)}; default: all")
    parser.add_argument("--model", choices=MODELS, default="1.5B" if ON_A_GPU else "12M")
    parser.add_argument("--steps", type=int, default=3, help="warm steps, after a cold one")
    parser.add_argument("--allocator", choices=ALLOCATORS, default="default", help="for both")
    parser.add_argument(
        "--trl-engine", nargs="+", choices=["vllm", "transformers"], default=["vllm"]
    )
    parser.add_argument("--trl-micro-batch", nargs="+", type=int)
    parser.add_argument("--trl-checkpointing", action="store_true", help="where memory needs it")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for glassloop")
    args = parser.parse_args()
    if unknown := set(args.workloads) - workloads.keys():
        parser.error(f"There is no workload {min(unknown)}. Choose from {', '.join(workloads)}.")
    if args.steps < 1 or not all("=" in setting for setting in args.set):
        parser.error("--steps must be at least 1, and each of --set a KEY=VALUE.")

    header("Trainer", "Step, s", "Generation", "The rest", "GiB", "Start-up", "Ratio", "The rest's")
    with tempfile.TemporaryDirectory() as models:
        names = args.workloads or workloads
        timings = {name: compare(name, workloads[name], args, Path(models)) for name in names}

    machine = Machine()
    print(f"\nAt {machine.flops / 1e9:.0f} GFLOP/s and {machine.bandwidth / 1e9:.0f} GB/s:\n")
    header("Generation", "Compute floor", "Memory floor", "Update", "Floor", "Sync", "Floor")
    for name, ours in timings.items():
        least = machine.floors(args.model, workloads[name])
        print(
            f"| {name} | {ours.of('gen'):.1f} | {least['compute']:.1f} | {least['memory']:.1f} "
            f"| {ours.of('update_actor', 'old_log_prob'):.1f} | {least['update']:.1f} "
            f"| {ours.of('sync_weights'):.3f} | {least['sync']:.3f} |"
        )


def header(*columns: str) -> None:
    print(f"| Workload | {' | '.join(columns)} |\n|---|" + "---|" * len(columns))


if __name__ == "__main__":
    main()
