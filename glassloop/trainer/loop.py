"""The loop: sample, score, update, sync, report."""

import logging
from contextlib import closing, nullcontext
from typing import Any

from glassloop.advantages import assign_advantages
from glassloop.clock import Clock
from glassloop.errors import Halt
from glassloop.rollout.collect import Collector
from glassloop.trainer.checkpoint.checkpointer import Checkpointer
from glassloop.trainer.checkpoint.store import save_adapter, save_model
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.perf import memory_use, peak_flops, profiled
from glassloop.trainer.setup import Run
from glassloop.trainer.teachers.hints import add_hints
from glassloop.trainer.update import update
from glassloop.trainer.validation import validate
from glassloop.trajectory import Group

log = logging.getLogger(__name__)


def train(run: Run, policy: Policy) -> None:
    with closing(Collector(run, policy.teacher)) as collector:
        progress = Checkpointer(run, policy, collector)
        try:
            _train(run, policy, collector, progress)
        except Halt as halt:
            progress.end(halt)
    if policy.adapted:
        save_adapter(policy, run.inputs.chat.tokenizer, run.folder / "adapter")
    save_model(policy, run.inputs.chat.tokenizer, run.folder / "model")
    run.reporter.flush()
    log.info(f"The trained model is in {run.folder / 'model'}.")


def _train(run: Run, policy: Policy, collector: Collector, progress: Checkpointer) -> None:
    settings, machine, start = run.config.train, _describe(run, policy), progress.state
    if not start.validated:
        validate(run, policy, start.step)
        progress.validated()

    for step in range(start.step + 1, settings.steps + 1):
        clock, last = Clock(run.cluster), step == settings.steps
        trace = run.folder / "profiles" / f"step_{step:06d}_rank{run.cluster.rank}.json.gz"
        with profiled(trace, clock) if step in settings.profile_steps else nullcontext():
            groups, facts = _step(run, policy, collector, step, clock)
        facts |= machine | memory_use(run.cluster) | {"epoch": run.order.epoch}
        run.reporter.step(step, groups, facts, clock.seconds)
        progress.stepped(step, facts)

        if last or _is_due(step, settings.eval_every):
            validate(run, policy, step)
        progress.validated()
        if not last:
            progress.halt_if_needed()
        if _is_due(step, settings.save_every):
            progress.save()
    if settings.save_every or run.inputs.resuming:
        progress.save()


def _step(
    run: Run, policy: Policy, collector: Collector, step: int, clock: Clock
) -> tuple[list[Group], dict[str, Any]]:
    with clock("step"):
        groups = collector.groups(step, clock)
        if run.config.rollout.sleep:
            run.engine.sleep()
        with clock("adv"):
            for group in groups:
                assign_advantages(group, run.config)
                if run.config.teacher.self_distill:
                    add_hints(group, run.inputs.chat, run.config.teacher)
        facts = update(policy, [group for group in groups if not group.discarded], step, clock)
        if run.config.rollout.sync_weights:
            with clock("sync_weights"):
                run.engine.sync(policy.model, policy.weights())
    return groups, facts


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _describe(run: Run, policy: Policy) -> dict[str, Any]:
    """What the metrics need to know that no step changes."""
    return {
        "world_size": run.cluster.size,
        "peak_flops": peak_flops(run.cluster.device, policy.model.dtype),
        "prompt_limit": run.inputs.chat.prompt_limit(run.config.rollout.max_new_tokens),
    }
