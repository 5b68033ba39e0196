"""Builds a run from the checked inputs, in the order that the libraries need, and runs it."""

import ctypes
import gc
import logging
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path

import torch

from glassloop import signals
from glassloop.configs.loader import dump_config
from glassloop.configs.schema import Config, RunConfig
from glassloop.console import library_output_to
from glassloop.distributed import Cluster, join_cluster, unusable_gpus
from glassloop.errors import UserError
from glassloop.files import replace_text
from glassloop.metrics.reporter import Reporter
from glassloop.metrics.splits import Categories
from glassloop.rollout.engines.base import Engine
from glassloop.rollout.servers.pool import ServerPool
from glassloop.trainer.checkpoint.checkpointer import Checkpointer
from glassloop.trainer.checkpoint.folder import (
    LOCK,
    find_checkpoint,
    locked,
    make_folder,
    set_aside,
)
from glassloop.trainer.checkpoint.resume import Start, verify_or_fall_back
from glassloop.trainer.checkpoint.store import load_checkpoint, try_saving
from glassloop.trainer.checkpoint.watchdog import watching_peers
from glassloop.trainer.loop import Trainer
from glassloop.trainer.model import lora
from glassloop.trainer.model.logprob_model import compute_dtype
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.model.towers import TOWERS, is_multimodal
from glassloop.trainer.model.zero import releasing_models
from glassloop.trainer.preflight import Preflight
from glassloop.trainer.sampling import checked_first_sync, make_rollout, start_engine
from glassloop.trainer.teachers.loading import load_teacher
from glassloop.trainer.update import Updater
from glassloop.trainer.validation import validate

log = logging.getLogger(__name__)


def execute(checked: Preflight, training: bool) -> Path:
    """Train, or only validate. Returns the run's folder."""
    try:
        return _execute(checked, training)
    finally:  # The models are in reference cycles, so they would stay until the collector next ran.
        gc.collect()
        torch.cuda.empty_cache()
        with suppress(AttributeError):  # glibc keeps freed memory until it is told to return it.
            ctypes.CDLL(None).malloc_trim(0)


def _execute(checked: Preflight, training: bool) -> Path:
    cluster, task, start = join_cluster(), checked.task, checked.start
    with started(checked) as (config, folder, engine), ExitStack() as stack:
        with watching_peers(cluster):
            needed = training or checked.teachers or config.model.adapter
            updater = load_models(config, checked, engine) if needed else None
            if training and updater:
                try_saving(updater.policy, folder, start.resuming)
        stack.enter_context(signals.deferred() if training else nullcontext())

        counts = task.train.count("category") + Counter(p.problem.category for p in task.eval)
        categories = Categories(counts.elements(), config.metrics.max_categories)
        reporter = Reporter(config, folder, task.chat, categories, checked.console)
        if cluster.rank == 0:  # Nothing in the folder is replaced until start-up has worked.
            set_aside(folder, start.state)
            replace_text(folder / "config.yaml", dump_config(config))
            first_step = start.state.step + 1 if start.checkpoint else 0
            stack.enter_context(reporter.writing(first_step, start.resuming))

        teacher = updater.teacher if updater else None
        rollout = make_rollout(config, task, engine, teacher)
        with watching_peers(cluster), closing(rollout.scheduler):
            if training and updater:
                checkpointer = Checkpointer(folder, start, updater, rollout, reporter)
                with checkpointer.saving_at_the_end():
                    Trainer(config, rollout, updater, reporter, checkpointer).train()
            else:
                validate(rollout, updater, reporter, 0)
    return folder


@contextmanager
def started(checked: Preflight) -> Iterator[tuple[Config, Path, Engine]]:
    """Claim the run's folder and start the engine. The config that it gives has no `auto` left."""
    config, cluster = checked.config, join_cluster()
    with ExitStack() as stack:
        folder = _claim_folder(config.run, checked.start, cluster, stack)
        if checked.start.checkpoint:
            verify_or_fall_back(checked.start, config.run, folder, cluster)
        config = _resolved(config, checked.engine, cluster)
        _load_as_the_checkpoint_did(config, checked)
        log.info(f"Writing to {folder}. The libraries' own output is in its logs/.")
        where = f" on {len(config.rollout.servers)} server(s)" if config.rollout.servers else ""
        log.info(
            f"Loading {config.model.name} in {config.model.dtype} on {cluster.size} x "
            f"{cluster.device.type}, sampling with {checked.engine}{where}."
        )
        if problem := unusable_gpus():
            log.warning(problem)
        stack.callback(gc.unfreeze)  # `load_models` may freeze the heap.
        stack.enter_context(library_output_to(folder / "logs" / f"rank{cluster.rank}.log"))
        stack.enter_context(releasing_models())
        with watching_peers(cluster):
            engine = stack.enter_context(closing(start_engine(config, checked.task, folder)))
        yield config, folder, engine


def load_models(config: Config, checked: Preflight, engine: Engine) -> Updater:
    """The engine has started before these load, since it sizes its cache by the free memory."""
    cluster, task, start = join_cluster(), checked.task, checked.start
    first_sync = checked_first_sync(engine, checked)
    if config.rollout.sleep:
        engine.sleep()
    # The teacher comes first, since it is whole on the device until it is sharded or offloaded.
    teacher = load_teacher(config, checked.teachers, task.chat, cluster)
    policy = Policy(config, cluster, task.chat.tokenizer)
    with lora.switched_off(policy.model) if config.model.adapter else nullcontext():
        first_sync(policy)
    if config.model.adapter:
        engine.sync(policy.model, policy.weights())
    if start.checkpoint:
        start.state.refuse_changes(policy.fixed, start.checkpoint)
        load_checkpoint(policy, teacher, start.checkpoint)
        if config.rollout.sync_weights:
            if isinstance(engine, ServerPool):
                engine.version = start.state.step
            engine.sync(policy.model, policy.weights())
        log.info(f"Going on after step {start.state.step}, from {start.checkpoint}.")
    # vLLM collects garbage each time that it sleeps or wakes. That skips the frozen objects.
    if config.rollout.sleep:
        gc.collect()
        gc.freeze()
    return Updater(policy, teacher)


def _load_as_the_checkpoint_did(config: Config, checked: Preflight) -> None:
    """An older checkpoint's optimizer holds the weights of AutoModelForCausalLM's class."""
    start = checked.start
    older = start.checkpoint and TOWERS not in start.state.fixed
    if older and is_multimodal(checked.task.chat.model_config):
        config.model._as_causal_lm = True
        log.warning(
            f"{start.checkpoint} is from a version that loaded {config.model.name} with "
            "AutoModelForCausalLM, so this run does too. If that class has only the text model, "
            "so will the saved models."
        )


def _claim_folder(config: RunConfig, start: Start, cluster: Cluster, stack: ExitStack) -> Path:
    def claim() -> Path:
        folder = make_folder(config)
        stack.enter_context(locked(folder))
        if find_checkpoint(config, warn=False) != start.checkpoint:
            raise UserError(f"Another run wrote to {folder} while this one started. Try again.")
        return folder

    def join() -> None:
        if not (folder / LOCK).exists():
            raise UserError(
                f"Rank {cluster.rank} on {socket.gethostname()} does not see {folder.absolute()}. "
                "Set run.dir to a path on a disk that all nodes share."
            )
        (folder / "logs").mkdir(exist_ok=True)

    cluster.gather(None)  # Every rank has looked at the folder before any rank writes to it.
    folder = cluster.gather_or_raise(claim if cluster.rank == 0 else Path)[0]
    cluster.gather_or_raise(join)
    return folder


def _resolved(config: Config, engine: str, cluster: Cluster) -> Config:
    """The config that repeats this run in a new folder."""
    tree = config.model_dump()
    tree["model"]["dtype"] = str(compute_dtype(config.model, cluster.device)).removeprefix("torch.")
    tree["rollout"]["engine"] = engine
    tree["run"] |= {"dir": None, "resume": False}
    return Config.model_validate(tree)
