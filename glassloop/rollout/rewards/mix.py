"""A weighted mix of rewards: the sum of their scores, and the part that decides `correct`."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property

from glassloop.configs.schema import RewardConfig
from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.rewards.grades import with_threshold
from glassloop.trajectory import Grade

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mix:
    weights: dict[str, float]
    config: RewardConfig

    @cached_property
    def labels(self) -> dict[str, str]:
        """Each part goes by its function's name, unless two have the same."""
        short = [name.rpartition(":")[2] for name in self.weights]
        distinct = len(set(short)) == len(short)
        return dict(zip(self.weights, short if distinct else self.weights, strict=True))

    @cached_property
    def chosen(self) -> str | None:
        """The part that `reward.correct_from` names, if this mix has it."""
        wanted = self.config.correct_from
        return next((name for name, label in self.labels.items() if wanted in (name, label)), None)

    @cached_property
    def ranked(self) -> list[str]:
        """The chosen part, and then the others from the heaviest. Equals keep their order."""
        return sorted(self.weights, key=lambda name: (name != self.chosen, -self.weights[name]))

    @property
    def sum_decides(self) -> bool:
        return self.config.correct_threshold is not None and not self.chosen

    def combine(self, parts: dict[str, Grade]) -> Grade:
        for name, part in parts.items():
            if part.error:
                return Grade(error=f"{name} {part.error}", timed_out=part.timed_out)
        ranked = [parts[name] for name in self.ranked]
        scores = {name: x for name in self.weights if (x := parts[name].score) is not None}
        total = sum(self.weights[name] * score for name, score in scores.items())
        if not math.isfinite(total):
            return Grade(error=f"the weighted sum of {scores} is not finite")
        labelled = {self.labels[name]: x for name, x in scores.items()} if len(parts) > 1 else {}
        extras = {key: value for part in reversed(ranked) for key, value in part.extras.items()}
        grade = Grade(
            score=total if scores else None,
            pred=next((part.pred for part in ranked if part.pred is not None), None),
            feedback="\n".join(part.feedback for part in ranked if part.feedback) or None,
            timed_out=any(part.timed_out for part in ranked),
            extras=extras | labelled,
            parts=labelled,
        )
        threshold = self.config.correct_threshold
        if self.sum_decides:
            own = next((part.correct for part in ranked if part.score is not None), None)
            return with_threshold(replace(grade, correct=own), threshold)
        # If the first part cannot judge, a format bonus must not pass for a right answer.
        verdicts = [with_threshold(ranked[0], threshold).correct, *(p.correct for p in ranked)]
        return replace(grade, correct=next((v for v in verdicts if v is not None), None))


def mixes(config: RewardConfig) -> dict[str | None, Mix]:
    """The mix of each source in `reward.by_source`. The key None is for all other sources."""
    specs = dict([(None, config.name), *config.by_source.items()])
    return {
        source: Mix({spec: 1.0} if isinstance(spec, str) else spec, config)
        for source, spec in specs.items()
        if spec
    }


def check_mixes(config: RewardConfig) -> None:
    found, wanted, threshold = mixes(config).values(), config.correct_from, config.correct_threshold
    if wanted and not any(mix.chosen for mix in found):
        labels = list(dict.fromkeys(label for mix in found for label in mix.labels.values()))
        raise UserError(
            f"reward.correct_from names {wanted!r}, which is no part of the reward."
            f"{did_you_mean(wanted, labels)} Use one of: {', '.join(labels)}."
        )
    for mix in found:
        main, *sides = mix.ranked
        reach = sum(max(mix.weights[name], 0) for name in sides)
        if sides and mix.sum_decides and reach >= (threshold or 0):
            log.warning(
                f"With a score of 1 each, {', '.join(mix.labels[name] for name in sides)} alone "
                f"would reach reward.correct_threshold={threshold:g}, so a wrong answer can count "
                f"as correct. Set it to null, and {mix.labels[main]} alone will decide."
            )
