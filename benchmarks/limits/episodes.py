"""Threads and memory of many episodes with an environment: python -m benchmarks.limits.episodes

Each row is a process that trains or validates a tiny model on episodes of two short turns.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq

GROUP = 16
# The command, the episodes, and the limit on those that are played at one time.
ROWS = [
    ("train", 512, None),
    ("train", 4096, 4096),
    ("train", 4096, None),
    ("train", 40960, None),
    ("eval", 5000 * GROUP, None),
]


class Twice:
    def __init__(self, row: dict[str, Any]) -> None:
        self.turns = 0

    def reset(self) -> None:
        return None

    def step(self, text: str) -> tuple[str, bool, dict[str, int]]:
        self.turns += 1
        return "t3", self.turns == 2, {"reward": len(text) % 2}


def measure(model: Path, command: str, episodes: int, limit: int | None) -> list[float]:
    """The peaks of the threads, the address space and the resident memory, and the seconds."""
    with tempfile.TemporaryDirectory() as name:
        folder, groups = Path(name), episodes // GROUP
        rows = ({"prompt": f"t{n % 400} t{n // 400}"} for n in range(groups))
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        settings = [
            f"model.name={model}",
            f"data.{command}={folder}/rows.jsonl",
            "rollout={env: 'benchmarks.limits.episodes:Twice', max_new_tokens: 2, max_turns: 2}",
            f"rollout={{samples_per_prompt: {GROUP}, max_episode_tokens: 32}}",
            f"rollout.prompts_per_step={groups if command == 'train' else 32}",
            f"rollout.max_concurrent_episodes={json.dumps(limit)}",
            "rollout.engine_args.kv_cache_memory_bytes=268435456",
            f"eval.samples_per_prompt={GROUP}",
            "train.steps=1",
            f"run={{dir: {folder}/run, wandb: off}}",
        ]
        started, peaks = time.monotonic(), [0.0] * 3
        arguments = [sys.executable, "-m", "glassloop", command, "grpo", *settings]
        process = psutil.Popen(arguments, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                now = process.num_threads(), memory.vms / 1e9, memory.rss / 1e9
                peaks = list(map(max, peaks, now))
            time.sleep(0.05)
        seconds = time.monotonic() - started
        if process.returncode:
            sys.exit("The run failed.")
        (path,) = folder.glob("run/*trajectories/*.parquet")
        if pq.read_table(path, columns=["num_turns"])[0].to_pylist() != [2] * episodes:
            sys.exit("Some episodes were not played to their end.")
    return [*peaks, seconds]


def main() -> None:
    from benchmarks.speed.workloads import MODELS, write_model
    from glassloop.console import library_output_to

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=10**6, help="skip rows with more episodes")
    most = parser.parse_args().most
    print("| Episodes | At once | Threads | Address space, GB | Resident, GB | Whole run, s |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as model:
        with library_output_to(None):
            write_model(MODELS["tiny"][0], Path(model), on_gpu=False)
        for command, episodes, limit in (row for row in ROWS if row[1] <= most):
            threads, virtual, resident, seconds = measure(Path(model), command, episodes, limit)
            print(
                f"| {episodes:,} in a {'step' if command == 'train' else 'validation'} | "
                f"{'All' if limit else 'The default'} | {threads:,.0f} | {virtual:.1f} | "
                f"{resident:.1f} | {seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
