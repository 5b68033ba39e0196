"""How the responses end, and how long they grow."""

from collections.abc import Iterator

from glassloop.metrics.diagnosis.finding import Finding, Severity, change, recent, rule
from glassloop.metrics.diagnosis.history import History
from glassloop.metrics.diagnosis.series import may_have_risen, shift


@rule("truncated")
def truncation(history: History) -> Iterator[Finding]:
    """Over 15% of the last 5 steps' responses were cut off at the length limit. It is only `info`
    in pure distillation, or if a quarter of the truncated responses are still correct."""
    seen = history["truncated"][-5:]
    if seen.mean <= 0.15 or not history.rules_out(seen, 0.1):
        return
    right, cut = history["success"], history["right_truncated"]
    accuracy = dict(zip(right.steps[-5:], right.values[-5:], strict=True))
    both = sum(accuracy.get(s, 0) * v for s, v in zip(cut.steps[-5:], cut.values[-5:], strict=True))
    severity: Severity = "info"
    if not history.learns_from_rewards:
        cause = "The limit is short. The student still learns, but seldom how a response ends."
    elif both >= 0.25 * sum(seen.values):
        cause = "The model writes on after its answer: many of the cut responses are correct."
    else:
        severity = "warning"
        cause = "The limit is too short for the task, so cut responses lose their answer."
    yield Finding(
        severity,
        f"The length limit ends {seen.mean:.0%} of the responses.",
        cause,
        "Raise rollout.max_new_tokens, or set reward.overlong_buffer or objective.mask_truncated.",
        recent(history, "truncated", "length", "longest", steps=5),
    )


@rule("repeats", "loops")
def repetition(history: History) -> Iterator[Finding]:
    """At least 2% of the last 5 steps' responses repeat themselves or end in a loop. It is
    critical if the share has grown to half during training."""
    for name in ("repeats", "loops"):
        seen = history[name][-5:]
        if seen and seen.mean >= 0.02 and history.rules_out(seen, 0.005):
            grew = len(history[name]) > 5 and history[name][:3].mean < seen.mean / 2
            yield Finding(
                "critical" if seen.mean >= 0.5 and grew else "warning",
                f"{seen.mean:.0%} of the responses repeat themselves.",
                "Training is degrading the policy: it did not repeat itself at first."
                if grew
                else "The model falls into loops on some prompts, or the temperature is too low.",
                "Set rollout.loop_tokens with reward.overlong_buffer, so that loops end and lose. "
                + ("Lower train.lr." if grew else "Raise rollout.temperature."),
                recent(history, name, "truncated", "entropy", steps=5),
            )


def runaways_dominate(history: History) -> bool:
    """Whether a few truncated responses hold half the tokens, and so distort token means."""
    cut, longest, length = (history[name][-3:] for name in ("truncated", "longest", "length"))
    if not (cut and longest and length):
        return False
    return cut.mean <= 0.15 and cut.mean * longest.mean >= length.mean / 2


@rule("length success", "wrong_length right_length", steps=6)
def length_bias(history: History) -> Iterator[Finding]:
    """Responses have grown 50% longer with no gain in accuracy. Or the incorrect responses have
    grown that much, and are now 50% longer than the correct ones."""
    if not history.learns_from_rewards or runaways_dominate(history):
        return
    right, wrong = history["right_length"][-5:], history["wrong_length"]
    lopsided = bool(right and wrong) and wrong[-5:].median >= 1.5 * right.median
    if not lopsided and (not history["success"] or may_have_risen(history["success"])):
        return
    before, after = (wrong if lopsided else history["length"]).ends()
    if len(after) < 3 or after.median < 1.5 * before.median or shift(before, after) < 3:
        return
    # Advantages sum to 0 over samples, so their mean over tokens is above 0 if length pays.
    paid = bool(history["advantage"]) and history["advantage"][-10:].mean > 0.05
    advice = "Check what reward.name pays for, and set reward.overlong_buffer."
    if paid:
        kind = "paid"
        cause = "The reward pays for length: within a group, longer responses have the advantage."
    elif lopsided:
        kind = "wrong_grow"
        cause = "A longer wrong answer is penalised less per token, or the model learnt to stall."
        advice = "Set objective.aggregation=token_mean or fixed_length, and reward.overlong_buffer."
    else:
        kind, cause = "drift", "Nothing in the reward holds length back."
    evidence = change(after, before.median, after.median)
    evidence |= recent(history, "right_length", "success", "advantage", steps=5)
    which = "Wrong responses" if lopsided else "With no gain in accuracy, responses"
    summary = f"{which} have grown from {before.median:.0f} to {after.median:.0f} tokens."
    yield Finding("warning", summary, cause, advice, evidence, kind)
