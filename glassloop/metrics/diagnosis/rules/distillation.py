"""Whether the student has something to learn from its teacher, and is learning it."""

from collections.abc import Iterator

from glassloop.metrics.diagnosis.finding import Finding, change, recent, rule
from glassloop.metrics.diagnosis.history import History
from glassloop.metrics.diagnosis.rules.rewards import ENOUGH_GROUPS, scarce
from glassloop.metrics.diagnosis.series import Series, noise, shift


@rule("divergence", "teacher_gap", "overlap", steps=6)
def teacher_gap(history: History) -> Iterator[Finding]:
    """The student is not approaching its teacher. Either the divergence or the log-prob gap has
    grown by 30%, or the top-k overlap has lost 10 points; or, after 20 steps, the divergence has
    clearly fallen by less than a tenth. Self-distillation is exempt, since its teacher moves."""
    if not history.learns_from_teacher or history.has("hinted"):
        return
    for name in ("divergence", "teacher_gap", "overlap"):
        before, after = history[name].ends()
        if len(after) >= 3 and _is_wider(name, before, after):
            yield Finding(
                "warning",
                f"The student is moving away from its teacher: {after.key} went from "
                f"{before.mean:.3g} to {after.mean:.3g}.",
                "The reward pulls against the teacher, or the steps are too large.",
                "Raise objective.distill_weight over objective.policy_weight, or lower train.lr.",
                change(after, before.mean, after.mean),
                "widens",
            )
    distance = history["divergence"] or history["teacher_gap"]
    if len(distance) >= 20:
        before, after = distance.ends(min(len(distance) // 3, 50))
        start, now = abs(before.mean), abs(after.mean)
        if start > 1e-3 and start - now + 1.5 * noise(before, after) < 0.1 * start:
            yield Finding(
                "warning",
                f"The student is no nearer its teacher: {after.key} went from {before.mean:.3g} "
                f"to {after.mean:.3g}.",
                "The steps are too small, or the teacher is too unlike the student to follow.",
                "Raise train.lr, choose a nearer teacher.model, or start on its own completions "
                "with a lower objective.on_policy_fraction.",
                change(after, before.mean, after.mean) | recent(history, "overlap", steps=5),
                "stalls",
            )


def _is_wider(name: str, before: Series, after: Series) -> bool:
    if name == "overlap":
        return before.mean - after.mean >= 0.1 and shift(before, after) < -4
    grown = abs(after.median) >= max(1.3 * abs(before.median), 1e-3)
    return grown and shift(before, after) * (1 if name == "divergence" else -1) > 3


@rule("top_mass")
def topk_too_small(history: History) -> Iterator[Finding]:
    """The loss's top k tokens have held under 85% of the teacher's probability for three steps."""
    seen = history["top_mass"][-3:]
    cut = history.latest("top_k", 1) and history.learns_from_teacher
    if cut and len(seen) >= history.lasting(3) and max(seen.values) < 0.85:
        yield Finding(
            "warning",
            f"The loss sees {seen.mean:.0%} of the teacher's probability.",
            "The teacher spreads it over more tokens than objective.top_k keeps.",
            "Raise objective.top_k, or unset it with a local teacher. objective.top_k_tail=true at "
            "least keeps the total probability of the other tokens.",
            recent(history, "top_mass", "top_k", steps=3),
        )


@rule("hinted", "distilled skipped")
def no_distill_targets(history: History) -> Iterator[Finding]:
    """There is next to nothing to distil. In self-distillation, at most 10% of the samples in the
    last 48 groups have a hint (critical if none has). In other distillation, three steps in a row
    had an update with no gradient (critical)."""
    skipped = history["skipped"][-3:]
    if history["hinted"] and (seen := scarce(history, history["hinted"])):
        yield Finding(
            "critical" if seen.mean == 0 and sum(seen.trials) >= ENOUGH_GROUPS else "warning",
            f"The teacher has a hint for {seen.mean:.0%} of the samples, and teaches only those.",
            "Groups seldom hold a correct answer to show, and the reward gives no feedback.",
            "Raise rollout.samples_per_prompt, add easier rows or a privileged_context column, or "
            "return feedback from the reward and set teacher.feedback=always.",
            {seen.key: 1 - seen.mean if seen.origin == "complement" else seen.mean}
            | recent(history, "solved_groups", "reward", steps=len(seen)),
            "no_hints",
        )
    elif not history["hinted"] and len(skipped) == 3 and min(skipped.values) > 0:
        yield Finding(
            "critical",
            "No token has been distilled in the last three steps.",
            "Every response is left out of the loss, as truncated ones are when masked.",
            "Raise rollout.max_new_tokens, or set objective.mask_truncated=false.",
            recent(history, "skipped", "truncated", steps=3),
            "masked",
        )
