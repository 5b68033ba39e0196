"""The loop: sample, score, update, sync, report."""

import logging
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

from glassloop.advantages import assign_advantages
from glassloop.errors import UserError
from glassloop.rollout.hints import add_hints
from glassloop.rollout.server import ServerError
from glassloop.trainer.checkpoints import State, save_checkpoint, save_model
from glassloop.trainer.clock import Clock
from glassloop.trainer.collect import Collector, validation_groups
from glassloop.trainer.hardware import memory_use, peak_flops, profiled
from glassloop.trainer.policy import Policy
from glassloop.trainer.run import Run
from glassloop.trainer.update import compare_with_teacher, update
from glassloop.trajectory import Group

log = logging.getLogger(__name__)


def train(run: Run, policy: Policy) -> None:
    with closing(Collector(run, policy.teacher)) as collector:
        _train(run, policy, collector)
    save_model(policy, run.inputs.codec.tokenizer, run.folder / "model")
    run.reporter.flush()
    log.info(f"The trained model is in {run.folder / 'model'}.")


def _train(run: Run, policy: Policy, collector: Collector) -> None:
    settings, machine, done = run.config.train, _describe(run, policy), run.inputs.start
    try:
        if not done.validated:
            validate(run, policy, done.step)
            done = replace(done, validated=True)

        for step in range(done.step + 1, settings.steps + 1):
            clock = Clock(run.cluster)
            trace = run.folder / "profiles" / f"step_{step:06d}_rank{run.cluster.rank}.json.gz"
            with profiled(trace, clock) if step in settings.profile_steps else nullcontext():
                groups, facts = _step(run, policy, collector, step, clock)
            facts |= machine | memory_use(run.cluster) | {"epoch": run.order.epoch}
            run.reporter.step(step, groups, facts, clock.seconds)

            done = replace(
                done,
                step=step,
                data_position=run.order.position,
                carried=collector.carried,
                validated=False,
            )
            last = step == settings.steps
            if last or (settings.eval_every and step % settings.eval_every == 0):
                validate(run, policy, step)
            done = replace(done, validated=True)
            if run.config.run.stop_on_critical and not last:
                _stop_if_critical(run, policy, done)
            if settings.save_every and (last or step % settings.save_every == 0):
                _save(run, policy, done)
    except ServerError as error:  # it is asked before a step's first update, so `done` still holds
        _save(run, policy, done)
        raise UserError(
            f"{error}\nStep {done.step} is saved. When the server is back, go on with the same "
            f"command and run.dir={run.folder} run.resume=true. teacher.retry_for_s sets the wait."
        ) from None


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
                    add_hints(group, run.inputs.codec, run.config.teacher)
        facts = update(policy, [group for group in groups if not group.discarded], step, clock)
        if run.config.rollout.sync_weights:
            with clock("sync_weights"):
                run.engine.sync(policy.model, policy.weights())
    return groups, facts


def validate(run: Run, policy: Policy | None, step: int) -> None:
    if not run.inputs.eval:
        return
    clock = Clock(run.cluster)
    with clock("testing"):
        groups = validation_groups(run, policy.teacher if policy else None, step)
        # Self-distillation's teacher differs from the student by its hints, and these have none.
        if policy and policy.teacher and not run.config.teacher.self_distill:
            if run.config.rollout.sleep:
                run.engine.sleep()
            compare_with_teacher(policy, groups)
            if run.config.rollout.sleep:
                run.engine.sync(policy.model, policy.weights())
    run.reporter.validation(step, groups, clock.seconds)


def _stop_if_critical(run: Run, policy: Policy, state: State) -> None:
    run.reporter.flush()
    if rules := run.cluster.gather(run.reporter.critical)[0]:
        _save(run, policy, state)
        raise UserError(
            f"run.stop_on_critical stopped the run, for {' and '.join(rules)}. Step {state.step} "
            f"is saved. `glassloop diagnose {run.folder}` says what to change, and "
            f"run.dir={run.folder} run.resume=true goes on."
        )


def _save(run: Run, policy: Policy, state: State) -> None:
    run.reporter.flush()  # a checkpoint never runs ahead of the metrics
    clock = Clock(run.cluster)
    with clock("save_checkpoint"):
        save_checkpoint(policy, run.inputs.codec.tokenizer, state, run.folder)
    run.reporter.timing(state.step, clock.seconds)


def _describe(run: Run, policy: Policy) -> dict[str, Any]:
    """What the metrics need to know that no step changes."""
    return {
        "world_size": run.cluster.size,
        "peak_flops": peak_flops(run.cluster.device, policy.model.dtype),
        "prompt_limit": run.inputs.codec.prompt_limit(run.config.rollout.max_new_tokens),
    }
