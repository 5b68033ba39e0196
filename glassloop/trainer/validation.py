"""Validation: the held-out prompts are sampled, graded and compared with any teacher."""

from contextlib import closing

from glassloop.clock import Clock
from glassloop.rollout.collect import scored
from glassloop.rollout.engines.base import Sampling
from glassloop.rollout.scheduler import GroupScheduler
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.setup import Run
from glassloop.trainer.teachers.base import Teacher
from glassloop.trainer.update import compare_with_teacher
from glassloop.trajectory import Group


def validate(run: Run, policy: Policy | None, step: int) -> None:
    if not run.inputs.eval:
        return
    clock = Clock(run.cluster)
    with clock("testing"):
        groups = _groups(run, policy.teacher if policy else None, step)
        # Self-distillation's teacher differs from the student by its hints, and these have none.
        if policy and policy.teacher and not run.config.teacher.self_distill:
            if run.config.rollout.sleep:
                run.engine.sleep()
            compare_with_teacher(policy, groups)
            if run.config.rollout.sleep:
                run.engine.sync(policy.model, policy.weights())
    run.reporter.validation(step, groups, clock.seconds)


def _groups(run: Run, teacher: Teacher | None, step: int) -> list[Group]:
    rollout, settings = run.config.rollout, run.config.eval
    temperature = settings.temperature
    if temperature is None:
        temperature = rollout.temperature if settings.samples_per_prompt > 1 else 0.0
    sampling = Sampling(
        settings.max_new_tokens or rollout.max_new_tokens,
        temperature,
        settings.top_p,
        stop=tuple(rollout.stop),
        stop_ids=run.inputs.chat.stop_ids,
    )
    prompts = {f"eval-{step}-{number}": prompt for number, prompt in enumerate(run.inputs.eval)}
    with closing(GroupScheduler(run, sampling, settings.samples_per_prompt, teacher)) as pool:
        version, clock = run.engine_version(step), Clock(run.cluster)
        groups = scored(run, pool.take(prompts, len(prompts), version, clock))
    for group in groups:
        for trajectory in group.trajectories:
            trajectory.reward = trajectory.grade.score  # penalties shape training alone
    return groups
