"""A step's groups, sampled and graded over all ranks. Every rank ends up with all of them."""

from collections.abc import Mapping
from math import ceil

from glassloop.advantages import has_signal
from glassloop.configs.schema import Config
from glassloop.rollout.codec import Prompt
from glassloop.rollout.engine import Generator, Sampling
from glassloop.rollout.envs.loading import is_users_own
from glassloop.rollout.episode import Rules
from glassloop.rollout.off_policy import as_off_policy, from_data, is_on_policy
from glassloop.rollout.sampler import Sampler
from glassloop.trainer.clock import Clock
from glassloop.trainer.run import Run
from glassloop.trainer.teachers.base import Teacher
from glassloop.trajectory import Grade, Group


def training_groups(run: Run, teacher: Teacher | None, step: int, clock: Clock) -> list[Group]:
    """`prompts_per_step` groups to train on, and any others that refills left `discarded`."""
    rollout = run.config.rollout
    sampling = Sampling(
        rollout.max_new_tokens,
        rollout.temperature,
        rollout.top_p,
        max(rollout.top_k or 0, 0),
        tuple(rollout.stop),
        run.inputs.codec.stop_ids,
    )
    if teacher and not is_on_policy(step, run.config.objective.on_policy_fraction):
        return _off_policy_groups(run, teacher, sampling, step, clock)
    groups: list[Group] = []
    count = wanted = rollout.prompts_per_step
    for _ in range(1 + rollout.max_refills):
        prompts = _next_prompts(run, step, count, len(groups))
        groups += _collect(run, prompts, rollout.samples_per_prompt, sampling, step - 1, clock)
        useful = sum(map(has_signal, groups))
        if useful >= wanted:
            break
        # Enough to fill the gap if groups stay useful at the rate seen so far.
        count = min(wanted, ceil((wanted - useful) * len(groups) / max(useful, 1)))
    for group in sorted(groups, key=has_signal, reverse=True)[wanted:]:
        group.discarded = True
    return groups


def validation_groups(run: Run, step: int, clock: Clock) -> list[Group]:
    rollout, settings = run.config.rollout, run.config.eval
    temperature = settings.temperature
    if temperature is None:
        temperature = rollout.temperature if settings.samples_per_prompt > 1 else 0.0
    sampling = Sampling(
        settings.max_new_tokens or rollout.max_new_tokens,
        temperature,
        settings.top_p,
        stop=tuple(rollout.stop),
        stop_ids=run.inputs.codec.stop_ids,
    )
    prompts = {f"eval-{step}-{number}": prompt for number, prompt in enumerate(run.inputs.eval)}
    groups = _collect(run, prompts, settings.samples_per_prompt, sampling, step, clock)
    for group in groups:
        for trajectory in group.trajectories:
            trajectory.reward = trajectory.grade.score  # penalties shape training alone
    return groups


def _next_prompts(run: Run, step: int, count: int, taken: int = 0) -> dict[str, Prompt]:
    rows = enumerate(run.order.take(count), taken)
    return {f"{step}-{number}": run.inputs.train[row] for number, row in rows}


def _off_policy_groups(
    run: Run, teacher: Teacher, sampling: Sampling, step: int, clock: Clock
) -> list[Group]:
    rollout, codec = run.config.rollout, run.inputs.codec
    prompts = _next_prompts(run, step, rollout.prompts_per_step)
    if run.inputs.completions == "data":
        limit = rollout.max_new_tokens
        return [from_data(key, prompt, codec, limit) for key, prompt in prompts.items()]
    if rollout.sleep:
        run.engine.sleep()
    with teacher.writing() as writer:
        groups = _collect(run, prompts, rollout.samples_per_prompt, sampling, -1, clock, writer)
    return [as_off_policy(group, codec) for group in groups]


def _collect(
    run: Run,
    prompts: Mapping[str, Prompt],
    count: int,
    sampling: Sampling,
    policy_version: int,
    clock: Clock,
    writer: Generator | None = None,
) -> list[Group]:
    """The student's episodes; or those of another `writer`, which are not graded."""
    cluster, inputs = run.cluster, run.inputs
    rules = Rules(run.config, inputs.codec, inputs.envs, sampling, inputs.max_len, policy_version)
    sampler = Sampler(writer or run.engine, rules, None if writer else inputs.grader)
    mine = dict(list(prompts.items())[cluster.rank :: cluster.size])
    groups: list[Group] = []
    with clock("gen"):
        cluster.gather_or_raise(lambda: groups.extend(sampler.sample(mine, count)))
    with clock("reward"):
        sampler.collect_grades()
    shares = cluster.gather({group.group_id: group.trajectories for group in groups})
    sampled = {group_id: found for share in shares for group_id, found in share.items()}
    groups = [
        Group(key, prompt.problem, prompt.ids, sampled[key]) for key, prompt in prompts.items()
    ]
    if is_users_own(run.config.rollout.env) and inputs.grader is None:
        _score_unrewarded(groups, run.config)
    return groups


def _score_unrewarded(groups: list[Group], config: Config) -> None:
    """An environment may reward success alone. Left unscored, failures would not count at all."""
    samples = [trajectory for group in groups for trajectory in group.trajectories]
    if not config.objective.distill_weight or any(t.grade.score is not None for t in samples):
        for trajectory in samples:
            if trajectory.grade == Grade():
                trajectory.grade = Grade(0.0, correct=False)
