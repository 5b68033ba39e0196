"""The loop: sample, score, update, sync, report."""

import logging
from contextlib import nullcontext
from typing import Any

from glassloop.advantages import assign_advantages
from glassloop.trainer.checkpoints import State, save_checkpoint, save_model
from glassloop.trainer.clock import Clock
from glassloop.trainer.collect import training_groups, validation_groups
from glassloop.trainer.hardware import memory_use, peak_flops, profiled
from glassloop.trainer.policy import Policy
from glassloop.trainer.run import Run
from glassloop.trainer.update import update
from glassloop.trajectory import Group

log = logging.getLogger(__name__)


def train(run: Run, policy: Policy) -> None:
    settings, machine = run.config.train, _describe(run, policy)
    if run.inputs.start.step == 0:
        validate(run, 0)

    for step in range(run.inputs.start.step + 1, settings.steps + 1):
        clock = Clock(run.cluster)
        trace = run.folder / "profiles" / f"step_{step:06d}_rank{run.cluster.rank}.json.gz"
        with profiled(trace, clock) if step in settings.profile_steps else nullcontext():
            groups, facts = _step(run, policy, step, clock)
        facts |= machine | memory_use(run.cluster) | {"epoch": run.order.epoch}
        run.reporter.step(step, groups, facts, clock.seconds)

        last = step == settings.steps
        if last or (settings.eval_every and step % settings.eval_every == 0):
            validate(run, step)
        if settings.save_every and (last or step % settings.save_every == 0):
            _save(run, policy, step)

    save_model(policy, run.inputs.codec.tokenizer, run.folder / "model")
    run.reporter.flush()
    log.info(f"The trained model is in {run.folder / 'model'}.")


def _step(run: Run, policy: Policy, step: int, clock: Clock) -> tuple[list[Group], dict[str, Any]]:
    with clock("step"):
        groups = training_groups(run, step, clock)
        if run.config.rollout.sleep:
            run.engine.sleep()
        with clock("adv"):
            for group in groups:
                assign_advantages(group, run.config)
        facts = update(policy, [group for group in groups if not group.discarded], step, clock)
        with clock("sync_weights"):
            run.engine.sync(policy.model, policy.weights())
    return groups, facts


def validate(run: Run, step: int) -> None:
    if run.inputs.eval:
        clock = Clock(run.cluster)
        with clock("testing"):
            groups = validation_groups(run, step, Clock(run.cluster))
        run.reporter.validation(step, groups, clock.seconds)


def _save(run: Run, policy: Policy, step: int) -> None:
    run.reporter.flush()  # a checkpoint never runs ahead of the metrics
    clock = Clock(run.cluster)
    state = State(step, run.order.position, run.cluster.size, run.config.train.zero_stage)
    with clock("save_checkpoint"):
        save_checkpoint(policy, run.inputs.codec.tokenizer, state, run.folder)
    run.reporter.timing(step, clock.seconds)


def _describe(run: Run, policy: Policy) -> dict[str, Any]:
    """What the metrics need to know that no step changes."""
    return {
        "world_size": run.cluster.size,
        "peak_flops": peak_flops(run.cluster.device, policy.model.dtype),
        "prompt_limit": run.inputs.codec.prompt_limit(run.config.rollout.max_new_tokens),
    }
