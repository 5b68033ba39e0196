"""How the responses end, and how long they grow."""

from collections.abc import Iterator

from glassloop.metrics.diagnosis.finding import Finding, Severity, recent, rule
from glassloop.metrics.diagnosis.history import History
from glassloop.metrics.diagnosis.progress import is_solved, pays_off, with_success
from glassloop.metrics.diagnosis.trends import Trend, trend

_LIMIT = "Raise rollout.max_new_tokens. To discourage length, set reward.overlong_buffer. To train "
_LIMIT += "without the cut responses, set objective.mask_truncated."
_CUT = {
    "short": ("The limit is too short for the task, so cut responses lose their answer.", _LIMIT),
    "grew": (
        "Training has made the responses longer: at first, most fitted.",
        "Read a few with `glassloop show`, to see whether they reason or ramble. Set "
        "reward.overlong_buffer. Raise rollout.max_new_tokens only if the length pays off.",
    ),
    "writes_on": (
        "The model writes on after its answer: many of the cut responses are correct.",
        "Show a short answer in data.system. Set rollout.stop or reward.overlong_buffer.",
    ),
    "distilled": (
        "The limit is short. The student still learns, but seldom how a response ends.",
        "Raise rollout.max_new_tokens.",
    ),
}


@rule("truncated", "length")
def truncation(history: History) -> Iterator[Finding]:
    """Over 20% of the responses in the last five or more steps were cut off at the length limit.
    Unless 95% were, it is only `info` in pure distillation, or if the cut ones have two thirds of
    the overall accuracy. In a log without that share, the mean length must be at 80% of the limit:
    the recorded one, or a value at which the mean sticks."""
    share = history["truncated"]
    if not share:
        yield from _near_limit(history)
        return
    windows, bar = (share.holding(60), share.holding(400)), 0.12 if history.open else 0.2
    sure = (s for s in windows if s.mean > bar and (history.open or history.rules_out(s, 0.1)))
    if windows[0].mean <= bar or not (seen := next(sure, None)):
        return
    right, cut = history["success"][-len(seen) :], history["right_truncated"][-len(seen) :]
    accuracy = dict(zip(right.steps, right.values, strict=True))
    both = sum(accuracy.get(s, 0) * v for s, v in zip(cut.steps, cut.values, strict=True))
    # A few steps cannot tell whether the cut costs any answers, unless it plainly does.
    is_plain = seen.mean >= 0.95 or (seen.mean >= 0.5 and not both)
    if len(seen) < history.lasting(3) and not is_plain:
        return
    cut_accuracy = both / (sum(seen.values) or 1)
    if not history.learns_from_rewards:
        kind = "distilled"
    elif len(share) >= 2 * len(seen) and share[: max(len(seen), 10)].mean < seen.mean / 3:
        kind = "grew"
    else:
        kind = "writes_on" if right and cut_accuracy >= max(0.15, right.mean * 2 / 3) else "short"
    is_harmless = kind in ("distilled", "writes_on") and seen.mean < 0.95
    severity: Severity = "info" if is_harmless else "warning"
    summary = f"The length limit ends {seen.mean:.0%} of the responses."
    evidence = recent(history, "truncated", "length", "longest", steps=len(seen))
    yield Finding(severity, summary, *_CUT[kind], evidence, kind, began=share.began(0.1))


def _near_limit(history: History) -> Iterator[Finding]:
    seen, limit = history["length"][-20:], history.setting("limit")
    if not limit and seen.values.count(top := max(history["length"].values[-200:])) >= 3:
        limit = top * (top % 1 == 0 and min(seen.values) < top)
    if len(seen) >= history.lasting(5) and seen.mean >= 0.8 * limit > 0:
        yield Finding(
            "warning" if history.learns_from_rewards else "info",
            f"Responses have {seen.mean:.0f} tokens on average, and the limit is {limit:.0f}.",
            *_CUT["short"],
            {seen.key: seen.mean},
            "short",
            began=history["length"].began(0.7 * limit),
        )


@rule("repeats", "loops")
def repetition(history: History) -> Iterator[Finding]:
    """At least 2% of the last 5 steps' responses repeat themselves or end in a loop. It is
    critical if training has brought the share to half, and it has stayed there for 10 steps."""
    for name in ("repeats", "loops"):
        share, seen = history[name], history[name][-5:]
        if seen and seen.mean >= 0.02 and (history.open or history.rules_out(seen, 0.005)):
            grew = len(share) > 5 and share[:3].mean < seen.mean / 2
            yield Finding(
                "critical" if grew and min(share.values[-10:]) >= 0.5 else "warning",
                f"{seen.mean:.0%} of the responses repeat themselves.",
                "Training is degrading the policy: it did not repeat itself at first."
                if grew
                else "The model falls into loops on some prompts, or the temperature is too low.",
                "Set rollout.loop_tokens with reward.overlong_buffer, so that loops end and lose. "
                + ("Lower train.lr." if grew else "Raise rollout.temperature."),
                recent(history, name, "truncated", "entropy", steps=5),
                began=share.began(0.01),
            )


def runaways_dominate(history: History) -> bool:
    """Whether a few truncated responses hold half the tokens, and so distort token means."""
    cut, longest, length = (history[name][-3:] for name in ("truncated", "longest", "length"))
    if not (cut and longest and length):
        return False
    return cut.mean <= 0.15 and cut.mean * longest.mean >= length.mean / 2


@rule("length success", "wrong_length right_length", steps=10, slow=True)
def length_bias(history: History) -> Iterator[Finding]:
    """Responses have grown 50% longer, and accuracy has not risen with that growth. Or the
    incorrect responses have grown that much, and are now 50% longer than the correct ones."""
    if not history.learns_from_rewards or runaways_dominate(history):
        return
    right, wrong = history["right_length"][-5:], history["wrong_length"]
    lopsided = bool(right and wrong) and wrong[-5:].median >= 1.5 * right.median
    lengths = wrong if lopsided else history["length"]
    growth = trend(lengths, lambda was, now: now >= 1.5 * was > 0, bool(history.open))
    if not growth or not (lopsided or history["success"]):
        return
    if not lopsided and not history.open and pays_off(history, growth):
        return
    # Advantages sum to 0 over samples, so their mean over tokens is above 0 if length pays.
    advantage = history["advantage"]
    windows = advantage[-10:], advantage.between(0, growth.began)[-5:]
    paid = any(window and window.mean > 0.05 for window in windows)
    advice = "Check what reward.name pays for. Set reward.overlong_buffer."
    if paid:
        kind = "paid"
        cause = "The reward pays for length: within a group, longer responses have the advantage."
    elif lopsided:
        kind = "wrong_grow"
        cause = "A longer wrong answer is penalised less per token, or the model learnt to stall."
        advice = "Set objective.aggregation=token_mean. Set reward.overlong_buffer."
    else:
        kind, cause = "drift", "Nothing in the reward holds length back."
    evidence = growth.evidence | recent(history, "right_length", "success", "advantage", steps=5)
    which = "Wrong responses" if lopsided else "With no gain in accuracy, responses"
    summary = f"{which} have grown from {growth.was:.0f} to {growth.now:.0f} tokens."
    yield Finding("warning", summary, cause, advice, evidence, kind, began=growth.began)


def _has_collapsed(was: float, now: float) -> bool:
    return was >= max(5 * now, 30)


@rule("length", steps=10, slow=True)
def length_collapse(history: History) -> Iterator[Finding]:
    """Responses of 30 tokens or more have shrunk to a fifth, with no gain in accuracy, or to under
    12 tokens. The second is only `info` if accuracy is at 90%."""
    lengths = history["length"]
    fall = trend(lengths, _has_collapsed, bool(history.open))
    # In a sparse log, the collapse can be over by the second row. No trend test sees that.
    first, last = lengths[:1], lengths[-10:]
    if not fall and len(lengths) > 10 and max(last.values) < 12:
        fall = Trend(first, last, first.last, last.median, lengths.began(first.last / 2, -1))
        fall = fall if _has_collapsed(fall.was, fall.now) else None
    if not fall or not history.learns_from_rewards:
        return
    if fall.now < 12 or (history["success"] and not pays_off(history, fall)):
        yield Finding(
            "info" if is_solved(history) else "warning",
            f"Responses have shrunk from {fall.was:.0f} to {fall.now:.0f} tokens.",
            "A short response earns as much as a reasoned one, or more, so the model has stopped "
            "reasoning.",
            "Read a few with `glassloop show`. Check what reward.name pays for an empty or a bare "
            "answer, and weaken any length penalty. Raise objective.kl_coef.",
            with_success(history, fall),
            began=fall.began,
        )
