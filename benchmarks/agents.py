"""Time and memory of many agents at once: python -m benchmarks.agents

Each count is a run of its own with a tiny model, so the figures are those of the agents, their
clients, the endpoint and the trainer's own work.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import psutil
from openai import AsyncOpenAI, OpenAI

GROUP, STEPS = 8, 2
AGAIN = {"role": "user", "content": "Again."}
_meetings: dict[str, Any] = {}  # Every agent of a step waits here for all the others.
_started = threading.Lock()


def _meeting(row: dict[str, Any], kind: type) -> Any:
    with _started:
        if "barrier" not in _meetings:
            _meetings["barrier"], _meetings["before"] = kind(row["agents"]), _mib()
    return _meetings["barrier"]


def _mib() -> float:
    return psutil.Process().memory_info().rss / 2**20


def _result(text: str, held: float) -> dict[str, float]:
    return {"reward": len(text) % 2, "mib": held - _meetings["before"]}


def plain(row: dict[str, Any], endpoint: Any) -> dict[str, float]:
    meeting = _meeting(row, threading.Barrier)
    with OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        messages, create = endpoint.messages, client.chat.completions.create
        messages += [create(model=endpoint.model, messages=messages).choices[0].message, AGAIN]
        if meeting.wait() == 0:
            _meetings["held"] = _mib()
        answer = create(model=endpoint.model, messages=messages)
    return _result(answer.choices[0].message.content, _meetings["held"])


async def asynchronous(row: dict[str, Any], endpoint: Any) -> dict[str, float]:
    meeting = _meeting(row, asyncio.Barrier)
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        messages, create = endpoint.messages, client.chat.completions.create
        first = await create(model=endpoint.model, messages=messages)
        messages += [first.choices[0].message, AGAIN]
        if await meeting.wait() == 0:
            _meetings["held"] = _mib()
        answer = await create(model=endpoint.model, messages=messages)
    return _result(answer.choices[0].message.content, _meetings["held"])


def measure(model: Path, agent: str, count: int) -> dict[str, float]:
    """The last step's metrics. The first pays for imports."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = ({"prompt": f"Row {n}", "agents": count} for n in range(count // GROUP))
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        sizes = f"prompts_per_step: {count // GROUP}, samples_per_prompt: {GROUP}"
        settings = [
            f"model.name={model}",
            f"data.train={folder}/rows.jsonl",
            f"rollout={{agent: '{__file__}:{agent}', {sizes}, max_new_tokens: 8}}",
            f"rollout.max_concurrent_episodes={count}",
            f"train.steps={STEPS}",
            f"run={{dir: {folder}/run, wandb: off}}",
            "metrics.report=false",
        ]
        command = [sys.executable, "-m", "glassloop", "train", "grpo", *settings]
        subprocess.run(command, stdout=sys.stderr, check=True)
        lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
        steps = [line for line in lines if "timing_s/step" in line]
    if any(step["response_stats/env_failed_frac"] for step in steps):
        sys.exit(f"Some of the {count} agents failed.")
    return steps[-1] | {"mib": steps[0]["reward/mib"]}


def main() -> None:
    from benchmarks.decoding import write_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    print("| Agent | At once | Sampling, s | Each, ms | Step, s | Memory held, MiB | Each, MiB |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as model:
        write_model(args.tokenizer, Path(model))
        for agent, label in (("asynchronous", "Async"), ("plain", "Plain")):
            for count in args.counts:
                found = measure(Path(model), agent, count)
                seconds, mib = found["timing_s/gen"], found["mib"]
                print(
                    f"| {label} | {count:,} | {seconds:.1f} | {1000 * seconds / count:.0f} | "
                    f"{found['timing_s/step']:.1f} | {mib:.0f} | {mib / count:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
