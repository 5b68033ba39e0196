"""Setting up whole runs of a tiny model, and reading what they leave."""

import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
from support import ROOT
from support.tiny import configure, open_model
from wandb.proto.wandb_internal_pb2 import Record

import glassloop

# The keys that a verl self-distillation run logs.
VERL_KEYS = json.loads((ROOT / "glassloop/scripts/demos/verl_keys.json").read_text())
# Categories that could collide with a key's other parts.
CATEGORIES = ["geometry", "a/b", "correct", "数学"]
NANOBIND_LEAKS = re.compile(r"^(nanobind: | - leaked | - \.\.\. skip|See \S+nanobind).*\n", re.M)
REWARD = """
import os
import time

def spring(trap, parent):
    # Once, run the code that a test has left for this row.
    try:
        os.rename(trap, trap + ".sprung")
    except FileNotFoundError:
        return
    exec(open(trap + ".sprung").read(), {"os": os, "time": time, "trainer": parent})

def vowels(response, answer, row):
    spring(f"{__file__}.{row['prompt'].rstrip('?')}", os.getppid())
    if row.get("trouble") == "raise":
        raise ValueError("no gold")
    if row.get("trouble") == "hang":
        time.sleep(60)
    if "trouble" in row:
        return {"nan": float("nan"), "none": None}.get(row["trouble"], row["trouble"])
    count = sum(map(response.lower().count, "aeiou"))
    return {"reward": min(count, 2) / 2, "pred": str(count), "vowels": count}
"""


def write_task(folder, rows=None):
    """Files for a task that a random model sometimes solves, and the overrides that name them."""
    rows = rows or [
        {"prompt": f"Row {i}" + "?" * i, "answer": i, "category": CATEGORIES[i % 4]}
        for i in range(12)
    ]
    held_out = [{"prompt": f"Held {i}", "category": CATEGORIES[i % 2]} for i in range(5)]
    for name, content in (("rows", rows), ("held", held_out)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, content)))
    (folder / "reward.py").write_text(REWARD)
    return [
        f"data.train={folder}/rows.jsonl",
        f"data.eval={folder}/held.jsonl",
        f"reward={{name: '{folder}/reward.py:vowels', workers: 1}}",
        "rollout={prompts_per_step: 5, samples_per_prompt: 4, max_new_tokens: 24}",
        "rollout.temperature=1.3",
        "train={steps: 4, lr: 3e-3}",
    ]


def set_trap(task, prompt, code):
    """The reward runs `code` when it next meets this prompt. `trainer` is the rank's process id."""
    (data,) = [setting for setting in task if setting.startswith("data.train=")]
    Path(data.partition("=")[2]).with_name(f"reward.py.{prompt}").write_text(code)


def command(task, folder, *overrides):
    return ["train", "grpo", *task, "run.wandb=off", f"run.dir={folder}", *overrides]


def train(task, folder, *overrides):
    return glassloop.train(configure("unset", *task, f"run.dir={folder}", *overrides))


def weights(folder):
    return torch.nn.utils.parameters_to_vector(open_model(folder).parameters())


def torchrun(*arguments, ranks=2, timeout=900):
    """Runs a module on loopback. On a timeout, torchrun is told to end its ranks."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTEST_ADDOPTS": ""}
    environment["TESTS_QUICK_EXIT"] = "1"  # See tests/startup.
    with subprocess.Popen(
        [*command, "-m", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            process.terminate()
    output = NANOBIND_LEAKS.sub("", output)
    assert process.returncode == 0, output[-6000:]
    return output


def read_rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def read_steps(folder):
    """Each step's lines as one."""
    steps = {}
    for row in read_rows(folder):
        steps.setdefault(row["step"], {}).update(row)
    return steps


def untimed(steps):
    return {
        step: {key: value for key, value in row.items() if not key.startswith(("timing", "perf"))}
        for step, row in steps.items()
    }


def read_samples(folder, step, kind="trajectories"):
    return pq.read_table(folder / kind / f"step_{step:06d}.parquet").to_pylist()


def assert_same_run(folder, whole):
    """Each step's metrics and samples once, and the weights, bit for bit."""
    ours, theirs = (untimed(dict(enumerate(read_rows(f)))).values() for f in (folder, whole))
    # A save's line holds only its time.
    assert [row for row in ours if len(row) > 2] == [row for row in theirs if len(row) > 2]
    names = [sorted(p.relative_to(f) for p in f.glob("*trajectories/*")) for f in (folder, whole)]
    assert names[0] == names[1] != []
    for name in names[0]:
        tables = (pq.read_table(f / name).to_pylist() for f in (folder, whole))
        assert repr(next(tables)) == repr(next(tables)), name
    assert torch.equal(weights(folder / "model"), weights(whole / "model"))


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").iterdir())


def wandb_records(folder):
    """The records of the offline runs: chunks with a 7-byte header, in blocks of 32 KiB."""
    for path in sorted(folder.glob("wandb/offline-run-*/run-*.wandb")):
        data, at, pending = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (left := -at % 32768) and left < 7:
                at += left
                continue
            _, size, kind = struct.unpack_from("<IHB", data, at)
            pending += data[at + 7 : at + 7 + size]
            at += 7 + size
            if kind in (1, 4):
                yield Record.FromString(pending)
                pending = b""


def wandb_history(folder):
    return [
        {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in record.history.item
        }
        for record in wandb_records(folder)
        if record.HasField("history")
    ]


def run_a_step(recipe, model, folder, *more):
    """With its own reward, and one beside it that a random model can earn."""
    write_task(folder)
    own = glassloop.load_config(recipe, ["model.name=m"]).reward.name
    answer = {"choice": "B", "code": None}.get(own, "7")
    rows = ({"prompt": f"Row {i}", "answer": answer, "tests": "assert f()"} for i in range(8))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    reward = {f"{folder}/reward.py:vowels": 2} | ({own: 1} if own not in (None, "basics") else {})
    settings = [f"model.name={model}", f"data={{train: {folder}/rows.jsonl, eval: null}}"]
    settings += [f"reward={{name: {json.dumps(reward)}, workers: 1, overlong_buffer: 4}}"]
    settings += ["rollout={prompts_per_step: 4, samples_per_prompt: 3, max_new_tokens: 16}"]
    settings += [
        "rollout={engine: transformers, temperature: 1.3}",
        "sandbox.allow_unisolated=true",
    ]
    settings += ["train.steps=1", f"run={{dir: {folder}/run, wandb: off}}", "metrics.report=false"]
    run = glassloop.train(glassloop.load_config(recipe, [*settings, *more]))
    assert read_steps(run)[1]["optimization/grad_norm"] > 0
    assert not any(sample["error"] for sample in read_samples(run, 1))
