"""What many validation sources cost: python -m benchmarks.limits.validation_keys [SOURCES ...]

Each source has 10 categories, and each of those one made-up prompt with 16 samples. The reporter
writes two validations, with a pattern in `train.keep_best` and offline wandb without tables. The
default is 200 sources, and then 2,000.
"""

import json
import logging
import sys
import tempfile
import time
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np

import glassloop
from benchmarks.limits.reporting import CATEGORIES, Words, resident
from glassloop.console import Console
from glassloop.metrics.reporter import Reporter
from glassloop.metrics.splits import Categories
from glassloop.trainer.checkpoint.model_card import model_card
from glassloop.trajectory import Grade, Group, Problem, Trajectory

SAMPLES, VALIDATIONS = 16, 2
BEST = f"val-*/acc/mean@{SAMPLES}"


def made_up_groups(sources: int, step: int) -> list[Group]:
    rng, ids, groups = np.random.default_rng(step), np.arange(4, dtype=np.int32), []
    text, logprobs, mask = Words().decode(ids), np.zeros(len(ids), np.float32), ids >= 0
    for source, category in np.ndindex(sources, len(CATEGORIES)):
        samples = []
        for repetition, score in enumerate(rng.integers(2, size=SAMPLES).tolist()):
            sample = Trajectory(repetition, text, ids, logprobs, mask, "stop", step, reward=score)
            sample.grade = Grade(score, score > 0, str(score), extras={"incorrect_format": 0})
            samples.append(sample)
        problem = Problem(str(category), f"source{source}", CATEGORIES[category], "?", "1", {})
        groups.append(Group(f"{step}-{source}-{category}", problem, ids, samples))
    return groups


def measure(sources: int, folder: Path) -> str:
    settings = ["model.name=made-up", "reward.name=exact", "run.wandb=offline"]
    settings += ["metrics.table_every=0", f"train.keep_best={BEST}"]
    config = glassloop.load_config(None, settings)
    said, log = BufferingHandler(sys.maxsize), logging.getLogger("glassloop")
    started = time.process_time()
    with Console() as console:
        log.handlers = [said]
        reporter = Reporter(config, folder, Words(), Categories(CATEGORIES, 20), console)
        with reporter.writing(first_step=0):
            for step in range(VALIDATIONS):
                reporter.validation(step, made_up_groups(sources, step), {"testing": 1})
                reporter.best_step({step})
    results, lines = reporter.validations.results(), [line.getMessage() for line in said.buffer]
    with (folder / "metrics.jsonl").open() as file:
        keys = len(json.loads(file.readline()))
    cells = [
        f"{keys:,}",
        f"{(folder / 'report.html').stat().st_size / 1e6:.0f} MB",
        f"{max(len(line) for line in lines if line.startswith('validation at')):,}",
        f"{len(results):,}",
        f"{len(model_card(config, results)) / 1e3:.1f} kB",
        f"{(folder / 'findings.json').stat().st_size / 1e3:.1f} kB",
        f"{resident('VmHWM') / 1e9:.2f} GB",
        f"{time.process_time() - started:.0f} s",
    ]
    return " | ".join(cells)


if __name__ == "__main__":
    print(
        "| Sources | Keys | Report | Console line | Summary lines | Model card | Findings "
        f"| Peak memory | CPU time |\n{'|---' * 9}|"
    )
    for count in sorted(map(int, sys.argv[1:] or [200, 2000])):
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| {count:,} | {measure(count, Path(scratch))} |", flush=True)
