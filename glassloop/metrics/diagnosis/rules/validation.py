"""What the mean reward hides: single categories, and held-out rows."""

from collections.abc import Iterator

from glassloop.metrics.diagnosis.finding import Finding, change, recent, rule
from glassloop.metrics.diagnosis.history import History
from glassloop.metrics.diagnosis.series import Series, shift


@rule("category", "held_out_category", "held_out", steps=2)
def category_regression(history: History) -> Iterator[Finding]:
    """The accuracy of one category or source has fallen by 15 points from its best, in training or
    validation, while the others together have lost less than a third as much."""
    for kind, window in (("category", 5), ("held_out_category", 1), ("held_out", 1)):
        family = history.family(kind)
        for subject, series in family.items():
            if len(family) < 2 or len(series) < 2 * min(window, 3):
                continue
            size = min(window, len(series) // 2)
            after = series[-size:]
            if after.steps[-1] != history.step:
                continue
            before = series[:-size].best(2 * window - 1)
            fall = before.mean - after.mean
            if fall < 0.15 or shift(before, after, share=True) > (-4 if window > 1 else -3):
                continue
            others = [other for name, other in family.items() if name != subject]
            was, now = _pooled(others, before), _pooled(others, after)
            if was is None or now is None or was - now > fall / 3:
                continue
            name = subject.rpartition("/")[2] if kind == "held_out_category" else subject
            yield Finding(
                "warning",
                f"{'Held-out accuracy' if window == 1 else 'Accuracy'} on {name} has fallen from "
                f"{before.mean:.0%} to {after.mean:.0%}, while the rest went from {was:.0%} to "
                f"{now:.0%}.",
                "Its rewards or answers are wrong, or what the other rows teach works against it.",
                "Read its rows with `glassloop show`, give it more of data.train, or set "
                "objective.kl_coef.",
                change(series, before.mean, after.mean),
                subject=name,
            )


def _pooled(family: list[Series], during: Series) -> float | None:
    first, last = during.steps[0], during.steps[-1]
    parts = [part for series in family if (part := series.between(first, last))]
    trials = sum(sum(part.trials) for part in parts)
    return sum(part.mean * sum(part.trials) for part in parts) / trials if parts else None


@rule("held_out success", steps=6)
def overfit(history: History) -> Iterator[Finding]:
    """Validation accuracy has fallen by 5 points from its best, while training accuracy has not.
    Or training accuracy has gained 25 points and is 25 points ahead, while validation has clearly
    gained less than half as much. That second case is only `info` before the third epoch."""
    success = history["success"]
    for source, series in history.family("held_out").items():
        if len(series) < 2 or series.steps[-1] != history.step or len(success) < 6:
            continue
        best, now = series[:-1].best(1), series[-1:]
        then, lately = success.between(best.steps[0] - 2, best.steps[0] + 3), success[-3:]
        if not then:
            continue
        clear = shift(best, now, share=True) < (-2 if _stayed_down(series, best) else -3)
        if best.mean - now.mean >= 0.05 and clear and lately.mean >= then.mean - 0.02:
            start, trained, kind = best, then, "falls"
        else:
            start, trained, kind = series[:1], success[:3], "flat"
            gain = lately.mean - trained.mean
            half = Series(steps=[0], values=[min(1, start.mean + gain / 2)], trials=start.trials)
            if gain < 0.25 or lately.mean < now.mean + 0.25 or shift(half, now, share=True) > -2:
                continue
        evidence = change(now, start.mean, now.mean) | change(lately, trained.mean, lately.mean)
        yield Finding(
            "warning" if kind == "falls" or history.latest("epoch") >= 2 else "info",
            f"Validation on {source} went from {start.mean:.2f} at step {start.steps[0]} to "
            f"{now.mean:.2f}, while training went from {trained.mean:.2f} to {lately.mean:.2f}.",
            "The model learns these rows or this reward, and not the task.",
            f"Keep the checkpoint nearest step {series.best(1).steps[0]}. Add rows to data.train, "
            "check their answers, and lower train.steps or set objective.kl_coef.",
            evidence | recent(history, "epoch"),
            kind,
            source,
        )


def _stayed_down(series: Series, best: Series) -> bool:
    return series.steps[-2] > best.steps[0] and best.mean - series.values[-2] >= 0.05
