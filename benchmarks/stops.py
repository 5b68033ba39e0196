"""How long a stop takes in each kind of wait: python -m benchmarks.stops

A tiny model trains until one of its waits is made to last for minutes. The run then gets a signal:
SIGTERM as a single process, and SIGHUP as two ranks under nohup and torchrun.
"""

import argparse
import asyncio
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

LIMIT_S = 10
HERE = "benchmarks.stops"
SETTINGS = [
    "reward={name: 'benchmarks.speed.workloads:reward', timeout_s: 600}",
    "rollout={prompts_per_step: 4, samples_per_prompt: 4, max_new_tokens: 16, max_turns: 1}",
    "rollout.env_timeout_s=600",
    "train.steps=10000",
    "run.wandb=offline",
]
SERVERS = ["rollout={servers: '@rollout', max_staleness: 0}"]
# Each wait's settings, and the process that is frozen to make it last.
WAITS: dict[str, tuple[list[str], str | None]] = {
    "Grades": ([f"reward.name={HERE}:reward"], None),
    "A tool": ([f"rollout.env={HERE}:Tool"], None),
    "An async tool": ([f"rollout.env={HERE}:AsyncTool"], None),
    "An agent": ([f"rollout.agent={HERE}:agent"], None),
    "A tool in a validation": (
        [f"rollout.env={HERE}:HeldOutTool", "data.eval=@held", "train.eval_every=1"],
        None,
    ),
    "A served teacher": (
        ["teacher.url=@teacher", "objective={distill_weight: 0.5, top_k: 8}"],
        "teacher",
    ),
    "A server's sampling": ([*SERVERS, f"rollout.env={HERE}:BeforeSampling"], "rollout"),
    "A server's weight sync": (
        [*SERVERS, f"objective.step_advantage={HERE}:before_update"],
        "rollout",
    ),
    "wandb": ([], "wandb"),
}


def hold(seconds: float = 600) -> None:
    """Once the benchmark has asked for it, say that the wait has begun, and wait."""
    scratch = Path(os.environ["STOPS_SCRATCH"])
    if (scratch / "armed").exists():
        (scratch / "waiting").touch()
        time.sleep(seconds)


def reward(response: str, answer: Any, row: dict[str, Any]) -> int:
    hold()
    return len(response) % 2


def agent(row: dict[str, Any], endpoint: Any) -> None:
    hold()


def before_update(groups: list[Any]) -> list[float]:
    hold(0.5)
    return [t.reward - 0.5 for group in groups for t in group.trajectories]


class Tool:
    def __init__(self, row: dict[str, Any]) -> None:
        self.row = row

    def reset(self) -> None:
        return None

    def step(self, text: str) -> Any:
        self.work()
        return [], True, {}

    def work(self) -> None:
        hold()


class AsyncTool(Tool):
    async def step(self, text: str) -> Any:
        return await asyncio.to_thread(super().step, text)


class HeldOutTool(Tool):
    def work(self) -> None:
        if self.row.get("held"):
            hold()


class BeforeSampling(Tool):
    def reset(self) -> None:
        hold(0.5)

    def work(self) -> None:
        return None


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def stop_once(scratch: Path, names: dict[str, str], wait: str, ranks: int) -> tuple[float, float]:
    """The seconds from the signal to the checkpoint, and to the exit."""
    (own, frozen), run = WAITS[wait], Path(tempfile.mkdtemp(dir=scratch))
    settings = [f"model.name={scratch}/model", f"data.train={scratch}/rows.jsonl", *SETTINGS, *own]
    for name, value in names.items():
        settings = [setting.replace(f"@{name}", value) for setting in settings]
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    start = [sys.executable] if ranks == 1 else ["nohup", sys.executable, *torchrun]
    command = [*start, "-m", "glassloop", "train", "grpo", *settings, f"run.dir={run}"]
    variables = os.environ | {"STOPS_SCRATCH": str(run), "GLOO_SOCKET_IFNAME": "lo"}
    with (run / "output").open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=output, env=variables)

    def until(condition: Callable[[], object]) -> None:
        while (ended := process.poll() is not None, met := condition()) and not met:
            if ended:
                sys.exit(f"{(run / 'output').read_text()[-4000:]}\nThe run ended too soon.")
            time.sleep(0.01)

    until((run / "trajectories/step_000002.parquet").exists)
    (run / "armed").touch()
    if any(HERE in setting for setting in own):
        until((run / "waiting").exists)
    stopped = [p for p in family(process) if frozen == "wandb" and p.name() == "wandb-core"]
    if port := names.get(frozen or "", "").rpartition(":")[2]:
        (server,) = [p for p in psutil.Process().children() if f"--port={port}" in p.cmdline()]
        stopped = family(server)
    for other in stopped:
        other.suspend()
    time.sleep(5)
    process.send_signal(signal.SIGTERM if ranks == 1 else signal.SIGHUP)
    sent = time.monotonic()
    until(lambda: any(run.glob("checkpoints/step_*")))
    saved = time.monotonic() - sent
    process.wait()
    ended = time.monotonic() - sent
    for other in stopped:
        with suppress(psutil.NoSuchProcess):
            other.resume()
    (checkpoint,) = run.glob("checkpoints/step_*")
    if checkpoint.name != max(run.glob("trajectories/step_*")).stem:
        sys.exit(f"{checkpoint.name} is not the run's last step.")
    return saved, ended


def main() -> None:
    from benchmarks.serving import served
    from benchmarks.speed.workloads import MODELS, Workload, write_model, write_rows
    from glassloop.console import library_output_to
    from glassloop.rollout.servers.protocol import LEASE_S

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waits", nargs="+", choices=WAITS, default=list(WAITS))
    waits, slowest = parser.parse_args().waits, 0.0
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        scratch, shape = Path(name), MODELS["tiny"][0]
        with library_output_to(None):
            write_model(shape, scratch / "model", on_gpu=False)
        write_rows(Workload(30, 12), 1, shape.vocabulary, scratch / "rows.jsonl")
        (scratch / "held.jsonl").write_text(json.dumps({"prompt": "t1 t2", "held": True}))
        names, cache = {"held": f"{scratch}/held.jsonl"}, "--vllm=--kv-cache-memory-bytes 67108864"
        print("| Waiting for | Saved, s | Exited, s | Under torchrun: saved, s | Exited, s |")
        print("|---" * 5 + "|")
        for wait in waits:
            if (kind := WAITS[wait][1]) in ("teacher", "rollout") and kind not in names:
                arguments = [cache, *["--rollout"] * (kind == "rollout")]
                names[kind] = stack.enter_context(served(scratch / "model", *arguments))
            seconds: list[float] = []
            for ranks in (1, 2):
                seconds += stop_once(scratch, names, wait, ranks)
                time.sleep(LEASE_S * (kind == "rollout"))  # The frozen server was not released.
            slowest = max(slowest, *seconds[::2])
            print(f"| {wait} | {' | '.join(f'{s:.1f}' for s in seconds)} |", flush=True)
    sys.exit(slowest > LIMIT_S)


if __name__ == "__main__":
    main()
