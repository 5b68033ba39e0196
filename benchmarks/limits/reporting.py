"""The memory that reporting a long step takes: python -m benchmarks.limits.reporting [SAMPLES ...]

Each case runs in a fresh process, on made-up samples of 8,000 tokens, with offline wandb, a wandb
table, a metric of the user's own, findings and the report. The peak is the growth of that process's
resident memory from before the samples were made, so it includes them. The default is 2,048
samples; 20,480 need 6 GB for GRPO and about twice that with a teacher. `--cases` chooses among the
cases.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import glassloop
from glassloop.console import Console
from glassloop.metrics.reporter import Reporter
from glassloop.metrics.splits import Categories
from glassloop.scripts.cli import main as command
from glassloop.trajectory import (
    TEACHER_COLUMNS,
    Exchange,
    Grade,
    Group,
    Opening,
    Problem,
    Segment,
    Trajectory,
)

TOKENS, PROMPT_TOKENS, REPETITIONS, SEGMENTS = 8000, 300, 8, 4
CATEGORIES = [f"topic{number}" for number in range(10)]
TRAINED = ("logprobs", "old_logprobs", "ref_logprobs", "entropy")
# The trainer's per-token columns in each case.
CASES = {
    "grpo": TRAINED,
    "distillation": (*TRAINED, *TEACHER_COLUMNS),
    "segments": TRAINED,
    "validation": (),
    "taught_validation": (*TRAINED, *TEACHER_COLUMNS),
}
METRIC = "def surprise(trajectory): return -trajectory.rollout_logprobs"


class Words:
    """A tokenizer whose tokens are numbers of four digits and a space."""

    words = np.array([f"{number:04} " for number in range(10000)], "S5")

    def decode(self, ids: Sequence[int]) -> str:
        return self.words[ids].tobytes().decode()

    def text_offsets(self, ids: list[int]) -> np.ndarray:
        return 5 * np.arange(len(ids))


def made_up_groups(case: str, samples: int, tokens: int = TOKENS) -> list[Group]:
    rng, groups = np.random.default_rng(0), []
    for number in range(samples // REPETITIONS):
        own = [_sample(case, repetition, tokens, rng) for repetition in range(REPETITIONS)]
        problem = Problem(str(number), "made", CATEGORIES[number % 10], "?", "7", {})
        groups.append(Group(str(number), problem, _ids(PROMPT_TOKENS, rng), own))
    return groups


def _ids(count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(0, 10000, count, np.int32)


def _sample(case: str, repetition: int, tokens: int, rng: np.random.Generator) -> Trajectory:
    ids, score = _ids(tokens, rng), float(rng.integers(2))
    logprobs = -rng.random(tokens, np.float32)
    reason = "length" if repetition % 2 else "stop"
    sample = Trajectory(repetition, Words().decode(ids), ids, logprobs, ids >= 0, reason, 0)
    sample.grade, sample.reward, sample.advantage = Grade(score, score > 0, "7"), score, score - 0.5
    sample.tokens = {name: -rng.random(tokens, np.float32) for name in CASES[case]}
    if case == "segments":  # Each has two turns, whose last fifth is the environment's reply.
        place, size = np.arange(tokens, dtype=np.int32), tokens // SEGMENTS
        segments = [_segment(ids, slice(n * size, (n + 1) * size), rng) for n in range(SEGMENTS)]
        turns = place // (size // 2)
        sample.exchange = Exchange(segments[0].opening, turns=turns, segments=segments)
        sample.loss_mask, sample.num_turns = place % (size // 2) < 0.4 * size, 2 * SEGMENTS
    return sample


def _segment(ids: np.ndarray, span: slice, rng: np.random.Generator) -> Segment:
    opening = Opening([{"role": "user", "content": "?"}], [], True, _ids(PROMPT_TOKENS, rng))
    text = Words().decode(ids[span])
    return Segment(opening, [{"role": "assistant", "content": text}], text, span)


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def report(case: str, groups: list[Group], folder: Path) -> None:
    folder.mkdir()
    (folder / "own.py").write_text(METRIC)
    settings = ["model.name=made-up", "reward.name=exact", "run.wandb=offline"]
    config = glassloop.load_config(None, [*settings, f"metrics.custom={folder}/own.py:surprise"])
    with Console() as console:
        reporter = Reporter(config, folder, Words(), Categories(CATEGORIES, 20), console)
        with reporter.writing(first_step=0):
            if case.endswith("validation"):
                reporter.validation(0, groups, {"testing": 1})
            else:
                reporter.step(1, groups, {}, {"step": 1})


def measure(case: str, samples: int, scratch: Path) -> str:
    report(case, made_up_groups(case, 16, 40), scratch / "warm-up")  # It loads the libraries.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, groups = resident("VmRSS"), made_up_groups(case, samples)
    size, started = resident("VmRSS") - before, time.process_time()
    report(case, groups, scratch / "run")
    peak, seconds = resident("VmHWM") - before, time.process_time() - started
    return f"{size / 1e9:.2f} GB | {peak / 1e9:.2f} GB | {peak / size:.2f} | {seconds:.0f} s"


def measure_command(*arguments: str) -> str:
    """The peak of the whole process, with its libraries."""
    if command(list(arguments)):
        raise RuntimeError(f"glassloop {arguments[0]} failed.")
    return f"{resident('VmHWM') / 1e9:.2f} GB, {time.process_time():.0f} s"


def silence() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="*", type=int, default=[2048])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    print("| Case | Samples | Their size | Peak | Ratio | CPU time | show | report | diagnose |")
    print("|---" * 9 + "|")
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, silence, max_tasks_per_child=1) as pool:
        for samples, case in ((samples, case) for samples in args.samples for case in args.cases):
            with tempfile.TemporaryDirectory() as scratch:
                cells = [pool.submit(measure, case, samples, Path(scratch)).result()]
                run = f"{scratch}/run"
                Path(run, "findings.json").unlink()  # The commands must find the examples anew.
                show = ["show", run, *["--eval"] * case.endswith("validation")]
                for arguments in (show, ["report", run], ["diagnose", run]):
                    cells.append(pool.submit(measure_command, *arguments).result())
            print(f"| {case} | {samples:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
