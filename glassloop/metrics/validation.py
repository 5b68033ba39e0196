"""Validation: each statistic is taken per prompt, then averaged over a source's prompts."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from glassloop.configs.schema import ObjectiveConfig
from glassloop.metrics.at_k import best_chances, majority_chances, moments, pass_at
from glassloop.metrics.batch import batch_of, column, extra_columns
from glassloop.metrics.families.distillation import DIVERGENCE, GAPS
from glassloop.metrics.metric import evaluate
from glassloop.metrics.progress import LEFT_OUT, best_key, matching, score_of
from glassloop.metrics.splits import Categories, ValidationCap, escape
from glassloop.trajectory import Group

# The meaning of each statistic, for docs/metrics.md.
STATISTICS = {
    "mean": "The mean of a prompt's n samples.",
    "std": "The standard deviation of a prompt's n samples, dividing by n. Not a standard error.",
    "best": "The best of k draws, with replacement, from a prompt's samples.",
    "worst": "The worst of k draws, with replacement, from a prompt's samples.",
    "maj": "The value of the most frequent answer (`pred`) among k draws from a prompt's samples. "
    "Samples with no answer vote together. Absent if the reward reports no answers.",
    "pass": "The chance that k draws, without replacement, include a correct sample.",
    "prompts": "The number of prompts.",
    "errors": "The number of samples on which the reward failed. Other keys leave them out.",
    "timeouts": "The number of samples on which the reward timed out. Other keys leave them out.",
    "unjudged": "The number of samples for which the reward gave None. Other keys leave them out.",
}
_VARIABLES = {"acc": "accuracy", "reward": "reward", "score": "score (before penalties)"}
_PICKS = {
    "best": "the best of {} draws",
    "worst": "the worst of {} draws",
    "maj": "the most frequent answer among {} draws",
}


def meaning_of(name: str) -> str:
    """A sentence on the end of a validation key, such as `acc/best@4/mean` or `prompts`."""
    if not (match := re.fullmatch(r"(.+)/(\w+)@(\d+)(?:/(mean|std))?", name)):
        return STATISTICS.get(name, "").replace("The number of", "In validation, the number of")
    variable, statistic, k, moment = match.groups()
    what = _VARIABLES.get(variable, f"value of `{variable}`")
    samples = "one sample" if k == "1" else f"{k} samples"
    if statistic == "pass":
        return f"The chance that {samples} of a held-out prompt include a correct one."
    if statistic == "mean":
        return f"The mean {what} on held-out prompts, with {samples} of each."
    if statistic == "std":
        return f"The standard deviation of the {what} among a held-out prompt's {samples}."
    if statistic not in _PICKS:
        return ""
    measure = "standard deviation of the" if moment == "std" else "expected"
    pick = _PICKS[statistic].format(k)
    return f"The {measure} {what} of {pick}, with replacement, from a held-out prompt's samples."


class Validation(NamedTuple):
    metrics: dict[str, float]
    accuracies: list[str]  # the keys of each source's main accuracies
    unscored: int  # the number of samples that the reward gave no score
    warning: str  # what the cap left out, if anything


def validate(
    groups: Sequence[Group],
    categories: Categories,
    objective: ObjectiveConfig,
    graded: bool,
    limit: int = sys.maxsize,
    keep_best: str | None = None,
    timings: Mapping[str, float] | None = None,
) -> Validation:
    """At most `limit` splits get keys. The score of `keep_best` is taken as if all of them did."""
    n, cap = max(len(g.trajectories) for g in groups), ValidationCap(groups, categories, limit)
    logged = [cap.relabelled(group) for group in groups] if cap.left_out else groups
    by_source = _by_source(logged)
    metrics, accuracies = _reward_metrics(logged, n, by_source, categories, graded)
    turns = [2.0 * trajectory.num_turns for group in groups for trajectory in group.trajectories]
    of_turns = {"mean": fmean(turns), "max": max(turns), "min": min(turns)}
    overall = {f"val-aux/num_turns/{name}": result for name, result in of_turns.items()}
    metrics |= overall
    for source, own in by_source.items():
        metrics |= _gaps(source, own, categories, objective)
    metrics.update(timings or {})

    if cap.left_out:
        metrics[LEFT_OUT] = cap.left_out
    if cap.left_out and keep_best:
        wanted, by_source = matching(keep_best, {**overall, **(timings or {})}), _by_source(groups)
        for source, own in by_source.items():  # Only one source's keys are held at a time.
            uncapped, _ = _reward_metrics(own, n, by_source, categories, graded)
            wanted |= matching(keep_best, uncapped | _gaps(source, own, categories, objective))
        if (score := score_of(keep_best, wanted)) is not None:
            metrics[best_key(keep_best)] = score
    grades = [trajectory.grade for group in groups for trajectory in group.trajectories]
    unscored = sum(g.score is None or g.error is not None for g in grades) if graded else 0
    return Validation(metrics, accuracies, unscored, cap.warning)


def _by_source(groups: Sequence[Group]) -> dict[str, list[Group]]:
    by_source: dict[str, list[Group]] = {}
    for group in groups:
        by_source.setdefault(group.problem.source, []).append(group)
    return by_source


def _gaps(
    source: str, groups: Sequence[Group], categories: Categories, objective: ObjectiveConfig
) -> dict[str, float]:
    taught = [g for g in groups if any("divergence" in t.tokens for t in g.trajectories)]
    gaps = evaluate(GAPS, batch_of(taught, objective, sys.maxsize), categories) if taught else {}
    return {
        f"val-{'core' if name == DIVERGENCE.name else 'aux'}/{source}/{name}": gap
        for name, gap in gaps.items()
    }


def _reward_metrics(
    groups: Sequence[Group], n: int, sources: Collection[str], categories: Categories, graded: bool
) -> tuple[dict[str, float], list[str]]:
    """The metrics, and the keys of the main accuracies among them."""
    main = {f"acc/mean@{n}", f"acc/best@{n}/mean", f"acc/maj@{n}/mean"}
    core = main | {f"acc/best@{n}/std", f"acc/maj@{n}/std"}
    voting = {g.problem.source for g in groups if any(t.grade.pred for t in g.trajectories)}
    by_key: defaultdict[str, list[float]] = defaultdict(list)
    row: defaultdict[str, float] = defaultdict(float)

    for group in groups:
        source, label = group.problem.source, categories.label(group.problem.category)
        if f"{source}/{label}" in sources:  # A source's name may hold a slash, as in verl's keys.
            label = f"%{label}"
        for name, result in _prompt_metrics(group, n, source in voting):
            by_key[f"val-{'core' if name in core else 'aux'}/{source}/{name}"].append(result)
            if label is not None:
                by_key[f"val-aux/{source}/{label}/{name}"].append(result)
        for subset in [source] if label is None else [source, f"{source}/{label}"]:
            row[f"val-aux/{subset}/prompts"] += 1
        for grade in (trajectory.grade for trajectory in group.trajectories if graded):
            row[f"val-aux/{source}/errors"] += grade.error is not None and not grade.timed_out
            row[f"val-aux/{source}/timeouts"] += grade.timed_out
            row[f"val-aux/{source}/unjudged"] += grade.score is None and grade.error is None

    means = {key: float(np.mean(results)) for key, results in by_key.items()}
    metrics = {key: mean for key, mean in means.items() if math.isfinite(mean)} | row
    main_keys = {f"val-core/{group.problem.source}/{name}" for group in groups for name in main}
    return metrics, [key for key in metrics if key in main_keys]


def _prompt_metrics(group: Group, n: int, vote: bool) -> Iterator[tuple[str, float]]:
    samples = group.trajectories
    variables = {
        "acc": column([t.grade.correct for t in samples]),
        "reward": column([t.reward for t in samples]),
        "score": column([t.grade.score for t in samples]),
    }
    extras = extra_columns([t.grade.extras for t in samples])
    variables |= {escape(name, variables): values for name, values in extras.items()}
    draws = [2**i for i in range(1, n.bit_length()) if 2**i < n] + [n] * (n > 1)

    for name, everything in variables.items():
        known = np.flatnonzero(~np.isnan(everything))
        if not len(known):
            continue
        values, ascending = everything[known], np.sort(everything[known])
        yield f"{name}/mean@{n}", values.mean()
        if n > 1:
            yield f"{name}/std@{n}", values.std()
        for k in draws:
            best = best_chances(len(values), k)
            picks = {"best": moments(ascending, best), "worst": moments(ascending, best[::-1])}
            if vote:
                answers = [samples[i].grade.pred for i in known]
                picks["maj"] = moments(values, majority_chances(answers, k))
            for pick, (mean, std) in picks.items():
                yield f"{name}/{pick}@{k}/mean", mean
                yield f"{name}/{pick}@{k}/std", std
            if name == "acc":
                yield f"acc/pass@{k}", pass_at(len(values), int(values.sum()), min(k, len(values)))
