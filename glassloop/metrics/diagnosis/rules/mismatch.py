"""Whether the engine samples from the policy that is being trained."""

from collections.abc import Iterator

from glassloop.metrics.diagnosis.finding import Finding, Severity, recent, rule
from glassloop.metrics.diagnosis.history import History
from glassloop.metrics.diagnosis.series import Series

# Each is well above bfloat16's rounding. The signed KL shows top_p and top_k, which are one-sided.
LIMITS = {"prob_gap": 0.01, "logprob_gap": 0.1, "mismatch_kl": 0.01, "mismatch_k3": 0.005}
_SETTINGS = "rollout.top_p=1 and no rollout.top_k, and remove penalties and quantisation"
_CAUSES = {
    "stale": (
        "The engine's weights have fallen behind the trainer's: they agreed at first.",
        "Check that every weight reaches the engine after each step (rollout.sync_weights), and "
        "that its prefix cache is cleared.",
    ),
    "settings": (
        "The engine's sampling settings differ from the trainer's: the gap began with the run.",
        f"Set {_SETTINGS} from rollout.engine_args. Both sides must use one temperature.",
    ),
    "unknown": (
        "Stale weights or sampling settings. Only a log from the first step can tell which.",
        f"If step 1 has the gap too, set {_SETTINGS}. Otherwise check the weight sync.",
    ),
    "weights": (
        "A few samples own the gradient: small gaps multiply over a response, or tokens are old.",
        "Set objective.importance=token, and lower rollout.max_staleness or train.lr.",
    ),
}


@rule("logprob_gap", *LIMITS, "effective_size", "weight")
def mismatch(history: History) -> Iterator[Finding]:
    """For two steps, engine and trainer differ by 0.01 in probability, 0.1 in log-prob, 0.01 in KL
    or 0.005 in k3; by ten times their first gap; or by 0.001 nearly all to one side. From step 1
    that means sampling settings, and later stale weights (critical). Also an effective sample size
    under 0.3, or a mean weight outside 0.5 to 2 (critical). With carry-over, only fresh tokens
    count."""
    steps = history.lasting(2)
    names = ["logprob_gap"] if history.has("carried") else list(LIMITS)
    gaps = [(history[name], LIMITS[name]) for name in names if history[name]]
    over = [gap for gap, limit in gaps if _is_over(gap, limit, steps)]
    if "mismatch_kl" in names and _is_one_sided(history, steps):
        over.append(history["mismatch_kl"])
    sizes, weights = history["effective_size"][-steps:], history["weight"][-steps:]
    skewed = (len(sizes) == steps and max(sizes.values) < 0.3) or (
        len(weights) == steps and not any(0.5 <= weight <= 2 for weight in weights.values)
    )
    evidence = recent(history, *names, "effective_size", "weight")
    if over:
        gap = over[0]
        if all(series.values[0] < limit / 2 for series, limit in gaps) and len(gap) > 1:
            kind = "stale" if gap.last > 3 * gap.values[0] else "settings"
        else:
            kind = "settings" if gap.steps[0] <= 1 else "unknown"
        summary = f"The engine and the trainer disagree: {gap.key.split('/')[-1]} is {gap.last:.2g}"
        summary += f", from {gap.values[0]:.2g} at step {gap.steps[0]}." if len(gap) > 1 else "."
        severity: Severity = "critical" if skewed or kind == "stale" else "warning"
        evidence = {gap.key: gap.last, f"{gap.key} before": gap.values[0]} | evidence
        yield Finding(severity, summary, *_CAUSES[kind], evidence, kind)
    elif skewed:
        summary = "The importance weights are far from 1."
        yield Finding("critical", summary, *_CAUSES["weights"], evidence, "weights")


def _is_one_sided(history: History, steps: int) -> bool:
    """Rounding errs both ways. An engine that drops the tail raises every token's log-prob."""
    signed, size = history["mismatch_kl"][-steps:], history["logprob_gap"][-steps:]
    if len(signed) < steps or signed.steps != size.steps:
        return False
    return all(
        kl > max(1e-3, 0.8 * gap) for kl, gap in zip(signed.values, size.values, strict=True)
    )


def _is_over(gap: Series, limit: float, steps: int) -> bool:
    # In float32 a stale engine stays under every limit for long, but far above where it began.
    drifted = max(10 * abs(gap.values[0]), limit / 50) if limit == LIMITS["logprob_gap"] else limit
    lasted = len(gap) >= steps and min(gap.values[-steps:]) > min(limit, drifted)
    return lasted or (len(gap) == 1 and gap.last > 3 * limit)
