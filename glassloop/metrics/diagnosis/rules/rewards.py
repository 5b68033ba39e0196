"""Whether the rewards give anything to learn from."""

import re
from collections.abc import Iterator

from glassloop.metrics.diagnosis.finding import PER_SAMPLE, Finding, Severity, recent, rule
from glassloop.metrics.diagnosis.history import History
from glassloop.metrics.diagnosis.progress import is_solved
from glassloop.metrics.diagnosis.readings import COUNTS
from glassloop.metrics.diagnosis.series import Series

_CAUSES = {
    "unparsed": (
        "The reward finds no answer in most responses, so all score alike.",
        "Read a few responses with `glassloop show`. Ask for the format in data.system, or change "
        "reward.name. Raise rollout.max_new_tokens if they are cut short.",
    ),
    "too_hard": (
        "The task is too hard: nearly every sample fails. Or the reward cannot read the answers.",
        "Read a few responses with `glassloop show`. Add easier rows to data.train, or raise "
        "rollout.samples_per_prompt. Set rollout.max_refills to replace the failed groups.",
    ),
    "too_easy": (
        "The task is too easy: nearly every sample succeeds.",
        "Put harder rows in data.train. Set rollout.max_refills to replace the solved groups.",
    ),
    "learnt": (
        "The model has learnt these rows.",
        "Lower train.steps, or go on with harder rows in data.train.",
    ),
    "lost": (
        "Samples fail, unlike at first: the policy is damaged, or the later rows are harder.",
        "Deal with the earlier findings, or lower train.lr, and resume from before the fall.",
    ),
    "plateau": (
        "Every sample earns the most that any has. The model has learnt these rows, or all of the "
        "reward that it can find.",
        "Read a few responses with `glassloop show`. If they are right, lower train.steps or put "
        "harder rows in data.train. If not, check reward.name.",
    ),
    "alike": (
        "A group's samples all earn the same: they are alike, or the reward ignores them.",
        "Raise rollout.temperature or rollout.samples_per_prompt, and check reward.name.",
    ),
}


def scarce(history: History, share: Series) -> Series | None:
    """The last steps, if the share is at most 10% in them and significantly below a third."""
    if len(share) < history.lasting(5):
        return None
    windows = share.holding(48), share.holding(200)
    if windows[0].mean > (0.2 if history.open else 0.1):
        return None
    sure = (seen for seen in windows if seen.mean <= 0.1 and history.rules_out(seen, 1 / 3))
    return next(sure, windows[0] if history.open else None)


def is_dead(share: Series) -> bool:
    """Whether the share has been under 1% for 20 steps and 100 groups."""
    seen = max(share[-20:], share.holding(100), key=len)
    return len(seen) >= 20 and sum(seen.trials) >= 100 and seen.mean < 0.01


@rule("signal")
def no_signal(history: History) -> Iterator[Finding]:
    """At most 10% of the groups in the last five or more steps have an advantage, so few give a
    gradient. It is critical if under 1% have had one for 20 steps and 100 groups. The finding names
    the cause: a task that is too hard or too easy, answers that the reward cannot parse, a damaged
    policy, a reward that has risen as far as it goes (never critical), or a task that has been
    learnt (only `info`)."""
    share = history["signal"]
    if (
        not history.learns_from_rewards
        or _is_alone(history)
        or not (seen := scarce(history, share))
    ):
        return
    kind, steps = _why(history, len(seen)), len(seen)
    is_sure = is_dead(share) and kind != "plateau"
    severity: Severity = "info" if kind == "learnt" else "critical" if is_sure else "warning"
    bound = "At most " if seen.origin == "upper_bound" and seen.mean else ""
    summary = f"{bound}{seen.mean:.0%} of the groups give a gradient."
    names = "reward", "all_wrong", "all_right", "unparsed", "truncated"
    label = seen.key if seen.origin == "logged" else "groups with a signal"
    evidence = {label: seen.mean} | recent(history, *names, steps=steps)
    sources = recent(history, "no_spread", "spread", "highest", "highest_advantage", steps=steps)
    evidence |= {key: mean for key, mean in sources.items() if key == seen.key}
    yield Finding(severity, summary, *_CAUSES[kind], evidence, kind, began=share.began(0.2, -1))


def _why(history: History, steps: int) -> str:
    def mean(name: str) -> float | None:
        return history[name][-steps:].mean if history[name] else None

    right, wrong, success = mean("all_right"), mean("all_wrong"), mean("success")
    if right is None or wrong is None:
        right = float(is_solved(history, 0.8, steps))
        # Failure earns about 0, or else the lowest of the negative rewards.
        least, most = _range(history["success"])
        bar = 0.1 if least >= 0 else least + (most - least) / 10
        wrong = float(success is not None and success <= bar)
    first = history["signal"][:1]
    had_signal = history["signal"][:5].mean > 0.25 or (first.last > 0.5 and first.trials[0] >= 8)
    if right >= 0.8:
        return "learnt" if had_signal else "too_easy"
    if wrong >= 0.8 and had_signal:
        return "lost"
    if wrong >= 0.8:
        return "unparsed" if (mean("unparsed") or 0) >= 0.5 else "too_hard"
    reward, (least, most) = mean("reward"), _range(history["reward"])
    has_peaked = reward is not None and reward > most - (most - least) / 10
    return "plateau" if had_signal and has_peaked else "alike"


def _range(series: Series) -> tuple[float, float]:
    values = series.values[:5] + series.values[-500:]
    return min(values, default=0), max(values, default=0)


def _is_alone(history: History) -> bool:
    """Whether each prompt has one sample, and nothing else gives its reward a baseline."""
    if history.has("value_loss"):
        return False
    if history["samples"] and history["groups"]:
        alone = history.latest("samples") == history.latest("groups")
        return alone and not any(history["signal"][-5:].values)
    # verl gives a lone sample its reward as its advantage. In groups, some advantages are negative.
    names = "highest", "highest_advantage", "lowest", "lowest_advantage"
    high, most, low, least = (history[name][-10:].values for name in names)
    if len({len(high), len(most), len(low), len(least)}) > 1 or not high:
        return history.setting("group_size") == 1
    same = all(abs(a - b) < 2e-3 for a, b in zip(high + low, most + least, strict=True))
    return same and sum(a != b for a, b in zip(high, low, strict=True)) >= history.lasting(5)


@rule("reward")
def group_of_one(history: History) -> Iterator[Finding]:
    """Each prompt has a single sample and there is no critic, so a reward has nothing to be
    compared with. In verl's logs, this shows as advantages that equal the rewards."""
    if history.learns_from_rewards and _is_alone(history):
        yield Finding(
            "warning",
            "Each prompt has one sample, so no reward is compared with another.",
            "GRPO's baseline is the mean of a group. A group of one has no advantage, or has its "
            "plain reward as one, so that a poor response is not pushed below a better one.",
            "Raise rollout.samples_per_prompt to 4 or more.",
            recent(
                history, "samples", "groups", "highest", "highest_advantage", "lowest_advantage"
            ),
            began=history["reward"].steps[0],
        )


# Parts with such names are 0 when all is well.
_PENALTY = re.compile("penal|punish|overlong|repetit|hack|toxic", re.IGNORECASE)


@rule("part", steps=20, provisional=True, slow=True)
def dead_reward(history: History) -> Iterator[Finding]:
    """One part of the reward has been 0 in 95% of the steps, and in the last 10, over a span of 20
    steps or more. Or it was earned at first, and has been 0 for the last half of the run and 50
    steps. A part whose name calls it a penalty is exempt."""
    for name, part in history.family("part").items():
        values = part.values[-2000:]
        if len(values) < 10 or part.steps[-1] - part.steps[0] < 19 or _PENALTY.search(name):
            continue
        if sum(map(bool, values[-10:])) > bool(history.open):
            continue
        half = values[-max(len(values) // 2, 50) :]
        never = values.count(0) >= 0.95 * len(values)
        if never or (len(half) >= 50 and half.count(0) >= 0.98 * len(half)):
            yield Finding(
                "warning",
                f"The reward {name} has been 0 in {values.count(0)} of {len(values)} logged steps.",
                "No response earns it, so it teaches nothing. Its pattern may be one that the "
                "prompt never asks for, or that no response can match.",
                "Try that function of reward.name on a response that should earn it. Show the "
                "format in data.system, or give partial credit.",
                {part.key: part[-20:].mean},
                subject=name,
                began=part.steps[0] if never else part.began(1e-12, -1),
            )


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
        "Make reward.name faster. Raise reward.timeout_s. If the model can cause it, set "
        "reward.failure_reward.",
    ),
    "env_failed": (
        0.01,
        "The environment failed",
        "It raises or hangs on what the model writes.",
        "Read the trajectories' error column. Correct rollout.env or rollout.agent, or raise "
        "rollout.env_timeout_s.",
    ),
    "unjudged": (
        0.5,
        "The reward returned None",
        "It does not fit these rows, or their gold answers.",
        "Check reward.name against a few rows. Check reward.by_source and data.answer_key.",
    ),
}


@rule("errors", "timeouts", "env_failed", "unjudged")
def reward_errors(history: History) -> Iterator[Finding]:
    """The reward or the environment failed on over 1% of the last 5 steps' samples, either in two
    of those steps or on 10% of the samples. Or the reward returned None for over half of them. It
    is critical if half of the samples fail, or 95% get None, in each of three steps."""
    for kind, (limit, what, cause, advice) in _FAILURES.items():
        seen = history[kind][-5:]
        if not seen or seen.mean <= limit:
            continue
        if seen.mean >= 0.1 or sum(value > 0 for value in seen.values) >= history.lasting(2):
            lasts = len(seen) >= 3 and min(seen.values[-3:]) >= max(0.5, 1.9 * limit)
            severity: Severity = "critical" if lasts else "warning"
            summary = f"{what} on {seen.mean:.0%} of the samples."
            evidence = {seen.key + PER_SAMPLE if kind in COUNTS else seen.key: seen.mean}
            yield Finding(severity, summary, cause, advice, evidence, kind, began=seen.began(0))
