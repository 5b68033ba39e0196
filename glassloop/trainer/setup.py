"""Setting a run up, in the order that the libraries need, and taking it down."""

import gc
import logging
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from glassloop.configs.loader import dump_config
from glassloop.configs.schema import Config, RunConfig
from glassloop.console import library_output_to
from glassloop.distributed import Cluster, join_cluster, unusable_gpus
from glassloop.errors import UserError
from glassloop.files import replace_text
from glassloop.metrics.reporter import Reporter
from glassloop.metrics.splits import Categories
from glassloop.rollout.engines.base import Engine, Request, Sampling
from glassloop.rollout.engines.lockstep import LockstepEngine
from glassloop.rollout.engines.transformers_engine import TransformersEngine
from glassloop.rollout.engines.vllm_engine import VllmEngine
from glassloop.rollout.order import DataOrder
from glassloop.trainer.checkpoint.folder import (
    LOCK,
    find_checkpoint,
    locked,
    make_folder,
    set_aside,
)
from glassloop.trainer.checkpoint.signals import Signals
from glassloop.trainer.checkpoint.watchdog import watching_peers
from glassloop.trainer.model.logprob_model import load_model
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.model.precision import compute_dtype, dtype_name
from glassloop.trainer.preflight import Inputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """All that sampling and validation need. Training adds a policy."""

    config: Config
    folder: Path
    cluster: Cluster
    inputs: Inputs
    engine: Engine
    order: DataOrder
    reporter: Reporter
    signals: Signals

    def engine_version(self, done: int) -> int:
        """The steps behind the engine's weights, once so many are done."""
        return done if self.config.rollout.sync_weights else 0


@contextmanager
def open_run(config: Config, inputs: Inputs) -> Iterator[Run]:
    cluster = join_cluster()
    with ExitStack() as stack:
        folder = _claim_folder(config.run, inputs, cluster, stack)
        config = _resolved(config, inputs.engine, cluster)
        log.info(f"Writing to {folder}. The libraries' own output is in its logs/.")
        log.info(
            f"Loading {config.model.name} in {config.model.dtype} on {cluster.size} x "
            f"{cluster.device.type}, sampling with {inputs.engine}."
        )
        if problem := unusable_gpus():
            log.warning(problem)
        order = DataOrder(len(inputs.train), config.data.shuffle, config.run.seed)
        order.position, order.returned = inputs.start.data_position, list(inputs.start.carried)
        counts = inputs.train.count("category") + Counter(p.problem.category for p in inputs.eval)
        categories = Categories(counts.elements(), config.metrics.max_categories)
        reporter = Reporter(config, folder, inputs.chat, categories, inputs.console)

        stack.callback(gc.unfreeze)  # see `start_policy`
        stack.enter_context(library_output_to(folder / "logs" / f"rank{cluster.rank}.log"))
        with watching_peers(cluster):
            engine = stack.enter_context(closing(_start_engine(config, inputs, cluster)))
        yield Run(config, folder, cluster, inputs, engine, order, reporter, Signals())


@contextmanager
def recording(run: Run) -> Iterator[None]:
    """The first rank writes results in this block. Nothing in the folder is replaced before it."""
    with ExitStack() as stack:
        if run.cluster.rank == 0:
            first_step = run.inputs.start.step + 1 if run.inputs.checkpoint else 0
            set_aside(run.folder, run.inputs.start)
            replace_text(run.folder / "config.yaml", dump_config(run.config))
            stack.enter_context(run.reporter.writing(first_step, run.inputs.resuming))
        yield


def _claim_folder(config: RunConfig, inputs: Inputs, cluster: Cluster, stack: ExitStack) -> Path:
    def claim() -> Path:
        folder = make_folder(config)
        stack.enter_context(locked(folder))
        if find_checkpoint(config, warn=False) != inputs.checkpoint:
            raise UserError(f"Another run wrote to {folder} while this one started. Try again.")
        return folder

    def join() -> None:
        if not (folder / LOCK).exists():
            raise UserError(
                f"Rank {cluster.rank} on {socket.gethostname()} does not see {folder.absolute()}. "
                "Set run.dir to a path on a disk that all nodes share."
            )
        (folder / "logs").mkdir(exist_ok=True)

    cluster.gather(None)  # every rank has looked at the folder before any writes to it
    folder = cluster.gather_or_raise(claim if cluster.rank == 0 else Path)[0]
    cluster.gather_or_raise(join)
    return folder


def start_policy(run: Run) -> Policy:
    """After the engine, which sizes its cache by the memory that is free."""
    as_loaded = _fingerprint(run)
    if run.config.rollout.sleep:
        run.engine.sleep()
    policy = Policy(run.config, run.cluster, run.inputs.chat.tokenizer, run.inputs.served)
    run.engine.sync(policy.model, policy.weights())
    # An engine that rearranges weights as it loads them takes a sync without error, and is ruined.
    if not np.abs(_fingerprint(run) - as_loaded).mean() < 0.02:
        raise UserError(
            f"Copying this model's own weights into {run.inputs.engine} changes its output, so it "
            "cannot follow training. vLLM does this where it repacks or quantises weights, as "
            "with experts on a CPU. Remove any quantisation, or set rollout.engine=transformers."
        )
    if checkpoint := run.inputs.checkpoint:
        run.inputs.start.refuse_changes(policy.fixed, checkpoint)
        policy.restore(checkpoint)
        if run.config.rollout.sync_weights:
            run.engine.sync(policy.model, policy.weights())
        log.info(f"Going on after step {run.inputs.start.step}, from {checkpoint}.")
    # Each time that vLLM sleeps or wakes, it collects garbage. Frozen objects are not searched.
    if run.config.rollout.sleep:
        gc.collect()
        gc.freeze()
    return policy


def _fingerprint(run: Run) -> np.ndarray:
    """The log-prob of the likeliest token after each of a prompt's first few prefixes."""
    ids = (run.inputs.train or run.inputs.eval)[0].ids[:8].tolist() or [0]
    for size in range(1, len(ids) + 1):
        run.engine.submit(Request(f"check-{size}", ids[:size], Sampling(1, temperature=0), 0))
    found: dict[str, float] = {}
    while len(found) < len(ids):
        found |= {completion.id: completion.logprobs[0] for completion in run.engine.poll()}
    return np.array([found[name] for name in sorted(found)])


def _start_engine(config: Config, inputs: Inputs, cluster: Cluster) -> Engine:
    if inputs.engine == "vllm":
        dtype = compute_dtype(config.model, cluster.device)
        engine = VllmEngine(config, inputs.chat.model_config, dtype, inputs.max_len)
        size = config.rollout.tensor_parallel
        return LockstepEngine(engine, size) if size > 1 else engine
    model = load_model(config.model, cluster.device)
    return TransformersEngine(
        model, inputs.chat.tokenizer, cluster.device, config.rollout.carry_over
    )


def _resolved(config: Config, engine: str, cluster: Cluster) -> Config:
    """The config that repeats this run in a new folder."""
    tree = config.model_dump()
    tree["model"]["dtype"] = dtype_name(compute_dtype(config.model, cluster.device))
    tree["rollout"]["engine"] = engine
    tree["run"] |= {"dir": None, "resume": False}
    return Config.model_validate(tree)
