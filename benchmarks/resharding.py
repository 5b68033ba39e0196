"""Runs resumed on other ranks and stages, against unbroken ones: python -m benchmarks.resharding

Each run of a tiny model has an averaged teacher, takes 6 steps, and is resumed after the third.
The error is the distance from the unbroken run's master weights, over their change in steps 4 to 6.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.speed.workloads import MODELS, Workload, write_model, write_rows

SETTINGS = [
    "reward={name: 'benchmarks.resharding:reward', workers: 1}",
    "rollout={engine: transformers, prompts_per_step: 5, samples_per_prompt: 4}",
    "rollout={max_new_tokens: 24, stop: [t11, t12, t13]}",
    "objective.distill_weight=0.5",
    "teacher={self_distill: true, ema_rate: 0.3}",
    "train={steps: 6, save_every: 3, lr: 1e-3, weight_decay: 0.1}",
    "metrics.report=false",
    "run.wandb=off",
]
VARIANTS = {
    "float32": [],
    "vllm": ["rollout.engine=vllm"],
    "lora": ["model.lora_rank=4"],
    "offload": ["train.offload_optimizer=true"],
    "bfloat16": ["model.dtype=bfloat16"],
    "float16": ["model.dtype=float16"],
    "carry_over": ["rollout={engine: vllm, carry_over: true, spare_prompts: 3}"],
}
# In 16 bits, rounding soon changes a token.
MUST_AGREE, LIMIT = VARIANTS.keys() - {"bfloat16", "float16"}, 1e-3


class Run(NamedTuple):
    variant: str
    ranks: int
    stage: int

    def __str__(self) -> str:
        return f"{self.variant}-{self.ranks}-{self.stage}"


def resumes() -> list[tuple[Run, Run]]:
    """Pairs of an unbroken run and the run that goes on from its checkpoint."""
    shapes = {  # by variant and the unbroken run's ranks and stage
        ("float32", 2, 1): [(1, 3), (3, 2)],
        ("float32", 2, 2): [(1, 2), (3, 2), (2, 3), (2, 2)],
        ("float32", 2, 3): [(1, 3), (3, 3), (1, 1), (3, 2)],
        ("float32", 1, 2): [(2, 2), (2, 3)],
        ("vllm", 2, 2): [(1, 2), (3, 3)],
        ("lora", 2, 3): [(1, 2), (3, 3)],
        ("offload", 2, 2): [(1, 3), (3, 2)],
        ("bfloat16", 2, 1): [(1, 3), (3, 1)],
        ("float16", 2, 3): [(1, 2), (3, 3)],
        ("carry_over", 2, 2): [(1, 2), (3, 3)],
    }
    return [(Run(*old), Run(old[0], *new)) for old, news in shapes.items() for new in news]


def reward(response: str, answer: Any, row: dict[str, Any]) -> float:
    """Half of the responses succeed, so that most groups have a hint for the teacher."""
    return zlib.crc32(response.encode()) % 2


def train_all(scratch: Path) -> None:
    """One launch makes every run that has its number of ranks, and whose checkpoint is there."""
    import glassloop

    def train(run: Run, name: str, *more: str) -> None:
        if run.ranks == int(os.environ["WORLD_SIZE"]) and name not in done:
            own = [f"model.name={scratch}/model", f"data.train={scratch}/rows.jsonl"]
            own += [f"run.dir={scratch / name}", f"train.zero_stage={run.stage}", *more]
            glassloop.train(glassloop.load_config("grpo", SETTINGS + VARIANTS[run.variant] + own))
            done.add(name)

    done = {path.parent.name for path in scratch.glob("*/model")}
    for old, new in resumes():
        train(old, str(old))
        if str(old) in done:
            train(new, f"{old}-to-{new}", f"run.resume={scratch}/{old}/checkpoints/step_000003")


def launch(ranks: int, scratch: Path) -> None:
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "benchmarks.resharding", "--train-in", str(scratch)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stdout + ended.stderr)


def compare(whole: Path, resumed: Path) -> tuple[bool, float]:
    """Whether the runs sampled the same tokens, and the error."""
    import pyarrow.parquet as pq
    import torch
    from safetensors.torch import load_file

    def masters(run: Path, step: int) -> torch.Tensor:
        (path,) = run.glob(f"checkpoints/step_{step:06d}/*.safetensors")
        return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())])

    def tokens(run: Path) -> list[Any]:
        paths = sorted(run.glob("trajectories/step_00000[456].parquet"))
        return [pq.read_table(path)["response_ids"].to_pylist() for path in paths]

    gap, change = masters(resumed, 6) - masters(whole, 6), masters(whole, 6) - masters(whole, 3)
    return tokens(whole) == tokens(resumed), float(gap.norm() / change.norm())


def main(scratch: Path) -> bool:
    shape, passed = MODELS["tiny"][0], True
    write_model(shape, scratch / "model", on_gpu=False)
    write_rows(Workload(60, 12), 1, shape.vocabulary, scratch / "rows.jsonl")
    for ranks in (1, 2, 3, 1):
        launch(ranks, scratch)
    print("| Run | Ranks | ZeRO stage | Same samples | Error |\n|---|---|---|---|---|")
    for old, new in resumes():
        same, error = compare(scratch / str(old), scratch / f"{old}-to-{new}")
        passed &= error < LIMIT or old.variant not in MUST_AGREE
        passed &= error == 0 or old != new
        moves = f"{old.ranks} to {new.ranks} | {old.stage} to {new.stage}"
        print(f"| {old.variant} | {moves} | {'yes' if same else 'no'} | {error:.0e} |")
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train-in", type=Path, help=argparse.SUPPRESS)
    if folder := parser.parse_args().train_in:
        train_all(folder)
    else:
        with tempfile.TemporaryDirectory() as name:
            sys.exit(not main(Path(name)))
