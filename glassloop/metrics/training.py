"""A training step's metrics, from its groups and from what the trainer measured."""

from collections.abc import Callable, Mapping
from typing import Any

from glassloop.configs.schema import Config
from glassloop.metrics.batch import Values, batch_of, column
from glassloop.metrics.custom import load_measures, measured
from glassloop.metrics.families import METRICS
from glassloop.metrics.metric import evaluate
from glassloop.metrics.splits import Categories, escape
from glassloop.trajectory import Group


def is_graded(groups: list[Group], has_reward: bool) -> bool:
    """A run without a reward function can still get scores from its environment."""
    return has_reward or any(t.grade.score is not None for g in groups for t in g.trajectories)


class TrainingMetrics:
    def __init__(self, config: Config, categories: Categories, warn: Callable[[str, str], None]):
        self._config, self._categories, self._warn = config, categories, warn
        self._measures = load_measures(config.metrics)

    def measure(
        self, step: int, groups: list[Group], stats: dict[str, Any], seconds: Mapping[str, float]
    ) -> dict[str, float]:
        config, objective, rollout = self._config, self._config.objective, self._config.rollout
        trained = [group for group in groups if not group.discarded]
        sampled = [trajectory for group in groups for trajectory in group.trajectories]
        on_policy, uses_hints = sampled[0].on_policy, stats.get("uses_hints", False)
        graded = on_policy and is_graded(groups, config.has_reward)
        batch = batch_of(trained, objective, config.metrics.repetition_window, graded, uses_hints)
        batch.seconds = Values(seconds)
        batch.step = Values(
            stats,
            number=step,
            groups=len(trained),
            samples=batch.size,
            policy_weight=objective.policy_weight if config.on_policy_fraction else 0,
            trained_version=step - 1 if rollout.carry_over or rollout.servers else None,
            updates=config.train.updates_per_step,
            response_limit=rollout.response_limit(),
            entropy_weighting=objective.entropy_weighting if uses_hints else None,
            sampled_tokens=sum(len(trajectory.response_ids) for trajectory in sampled),
        )
        if config.has_teacher:
            top_k = objective.top_k if objective.distill_estimator == "distribution" else None
            batch.step.update(on_policy=on_policy, top_k=top_k or 0)
        if rollout.max_refills:
            scores = column([trajectory.grade.score for trajectory in sampled])
            batch.step.update(discarded_groups=len(groups) - len(trained), sampled_scores=scores)

        row = evaluate(METRICS, batch, self._categories, config.metrics.aliases)
        samples = [trajectory for group in trained for trajectory in group.trajectories]
        for key, measure in self._measures.items():
            try:
                row |= evaluate([measured(key, measure, samples)], batch, self._categories)
            except Exception as error:
                self._warn(key, f"{key} is left out of step {step}, for {error!r}.")
        if not config.metrics.aliases:  # A part called `accuracy` is also at reward/%61ccuracy.
            for name in batch.parts:
                row.pop(f"reward/{escape(name, [name])}", None)
        return row
