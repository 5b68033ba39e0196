"""Setting a run up, in the order that the libraries need, and taking it down."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from glassloop.configs.loader import dump_config
from glassloop.configs.schema import Config
from glassloop.console import library_output_to
from glassloop.errors import UserError
from glassloop.metrics.reporter import Reporter
from glassloop.metrics.splits import Categories
from glassloop.rollout.engine import Engine, Request, Sampling
from glassloop.rollout.order import DataOrder
from glassloop.rollout.transformers_engine import TransformersEngine
from glassloop.rollout.vllm_engine import VllmEngine
from glassloop.trainer.cluster import Cluster, join_cluster
from glassloop.trainer.folder import make_folder, set_aside
from glassloop.trainer.inputs import Inputs
from glassloop.trainer.policy import Policy
from glassloop.trainer.scorer import compute_dtype, load_model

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

    def engine_version(self, done: int) -> int:
        """The steps behind the engine's weights, once so many are done."""
        return done if self.config.rollout.sync_weights else self.inputs.start.step


@contextmanager
def open_run(config: Config, inputs: Inputs) -> Iterator[Run]:
    cluster = join_cluster()
    cluster.gather(None)  # every rank has checked the folder before any writes to it
    folder = cluster.gather(make_folder(config.run) if cluster.rank == 0 else Path())[0]
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    config = _resolved(config, inputs.engine, cluster)
    log.info(f"Writing to {folder}. The libraries' own output is in its logs/.")
    log.info(
        f"Loading {config.model.name} in {config.model.dtype} on {cluster.size} x "
        f"{cluster.device.type}, sampling with {inputs.engine}."
    )
    order = DataOrder(len(inputs.train), config.data.shuffle, config.run.seed)
    order.position, order.returned = inputs.start.data_position, list(inputs.start.carried)
    prompts = inputs.train + inputs.eval
    categories = Categories([p.problem.category for p in prompts], config.metrics.max_categories)
    reporter = Reporter(config, folder, inputs.codec, categories, inputs.console)

    with (
        library_output_to(folder / "logs" / f"rank{cluster.rank}.log"),
        closing(_start_engine(config, inputs, cluster)) as engine,
    ):
        yield Run(config, folder, cluster, inputs, engine, order, reporter)


@contextmanager
def recording(run: Run) -> Iterator[None]:
    """The first rank writes results in this block. Nothing in the folder is replaced before it."""
    with ExitStack() as stack:
        if run.cluster.rank == 0:
            first_step = run.inputs.start.step + 1 if run.inputs.checkpoint else 0
            set_aside(run.folder, first_step)
            (run.folder / "config.yaml").write_text(dump_config(run.config))
            stack.enter_context(run.reporter.writing(first_step))
        yield


def start_policy(run: Run) -> Policy:
    """After the engine, which sizes its cache by the memory that is free."""
    as_loaded = _fingerprint(run)
    if run.config.rollout.sleep:
        run.engine.sleep()
    policy = Policy(run.config, run.cluster, run.inputs.codec.tokenizer, run.inputs.served)
    run.engine.sync(policy.model, policy.weights())
    # An engine that rearranges weights as it loads them takes a sync without error, and is ruined.
    if not np.abs(_fingerprint(run) - as_loaded).mean() < 0.02:
        raise UserError(
            f"Copying this model's own weights into {run.inputs.engine} changes its output, so it "
            "cannot follow training. vLLM does this where it repacks or quantises weights, as "
            "with experts on a CPU. Remove any quantisation, or set rollout.engine=transformers."
        )
    if checkpoint := run.inputs.checkpoint:
        policy.restore(checkpoint)
        run.engine.sync(policy.model, policy.weights())
        log.info(f"Going on after step {run.inputs.start.step}, from {checkpoint}.")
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
        return VllmEngine(config, inputs.codec.model_config, dtype, inputs.max_len)
    model = load_model(config.model, cluster.device)
    return TransformersEngine(
        model, inputs.codec.tokenizer, cluster.device, config.rollout.carry_over
    )


def _resolved(config: Config, engine: str, cluster: Cluster) -> Config:
    """The config that repeats this run in a new folder."""
    tree = config.model_dump()
    tree["model"]["dtype"] = str(compute_dtype(config.model, cluster.device)).split(".")[1]
    tree["rollout"]["engine"] = engine
    tree["run"] |= {"dir": None, "resume": False}
    return Config.model_validate(tree)
