"""Whether the updates are large enough to survive rounding."""

from collections.abc import Iterator

from glassloop.metrics.diagnosis.finding import Finding, recent, rule
from glassloop.metrics.diagnosis.history import History
from glassloop.metrics.diagnosis.series import shift

STEPS = 10  # The first updates of any run are lost to rounding, until they have added up.


def _progress(history: History) -> float:
    """How much the trained reward or divergence has improved, in standard errors."""
    found = [0.0]
    for name, sign, trained in [
        ("reward", 1, history.learns_from_rewards),
        ("divergence", -1, history.learns_from_teacher or history.has("hinted")),
    ]:
        series = history[name]
        if trained and len(series) >= 6:
            before, after = series.ends(min(max(5, len(series) // 3), 50))
            found.append(sign * shift(before, after, share=name == "reward"))
    return max(found)


def _learns_well(history: History) -> bool:
    success = history["success"]
    solved = history.learns_from_rewards and success and 0.9 <= success[-5:].mean <= 1
    return bool(solved) or _progress(history) > 3.5


@rule("survival", steps=STEPS, withdrawn_once=_learns_well)
def rounding(history: History) -> Iterator[Finding]:
    """After ten steps, under half of the master weights' change survives rounding to the sampling
    weights, and neither the reward nor the divergence has improved. The finding is withdrawn once
    one of them clearly improves, since a long run can learn well even if little survives."""
    survival = history["survival"]
    if len(survival) < STEPS or max(survival.values[-3:]) >= 0.5 or _progress(history) > 1:
        return
    yield Finding(
        "warning",
        f"Only {survival.last:.0%} of the weights' change survives rounding, and the run has not "
        "improved.",
        "The updates are too small for the precision: most weights round back to where they began.",
        "Set model.dtype=float16, which resolves changes eight times as small as bfloat16 does, or "
        "float32. Or raise train.lr.",
        {survival.key: survival.last} | recent(history, "reward", "divergence", steps=5),
    )
