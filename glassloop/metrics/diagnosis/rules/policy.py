"""Whether the updates are damaging the policy."""

from collections.abc import Iterator

from glassloop.metrics.diagnosis.finding import Finding, change, recent, rule
from glassloop.metrics.diagnosis.history import History
from glassloop.metrics.diagnosis.rules.responses import runaways_dominate
from glassloop.metrics.diagnosis.series import may_have_risen, shift

_GENTLER = "Lower train.lr, or set train.warmup_steps. Deal with any mismatch first."


@rule("entropy success", steps=6)
def entropy_collapse(history: History) -> Iterator[Finding]:
    """The entropy has been under a quarter of its starting value for three steps, while accuracy
    has not risen and is under 90%. If accuracy rose and then levelled off, an entropy under a tenth
    of its starting value gives `info`."""
    entropy, success = history["entropy"], history["success"]
    if min(len(entropy), len(success)) < 6 or not history.learns_from_rewards:
        return
    start, now = entropy[:3].mean, entropy[-3:]
    if max(now.values) >= start / 4 or 0.9 <= success[-5:].mean <= 1 or runaways_dominate(history):
        return
    gained = may_have_risen(success)
    if gained and (now.mean >= start / 10 or len(success) < 30 or may_have_risen(success[-20:])):
        return
    before, after = success.ends()
    yield Finding(
        "info" if gained else "warning",
        f"The entropy has fallen from {start:.2g} to {now.mean:.2g}, and the reward is "
        + ("no longer rising." if gained else "no higher for it."),
        "The policy has stopped exploring, so it cannot find better answers.",
        "Raise objective.entropy_coef, objective.clip_high or objective.kl_coef, "
        "or lower train.lr.",
        change(now, start, now.mean) | change(after, before.mean, after.mean),
    )


@rule("grad_norm", "loss", "reward", "nonfinite")
def instability(history: History) -> Iterator[Finding]:
    """It is critical if a gradient or the loss is not finite, or if the reward falls to half its
    best. It is a warning if the gradient norm is ten times its usual size twice in 10 steps, or a
    hundred times once, or if the update's KL is over 0.5 in two of three steps."""
    broken = [key for name, key in history.not_finite.items() if name in ("grad_norm", "loss")]
    if broken or history.latest("nonfinite"):
        yield Finding(
            "critical",
            "A gradient or the loss was NaN or infinite.",
            "Huge rewards or ratios overflowed, or the weights are already ruined.",
            f"Check the size of the rewards. {_GENTLER}",
            recent(history, "nonfinite", "update_kl") | {f"{k} not finite": 1 for k in broken},
            "not_finite",
        )
    yield from _crash(history)

    norms = history["grad_norm"]
    earlier = sorted(norm for norm in norms.values[-30:-1] if norm > 0)  # 0: a skipped update
    if len(earlier) >= 4 and norms.last > 10 * (usual := earlier[len(earlier) // 2]):
        spikes = sum(norm > 10 * usual for norm in norms.values[-10:])
        if spikes >= 2 or norms.last > 100 * usual:
            yield Finding(
                "warning",
                f"The gradient's norm spikes to {norms.last:.3g}, from a usual {usual:.3g}.",
                "The steps are too large, or a few samples have outsized weights or rewards.",
                _GENTLER,
                change(norms, usual, norms.last),
                "spikes",
            )
    moves = history["update_kl"][-3:]
    if sum(move > 0.5 for move in moves.values) >= history.lasting(2):
        yield Finding(
            "warning",
            f"Single steps move the policy by a KL of up to {max(moves.values):.2g}.",
            "The steps are too large.",
            _GENTLER,
            {moves.key: max(moves.values)},
            "large_steps",
        )


def _crash(history: History) -> Iterator[Finding]:
    reward = history["reward"]
    if len(reward) < 4:
        return
    before, after = reward[-200:-3].best(5), reward[-3:]
    fall = before.mean - max(after.values)
    if fall >= abs(before.mean) / 2 and shift(before, after, share=True) < -4:
        yield Finding(
            "critical",
            f"The reward has fallen from {before.mean:.2g} to {after.mean:.2g}.",
            "An update has damaged the policy, unless the data is in order of difficulty.",
            f"Resume from a checkpoint before step {after.steps[0]}. {_GENTLER}",
            change(after, before.mean, after.mean)
            | recent(history, "entropy", "grad_norm", "update_kl", steps=3),
            "crash",
        )
