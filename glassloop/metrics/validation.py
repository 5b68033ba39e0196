"""Validation: each statistic is taken per prompt, then averaged over a source's prompts."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from glassloop.configs.schema import ObjectiveConfig
from glassloop.metrics.at_k import best_chances, majority_chances, moments, pass_at
from glassloop.metrics.batch import batch_of, column, extra_columns
from glassloop.metrics.families.distillation import GAPS
from glassloop.metrics.metric import evaluate
from glassloop.metrics.splits import Categories, escape
from glassloop.trajectory import Group

# The declarations for docs/metrics.md. <var> is acc, reward, score or a number from the reward.
KEYS = {
    "<source>/<var>/mean@n": "The mean of a prompt's n samples.",
    "<source>/<var>/std@n": "Their standard deviation, dividing by n. It is no standard error.",
    "<source>/<var>/best@k/{mean,std}": "The best of k draws with replacement.",
    "<source>/<var>/worst@k/{mean,std}": "The worst of them.",
    "<source>/<var>/maj@k/{mean,std}": "The value of their most frequent `pred`. "
    "Samples with no `pred` vote together. Absent if the reward gives none.",
    "<source>/acc/pass@k": "The chance of a correct one among k draws without replacement.",
    "<source>/<category>/<var>/...": "All of these for one category.",
    "<source>/prompts": "The number of prompts, also for each category.",
    "<source>/{errors,timeouts,unjudged}": "Samples with no score, which the other keys leave out.",
    "<source>/gkd/...": "With a local or served teacher: the keys of `gkd/` that are means over "
    "tokens, with their splits, on the source's samples. `gkd/loss` is under `val-core/`.",
    "num_turns/{mean,max,min}": "As `num_turns/` in training.",
}


def validation_metrics(
    groups: Sequence[Group], categories: Categories, graded: bool = True
) -> dict[str, float]:
    n = max(len(group.trajectories) for group in groups)
    core = {f"acc/mean@{n}"} | {
        f"acc/{s}@{n}/{m}" for s in ("best", "maj") for m in ("mean", "std")
    }
    sources = {group.problem.source for group in groups}
    voting = {g.problem.source for g in groups if any(t.grade.pred for t in g.trajectories)}
    by_key: defaultdict[str, list[float]] = defaultdict(list)
    row: defaultdict[str, float] = defaultdict(float)

    for group in groups:
        source, label = group.problem.source, categories.label(group.problem.category)
        if f"{source}/{label}" in sources:  # sources keep their slashes, as in verl's keys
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

    turns = [2.0 * trajectory.num_turns for group in groups for trajectory in group.trajectories]
    for name, result in {"mean": fmean(turns), "max": max(turns), "min": min(turns)}.items():
        row[f"val-aux/num_turns/{name}"] = result
    means = {key: float(np.mean(results)) for key, results in by_key.items()}
    return {key: mean for key, mean in means.items() if math.isfinite(mean)} | row


def teacher_gaps(
    groups: Sequence[Group], categories: Categories, objective: ObjectiveConfig
) -> dict[str, float]:
    by_source: defaultdict[str, list[Group]] = defaultdict(list)
    for group in groups:
        if any("divergence" in trajectory.tokens for trajectory in group.trajectories):
            by_source[group.problem.source].append(group)
    return {
        f"val-{'core' if key == 'gkd/loss' else 'aux'}/{source}/{key}": result
        for source, own in by_source.items()
        for key, result in evaluate(GAPS, batch_of(own, objective, sys.maxsize), categories).items()
    }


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
