"""A recipe's result, time and memory: python benchmarks/learning.py [RECIPE] [k=v ...]"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

SHOWN = re.compile(r"val-core/.*|val-aux/[^/]+/(first_try/mean@1|gkd/teacher_student_gap)")


def run(seed: int, folder: Path, settings: list[str]) -> str:
    command = [sys.executable, "-m", "glassloop", "train", *settings]
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(
        [*command, f"run.seed={seed}", f"run.dir={folder}"], stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):  # with the reward workers and wandb's service
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"Seed {seed} failed.")
    seconds = time.perf_counter() - started
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    before, *_, after = (row for row in rows if "timing_s/testing" in row)
    changes = ", ".join(
        f"{key.split('/', 2)[2]} {before[key]:.4f} to {after[key]:.4f}"
        for key in filter(SHOWN.fullmatch, before)
    )
    return f"| {seed} | {changes} | {seconds:.0f} s | {peak / 2**30:.1f} GiB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="as for glassloop train")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    print("| Seed | Held out | Whole command | Peak memory |\n|---|---|---|---|")
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            print(run(seed, Path(folder), args.settings), flush=True)


if __name__ == "__main__":
    main()
