"""The quickstart's accuracy, time and memory on several seeds: python benchmarks/quickstart.py"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ACCURACY = "val-core/basics/acc/mean@1"


def run(seed: int, folder: Path, overrides: list[str]) -> str:
    command = [sys.executable, "-m", "glassloop", "train", f"run.seed={seed}", f"run.dir={folder}"]
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([*command, *overrides], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):  # with the reward workers and wandb's service
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"Seed {seed} failed.")
    seconds = time.perf_counter() - started
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    before, *_, after = (row[ACCURACY] for row in rows if ACCURACY in row)
    return f"| {seed} | {before:.1%} | {after:.1%} | {seconds:.0f} s | {peak / 2**30:.1f} GiB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    print("| Seed | Before | After | Whole command | Peak memory |\n|---|---|---|---|---|")
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            print(run(seed, Path(folder), args.overrides), flush=True)


if __name__ == "__main__":
    main()
