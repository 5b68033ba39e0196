"""Held-out accuracy by step, with a rollout server and without: python -m benchmarks.staleness"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.serving import on_core, served
from glassloop import load_config


def train(settings: list[str], seed: int, core: int | None) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [*on_core(core), sys.executable, "-m", "glassloop", "train", *settings]
        command += [f"run.seed={seed}", f"run.dir={folder}", "run.wandb=off"]
        subprocess.run(command, stdout=sys.stderr, check=True)
        return list(map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines()))


def cells(runs: list[list[dict[str, float]]]) -> tuple[list[int], str]:
    """The validated steps, and the mean accuracy at each with its range over the seeds."""
    accuracies: dict[int, list[float]] = {}
    rows = [row for run in runs for row in run]
    for row in rows:
        for key in filter(lambda key: key.startswith("val-core/") and "/acc/" in key, row):
            accuracies.setdefault(int(row["step"]), []).append(100 * row[key])
    found = [f"{fmean(own):.0f} ({min(own):.0f}-{max(own):.0f})" for own in accuracies.values()]
    steps = [row for row in rows if "timing_s/step" in row]
    found.append(f"{fmean(row.get('rollout/staleness/mean', 0) for row in steps):.1f}")
    found.append(f"{fmean(row['timing_s/step'] for row in steps):.1f}")
    return list(accuracies), " | ".join(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?", default="quickstart")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", choices=["colocated", "server"])
    args = parser.parse_args()
    settings = [args.recipe, "train.eval_every=4", *args.overrides]
    runs = {}
    if args.only != "server":
        runs["Colocated"] = [train(settings, seed, None) for seed in args.seeds]
    if args.only != "colocated":
        model = load_config(args.recipe, args.overrides).model.name
        with served(model, "--rollout", core=1) as url:
            settings.append(f"rollout.servers={url}")
            runs["A server"] = [train(settings, seed, 0) for seed in args.seeds]
    steps = cells(next(iter(runs.values())))[0]
    columns = ["Sampling", *(f"Step {step}" for step in steps), "Mean staleness", "Step, s"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for name, own in runs.items():
        print(f"| {name} | {cells(own)[1]} |")


if __name__ == "__main__":
    main()
