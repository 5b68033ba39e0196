"""kill -9 at 20 random moments, against a run left alone: python -m benchmarks.kills

One command is started again after each kill. The run has vLLM, carry-over and an averaged teacher.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from benchmarks.speed.workloads import MODELS, Workload, write_model, write_rows
from glassloop.console import library_output_to
from glassloop.trainer.checkpoint.state import read_whole

MOMENTS = ["starting"] * 3 + ["training"] * 9 + ["saving"] * 8
STEPS = 100
SETTINGS = [
    "reward.name=benchmarks.speed.workloads:reward",
    "rollout={prompts_per_step: 4, samples_per_prompt: 4, max_new_tokens: 40, carry_over: true}",
    "rollout.stop=[t1, t2]",
    "objective.distill_weight=0.5",
    "teacher.self_distill=true",
    f"train={{steps: {STEPS}, lr: 1e-3, schedule: cosine, eval_every: 5}}",
    "train={save_every: 2, keep_checkpoints: 2}",
    "eval.max_prompts=4",
    "run={resume: true, wandb: offline}",
]


def start(scratch: Path, name: str) -> psutil.Popen:
    own = [f"model.name={scratch}/model", f"run.dir={scratch / name}"]
    own += [f"data.{kind}={scratch}/rows.jsonl" for kind in ("train", "eval")]
    with (scratch / "output").open("w") as output:
        command = [sys.executable, "-m", "glassloop", "train", "grpo", *SETTINGS, *own]
        return psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)


def kill_once(scratch: Path, moment: str, rng: random.Random) -> Counter[str]:
    process, folder = start(scratch, "killed"), scratch / "killed"

    def wait_for(condition: Callable[[], object]) -> None:
        while not condition():
            if process.poll() is not None:
                sys.exit(f"{(scratch / 'output').read_text()}\nThe run ended before its kill.")
            time.sleep(0.001)

    def saving() -> bool:
        return any(folder.glob("checkpoints/.*.partial"))

    if moment != "starting":
        wait_for(lambda: " reward " in (scratch / "output").read_text())
    if moment == "saving":
        wait_for(saving)
    time.sleep(rng.uniform(0, {"starting": 12, "training": 1.5, "saving": 0.03}[moment]))
    children = process.children(recursive=True)
    process.kill()
    process.wait()
    deadline = time.monotonic() + 30
    while (left := [child for child in children if alive(child)]) and time.monotonic() < deadline:
        time.sleep(0.2)
    for checkpoint in folder.glob("checkpoints/step_*"):
        read_whole(checkpoint)
    return Counter({"kills": 1, "left half a checkpoint": saving(), "processes left": len(left)})


def alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def results(folder: Path) -> dict[str, object]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    untimed = [{k: v for k, v in r.items() if not k.startswith(("timing", "perf"))} for r in rows]
    files = sorted(folder.glob("*trajectories/*"))
    return {
        "metrics": [row for row in untimed if len(row) > 2],  # a save's line has only its time
        "trajectories": [(path.name, repr(pq.read_table(path).to_pylist())) for path in files],
        "weights": (folder / "model" / "model.safetensors").read_bytes(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    rng, found = random.Random(parser.parse_args().seed), Counter[str]()
    with tempfile.TemporaryDirectory() as name:
        scratch, shape = Path(name), MODELS["tiny"][0]
        with library_output_to(None):
            write_model(shape, scratch / "model", on_gpu=False)
        write_rows(Workload(30, 12), 1, shape.vocabulary, scratch / "rows.jsonl")
        for moment in rng.sample(MOMENTS, len(MOMENTS)):
            found.update(kill_once(scratch, moment, rng))
        for run in ("killed", "whole"):
            if start(scratch, run).wait():
                sys.exit((scratch / "output").read_text())
        killed, whole = results(scratch / "killed"), results(scratch / "whole")
        ids = {path.name.split("-")[-1] for path in scratch.glob("killed/wandb/offline-run-*")}
    same = {part: killed[part] == whole[part] for part in whole}
    print(f"{dict(found)}\nwandb runs: {len(ids)}\nThe same as the run left alone: {same}")
    sys.exit(not all(same.values()) or found["processes left"] > 0)
