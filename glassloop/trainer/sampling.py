"""Sets up a run's way of sampling: an engine in each rank's process, or rollout servers."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from glassloop.configs.schema import Config
from glassloop.distributed import join_cluster
from glassloop.errors import UserError
from glassloop.rollout.collect import Rollout
from glassloop.rollout.engines.base import Engine, Request, Sampling
from glassloop.rollout.engines.lockstep import LockstepEngine
from glassloop.rollout.engines.transformers_engine import TransformersEngine
from glassloop.rollout.engines.vllm_engine import VllmEngine
from glassloop.rollout.scheduler import SamplingTeacher
from glassloop.rollout.servers.checks import Needs, check_servers
from glassloop.rollout.servers.pool import ServerPool
from glassloop.rollout.servers.rollout import ServerRollout
from glassloop.rollout.task import Task
from glassloop.trainer.model.logprob_model import compute_dtype, load_model
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.preflight import Preflight


def check_rollout_servers(config: Config, task: Task, resuming: bool) -> None:
    """Each rank checks that it reaches them. Only the first has the name that the run holds by."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    check_servers(config, _needs(config, task, device), resuming, os.getenv("RANK", "0") == "0")


def start_engine(config: Config, task: Task, folder: Path) -> Engine:
    cluster = join_cluster()
    if config.rollout.servers:
        return ServerPool(config, _needs(config, task, cluster.device), folder, cluster)
    if config.rollout.engine == "vllm":
        dtype = compute_dtype(config.model, cluster.device)
        engine = VllmEngine(config, task.chat.model_config, dtype, task.max_len)
        size = config.rollout.tensor_parallel
        return LockstepEngine(engine, size) if size > 1 else engine
    model = load_model(config.model, cluster.device)
    return TransformersEngine(model, task.chat.tokenizer, cluster.device, config.rollout.carry_over)


def checked_first_sync(engine: Engine, checked: Preflight) -> Callable[[Policy], None]:
    """Return a function that gives the engine the model's own weights, which must change nothing.

    An engine that rearranges weights as it loads them accepts a sync, and then samples nonsense.
    """
    if isinstance(engine, ServerPool):
        return partial(engine.start, resuming=bool(checked.start.checkpoint))
    task, name = checked.task, checked.engine
    as_loaded = _fingerprint(engine, task)

    def first_sync(policy: Policy) -> None:
        engine.sync(policy.model, policy.weights())
        if not np.abs(_fingerprint(engine, task) - as_loaded).mean() < 0.02:
            raise UserError(
                f"Copying this model's own weights into {name} changes its output, so it cannot "
                "follow training. vLLM does this where it repacks or quantises weights, as with "
                "experts on a CPU. Remove any quantisation, or set rollout.engine=transformers."
            )

    return first_sync


def make_rollout(
    config: Config, task: Task, engine: Engine, teacher: SamplingTeacher | None
) -> Rollout:
    if isinstance(engine, ServerPool):
        return ServerRollout(config, task, engine, teacher)
    return Rollout(config, task, engine, teacher)


def _needs(config: Config, task: Task, device: torch.device) -> Needs:
    dtype = str(compute_dtype(config.model, device)).removeprefix("torch.")
    return Needs(config.model.name, task.chat.model_config, dtype, device.type, task.max_len)


def _fingerprint(engine: Engine, task: Task) -> np.ndarray:
    """The log-prob of the likeliest token after each of a prompt's first few prefixes."""
    ids = (task.train or task.eval)[0].ids[:8].tolist() or [0]
    for size in range(1, len(ids) + 1):
        engine.submit(Request(f"check-{size}", ids[:size], Sampling(1, temperature=0), 0))
    found: dict[str, float] = {}
    while len(found) < len(ids):
        found |= {completion.id: completion.logprobs[0] for completion in engine.poll()}
    return np.array([found[name] for name in sorted(found)])
