"""An environment of verifiers 0.4 with one agent. A row gives its config and a task's index:

{"env": {"taskset": {"id": "reverse-text"}}, "task": 0}

glassloop train grpo model.name=M data.train=rows.jsonl rollout.agent=examples/verifiers_env.py:play
"""

import json

import verifiers.v1 as vf
from verifiers.v1.utils.generic import deep_merge

# The library's own defaults are a harness with a shell, and a sandbox on a remote service.
LOCAL = {"agent": {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}}
TASKS = {}


async def play(row: dict, endpoint) -> dict:
    env = vf.load_environment(vf.resolve_env_config(deep_merge(LOCAL, row["env"])))
    if (name := json.dumps(row["env"])) not in TASKS:
        TASKS[name] = list(env.taskset if env.taskset.bounded else env.taskset.take(10_000))
    key = {"api-key": endpoint.api_key}  # The library's usual key is one for the whole process.
    client = vf.EvalClientConfig(base_url=endpoint.base_url, api_key_var="UNUSED", headers=key)
    async with env.serving():
        task = TASKS[name][row["task"]]
        episode = await env.run_episode(task, vf.ModelContext(endpoint.model, client))
    if not episode.ok:  # Its reward would read as 0.
        error = episode.last_error or episode.traces[-1].last_error
        raise RuntimeError(f"{error.type}: {error.message}")
    (trace,) = episode.traces
    return {k: v for k, v in trace.metrics.items() if v is not None} | {"reward": trace.reward}
