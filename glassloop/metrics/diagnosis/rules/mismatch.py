"""Whether the engine samples from the policy that is being trained."""

import math
from collections.abc import Iterator

from glassloop.metrics.diagnosis.finding import Finding, Severity, change, recent, rule
from glassloop.metrics.diagnosis.history import History
from glassloop.metrics.diagnosis.series import Series

# top_p and top_k shift log-probs in one direction only, which the signed KL shows best.
LIMITS = {"prob_gap": 0.01, "logprob_gap": 0.1, "mismatch_kl": 0.01, "mismatch_k3": 0.005}
# Those limits suit a rounding noise of up to this much, in log-prob. They grow with a larger one.
USUAL_NOISE = 0.012
STALE_KL = 0.05  # At this KL, the importance weights have a standard deviation of about 0.3.
_SETTINGS = "rollout.top_p to 1, turn rollout.top_k off, and remove penalties and quantisation"
_CAUSES = {
    "stale": (
        "The engine's weights have fallen behind the trainer's: they agreed at first.",
        "Check that every weight reaches the engine after each step, and that its prefix cache is "
        "cleared. Leave rollout.sync_weights on.",
    ),
    "settings": (
        "The engine's sampling settings differ from the trainer's: the gap began with the run.",
        f"Set {_SETTINGS} from the engine. Both sides must use one temperature.",
    ),
    "unknown": (
        "It is stale weights or sampling settings. Only a log that has step 1 can tell which.",
        f"If step 1 has the gap too, set {_SETTINGS}. Otherwise check the weight sync.",
    ),
    "weights": (
        "A few samples dominate the gradient: gaps multiply over a response, or tokens are old.",
        "Set objective.importance=token, and lower train.lr. Lower rollout.max_staleness.",
    ),
}


@rule("logprob_gap", *LIMITS, "effective_size", "weight")
def mismatch(history: History) -> Iterator[Finding]:
    """The sampling engine and the trainer disagree. For two steps they differ by 0.01 in
    probability, 0.1 in log-prob, 0.01 in KL or 0.005 in the k3 KL, or by 0.001 nearly always in one
    direction. These limits scale with the run's [rounding noise](precision.md#mismatch). A gap
    that is there from step 1 points to sampling settings. Stale weights show as a gap
    that appears later, grows tenfold, or stays at 2.5 times the noise for three steps. That is
    critical if the log has the noise, or the gap grew tenfold. An effective
    sample size under 0.3, or a mean importance weight outside 0.5 to 2, is critical after 10 steps.
    With `rollout.carry_over` or `rollout.servers`, only tokens that the engine sampled or scored
    with the current weights count."""
    steps = history.lasting(2)
    names = ["logprob_gap"] if history.has("carried") else list(filter(history.has, LIMITS))
    gaps = {name: history[name] for name in names if history[name]}
    first_noise, noise = _noises(history)
    over = [gap for name, gap in gaps.items() if _is_over(gap, _limit(name, gap, noise), steps)]
    if _has_drifted(history):
        over.append(history["logprob_gap"])
    if "mismatch_kl" in names and _is_one_sided(history, steps):
        over.append(history["mismatch_kl"])
    skewed, lasts = _is_skewed(history, steps), _is_skewed(history, 10)
    evidence = recent(history, *names, "rounding_noise", "effective_size", "weight")
    if over:
        gap = over[0]
        agreed = all(own.values[0] < _limit(name, own, first_noise) for name, own in gaps.items())
        grown = gap.last > 2 * gap.values[0] * min(1, _noise_growth(history))
        if agreed and grown and not _is_one_sided(history, 1, first=True):
            kind = "stale"
        else:
            kind = "settings" if gap.steps[0] <= 1 else "unknown"
        summary = f"The engine and the trainer disagree: {gap.key.split('/')[-1]} is {gap.last:.2g}"
        summary += f", from {gap.values[0]:.2g} at step {gap.steps[0]}." if len(gap) > 1 else "."
        # Without the run's own noise, a gap that grows may be a policy that has changed.
        sure = kind == "stale" and (noise is not None or gap.last > 10 * abs(gap.values[0]))
        severity: Severity = "critical" if sure or (skewed and lasts) else "warning"
        began = (
            gap.began(math.sqrt(abs(gap.values[0] * gap.last))) if kind == "stale" else gap.steps[0]
        )
        earlier = change(gap, gap.values[0], gap.last) if len(gap) > 1 else {gap.key: gap.last}
        evidence = earlier | evidence
        yield Finding(severity, summary, *_CAUSES[kind], evidence, kind, began=began)
    elif skewed:
        summary = "The importance weights are far from 1."
        severity = "critical" if lasts else "warning"
        yield Finding(severity, summary, *_CAUSES["weights"], evidence, "weights")


@rule("staleness mismatch_k3 logprob_gap")
def staleness(history: History) -> Iterator[Finding]:
    """The weight sync works, but the policy moves so fast that older tokens are far from it: over
    the last 5 to 10 steps, their k3 KL to the trainer was usually above 0.05."""
    kl, age, gap = history["mismatch_k3"][-10:], history["staleness"][-10:], history["logprob_gap"]
    synced = gap[-3:].median <= _limit("logprob_gap", gap, _noises(history)[1])
    limit = STALE_KL / 2 if history.open else STALE_KL
    is_far = len(kl) >= history.lasting(5) and age.mean > 0 and kl.median > limit
    if is_far and synced and not _has_drifted(history):
        yield Finding(
            "warning",
            f"Tokens are {age.mean:.1f} steps old, and {kl.median:.2g} in KL from the policy.",
            "It is staleness, and not a broken sync: on the current weights, the engine agrees "
            "with the trainer. Many importance weights are cut, which biases the gradient.",
            "Lower rollout.max_staleness. Lower train.lr.",
            {kl.key: kl.median, age.key: age.mean, gap.key: gap.last},
            began=history["mismatch_k3"].began(limit),
        )


def _is_skewed(history: History, steps: int) -> bool:
    sizes, weights = history["effective_size"][-steps:], history["weight"][-steps:]
    return (len(sizes) == steps and max(sizes.values) < 0.3) or (
        len(weights) == steps and not any(0.5 <= weight <= 2 for weight in weights.values)
    )


def _noises(history: History) -> tuple[float | None, float | None]:
    """The rounding noise at first and now. Steps are pooled, unless the noise has just risen."""
    noise = history["rounding_noise"]
    return (noise[:3].mean, max(noise[-10:].mean, noise[-2:].mean)) if noise else (None, None)


def _noise_growth(history: History) -> float:
    """The noise now over that at first. It has a floor, as unlikely tokens keep large errors."""
    first, now = _noises(history)
    return max(now / first, 1 / 3) if first and now is not None else 1.0


def _limit(name: str, gap: Series, noise: float | None) -> float:
    limit, first = LIMITS[name], abs(gap.values[0])
    if noise is None:  # Other trainers log no noise, so a small first gap is taken for it.
        return max(limit, 3 * first) if first < 2 * limit else limit
    if name == "logprob_gap":
        return max(4 * noise, limit / 5)
    return limit * max(1, noise / USUAL_NOISE)


def _is_over(gap: Series, limit: float, steps: int) -> bool:
    lasted = len(gap) >= steps and min(gap.values[-steps:]) > limit
    return lasted or (len(gap) == 1 and gap.last > 3 * limit)


def _has_drifted(history: History) -> bool:
    """Whether the gap is far above its start. A stale engine can stay under the limits for long."""
    gap, (_, noise) = history["logprob_gap"], _noises(history)
    if len(gap) < 3:
        return False
    floor = max(abs(gap.values[0]) * _noise_growth(history), noise or 0)
    if noise and len(gap) > 3 and min(gap.values[-3:]) > 2.5 * floor:
        return True
    return min(gap.values[-2:]) > max(10 * floor, 0.002)


def _is_one_sided(history: History, steps: int, first: bool = False) -> bool:
    """Rounding errs both ways, but an engine that drops unlikely tokens raises every log-prob."""
    at = slice(steps) if first else slice(-steps, None)
    signed, size = history["mismatch_kl"][at], history["logprob_gap"][at]
    if len(signed) < steps or signed.steps != size.steps:
        return False
    pairs = zip(signed.values, size.values, strict=True)
    return all(kl > max(1e-3, 0.8 * gap) for kl, gap in pairs)
