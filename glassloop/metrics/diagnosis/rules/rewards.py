"""Whether the rewards give anything to learn from."""

from collections.abc import Iterator

from glassloop.metrics.diagnosis.finding import PER_SAMPLE, Finding, Severity, recent, rule
from glassloop.metrics.diagnosis.history import History
from glassloop.metrics.diagnosis.series import Series, chance
from glassloop.metrics.diagnosis.signals import COUNTS

ENOUGH_GROUPS = 48
_CAUSES = {
    "unparsed": (
        "The reward finds no answer in most responses, so all score alike.",
        "Read a few with `glassloop show`. Ask for the format in data.system, change reward.name, "
        "or raise rollout.max_new_tokens if they are cut short.",
    ),
    "too_hard": (
        "The task is too hard: every sample fails. Or the reward cannot read the answers.",
        "Read a few with `glassloop show`. Add easier rows to data.train, or raise "
        "rollout.samples_per_prompt or rollout.max_refills.",
    ),
    "too_easy": (
        "The task is too easy: every sample succeeds.",
        "Put harder rows in data.train, or set rollout.max_refills to replace the solved groups.",
    ),
    "learnt": (
        "The model has learnt these rows.",
        "Lower train.steps, or go on with harder rows in data.train.",
    ),
    "lost": (
        "Every sample fails, unlike at first: the policy is damaged, or the later rows are harder.",
        "Deal with the earlier findings, or lower train.lr, and resume from before the fall.",
    ),
    "alike": (
        "A group's samples all earn the same: they are alike, or the reward ignores them.",
        "Raise rollout.temperature or rollout.samples_per_prompt, and check reward.name.",
    ),
}


def scarce(history: History, share: Series) -> Series | None:
    """The last steps, if the share is at most 10% in them and significantly below a third."""
    seen = share.holding(ENOUGH_GROUPS)
    level = 0.01 + 0.04 * history.summary
    return seen if seen.mean <= 0.1 and chance(seen, 1 / 3) < level else None


@rule("signal")
def no_signal(history: History) -> Iterator[Finding]:
    """At most 10% of the last 48 groups have an advantage, so few give a gradient. It is
    critical if none has. The finding names the cause: a task that is too hard or too easy, answers
    that the reward cannot parse, a damaged policy, or a task that has been learnt (only `info`)."""
    if not history.learns_from_rewards or not (seen := scarce(history, history["signal"])):
        return
    kind, steps = _why(history, len(seen)), len(seen)
    dead = seen.mean == 0 and sum(seen.trials) >= ENOUGH_GROUPS
    severity: Severity = "info" if kind == "learnt" else "critical" if dead else "warning"
    bound = "At most " if seen.origin == "upper_bound" else ""
    summary = f"{bound}{seen.mean:.0%} of the groups give a gradient."
    names = "reward", "all_wrong", "all_right", "unparsed", "truncated"
    label = seen.key if seen.origin == "logged" else "groups with a signal"
    evidence = {label: seen.mean} | recent(history, *names, steps=steps)
    yield Finding(severity, summary, *_CAUSES[kind], evidence, kind)


def _why(history: History, steps: int) -> str:
    def mean(name: str) -> float | None:
        return history[name][-steps:].mean if history[name] else None

    right, wrong, success = mean("all_right"), mean("all_wrong"), mean("success")
    if right is None or wrong is None:
        right, wrong = (0.0, 0.0) if success is None else (success, 1 - success)
    had_signal = history["signal"][:3].mean > 0.25
    if right >= 0.8:
        return "learnt" if had_signal else "too_easy"
    if wrong >= 0.8 and had_signal:
        return "lost"
    if wrong >= 0.8:
        return "unparsed" if (mean("unparsed") or 0) >= 0.5 else "too_hard"
    return "alike"


_FAILURES = {
    "errors": (
        0.01,
        "The reward raised, or returned an invalid result,",
        "It meets responses or rows that it was not written for.",
        "Read the trajectories' error column and correct reward.name. If the model can cause it, "
        "set reward.failure_reward.",
    ),
    "timeouts": (
        0.01,
        "The reward ran out of time",
        "It is slow, or hangs on some responses.",
        "Raise reward.timeout_s. If the model can cause it, set reward.failure_reward.",
    ),
    "env_failed": (
        0.01,
        "The environment failed",
        "It raises or hangs on what the model writes.",
        "Read the trajectories' error column. Correct rollout.env, or raise rollout.env_timeout_s.",
    ),
    "unjudged": (
        0.5,
        "The reward returned None",
        "It does not fit these rows, or their gold answers.",
        "Check reward.name, reward.by_source and data.answer_key.",
    ),
}


@rule("errors", "timeouts", "env_failed", "unjudged")
def reward_errors(history: History) -> Iterator[Finding]:
    """The reward or the environment failed on over 1% of the last 5 steps' samples, either in two
    of those steps or on 10% of the samples. Or the reward returned None for over half of them. It
    is critical once half of the samples fail, or 95% get None."""
    for kind, (limit, what, cause, advice) in _FAILURES.items():
        seen = history[kind][-5:]
        if not seen or seen.mean <= limit:
            continue
        if seen.mean >= 0.1 or sum(value > 0 for value in seen.values) >= history.lasting(2):
            severity: Severity = "critical" if seen.mean >= max(0.5, 1.9 * limit) else "warning"
            summary = f"{what} on {seen.mean:.0%} of the samples."
            evidence = {seen.key + PER_SAMPLE if kind in COUNTS else seen.key: seen.mean}
            yield Finding(severity, summary, cause, advice, evidence, kind)
