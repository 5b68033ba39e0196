"""Where devices wait for each other."""

from bisect import bisect_left
from collections.abc import Iterator
from statistics import fmean

from glassloop.metrics.diagnosis.finding import Finding, Severity, recent, rule
from glassloop.metrics.diagnosis.history import History

_CARRY = "Set rollout.carry_over=true. End loops early with rollout.loop_tokens. Lower "
_CARRY += "rollout.max_new_tokens, if so long a response is seldom right."
# The cause and the advice, by the side that holds the run up.
_WAITS = {
    "servers": (
        "The servers sample more slowly than the trainer trains.",
        "Move devices from the trainer to the servers. If their caches have room, raise "
        "rollout.concurrency.",
    ),
    "trainer": (
        "The trainer trains more slowly than the servers sample.",
        "Move devices from the servers to the trainer. To train faster, raise "
        "train.micro_batch_tokens if memory allows.",
    ),
    "both": (
        "Too few groups may start ahead, so both sides wait for each other, or for slow responses, "
        "tools or rewards.",
        "Raise rollout.max_staleness, and rollout.spare_prompts if it is set. To stay on-policy, "
        "remove rollout.servers, so that every device does both jobs. Give any slow tool or reward "
        "a time limit.",
    ),
}


def _at(history: History, name: str, step: int) -> float:
    series = history[name]
    at = bisect_left(series.steps, step)
    return series.values[at] if series.steps[at : at + 1] == [step] else 0.0


@rule("slowest_s usual_s step_s", "longest length", slow=True)
def straggler(history: History) -> Iterator[Finding]:
    """In 40% of the last 20 steps, one response took five times the mean, and 30% of the step was
    spent waiting for it. In a log without such timings, one response is ten times the mean length;
    that is only `info`, unless generation is known to take half the step."""
    if history.has("carried"):  # With partial rollouts, a slow response holds nothing up.
        return
    timed = all(map(history.has, ("slowest_s", "usual_s", "step_s")))

    def held_up(step: int) -> bool:
        if not timed:
            return _at(history, "longest", step) >= 10 * _at(history, "length", step) > 0
        slowest = _at(history, "slowest_s", step) + _at(history, "slowest_tool_s", step)
        usual = _at(history, "usual_s", step) + _at(history, "usual_tool_s", step)
        return slowest >= 5 * usual and slowest - usual >= 0.3 * _at(history, "step_s", step) > 0

    steps = history["slowest_s" if timed else "longest"].steps[-20:]
    slow = list(filter(held_up, steps))
    if len(slow) < max(history.lasting(3), len(steps) * (0.2 if history.open else 0.4)):
        return

    def at(name: str) -> float:
        return _at(history, name, slow[-1])

    def evidence_of(*names: str) -> dict[str, float]:
        return {history[name].key: at(name) for name in names if history[name]}

    cause = "A step waits for its longest response, while the devices have next to nothing to do."
    if not timed:
        costly = at("gen_s") >= at("step_s") / 2 > 0
        summary = (
            f"One response has {at('longest'):.0f} tokens, where the mean is {at('length'):.0f}."
        )
        evidence = evidence_of("longest", "length", "gen_s", "step_s")
        severity: Severity = "warning" if costly else "info"
        yield Finding(severity, summary, cause, _CARRY, evidence, "length", began=slow[0])
        return
    own, tools = at("slowest_s"), at("slowest_tool_s")
    length = f"{at('slowest_length'):.0f}-token " * history.has("slowest_length")
    summary = (
        f"One {length}response takes {_seconds(own + tools)} of a "
        f"{_seconds(at('step_s'))} step, where the mean is "
        f"{_seconds(at('usual_s') + at('usual_tool_s'))}."
    )
    evidence = evidence_of("slowest_s", "slowest_length", "usual_s", "step_s")
    if tools > own:
        cause = "A step waits for one episode's slow tool or environment."
        advice = "Give the tool a time limit. Lower rollout.env_timeout_s or sandbox.timeout_s. "
        advice += "Set rollout.carry_over=true."
        evidence = evidence_of("slowest_tool_s") | evidence
        yield Finding("warning", summary, cause, advice, evidence, "tools", began=slow[0])
    else:
        yield Finding("warning", summary, cause, _CARRY, evidence, "length", began=slow[0])


@rule("fullest_rank mean_rank")
def imbalance(history: History) -> Iterator[Finding]:
    """Over the last three to five steps, the busiest rank trained on 25% more tokens than the
    average rank. It is only `info` if that costs under 5% of a step."""
    fullest, mean = history["fullest_rank"][-5:], history["mean_rank"][-5:]
    pairs = zip(fullest.values, mean.values, strict=False)
    ratios = [most / usual for most, usual in pairs if usual]
    if len(ratios) < history.lasting(3) or (ratio := fmean(ratios)) < 1.25:
        return
    summary = f"The fullest rank trains on {ratio:.2f} times the mean's tokens"
    lost = None
    if history["update_s"] and history["step_s"] and history["step_s"][-5:].mean > 0:
        passes = sum(recent(history, "update_s", "old_s", steps=5).values())
        lost = passes * (1 - 1 / ratio) / history["step_s"][-5:].mean
        summary += f", which costs about {lost:.0%} of a step"
    yield Finding(
        "info" if lost is not None and lost < 0.05 else "warning",
        f"{summary}.",
        "A few long samples or groups cannot be split, so the other ranks wait for theirs.",
        "Raise rollout.prompts_per_step, so that there is more to share out. Lower "
        "train.micro_batch_tokens. Lower rollout.max_new_tokens or data.max_prompt_tokens.",
        recent(history, "fullest_rank", "mean_rank", "emptiest_rank", steps=5),
        began=fullest.steps[0],
    )


@rule("reward_s step_s", "advantage_s step_s")
def slow_reward(history: History) -> Iterator[Finding]:
    """Over the last 5 to 10 steps, waiting for the reward usually took 30% of a step, and a second
    or more. verl can also count that time as `timing_s/adv`."""
    phases = filter(None, (history["reward_s"], history["advantage_s"]))
    grading, whole = max(phases, key=lambda phase: phase[-10:].median), history["step_s"][-10:]
    seen, share = grading[-10:], 0.2 if history.open else 0.3
    if len(seen) >= history.lasting(5) and seen.median >= max(share * whole.median, 1):
        yield Finding(
            "warning",
            f"The reward takes {_seconds(seen.median)} of a {_seconds(whole.median)} step.",
            "The devices wait while responses are graded, one after another or by a slow judge.",
            "Make reward.name grade many responses at once, and cache what it can. Raise "
            "reward.workers.",
            {seen.key: seen.median, whole.key: whole.median},
            began=grading.began(seen.median / 2),
        )


@rule("trainer_wait server_wait")
def device_split(history: History) -> Iterator[Finding]:
    """With rollout servers, one side usually waited for 30% of the last 5 to 10 steps. If only the
    trainer waits, the servers need more of the devices, and the other way round. If each waits for
    20% or more, they take turns, which is only `info` in a run that is exactly on-policy."""
    trainer, servers = history["trainer_wait"][-10:], history["server_wait"][-10:]
    enough = min(len(trainer), len(servers)) >= history.lasting(5)
    if not enough or max(trainer.median, servers.median) < (0.2 if history.open else 0.3):
        return
    summary = (
        f"The trainer waits {trainer.median:.0%} of the time, and the servers {servers.median:.0%}."
    )
    kind = "servers" if trainer.median > servers.median else "trainer"
    kind = "both" if min(trainer.median, servers.median) >= 0.2 else kind
    on_policy = kind == "both" and not any(history["staleness"][-10:].values)
    evidence = {trainer.key: trainer.median, servers.key: servers.median}
    severity: Severity = "info" if on_policy else "warning"
    yield Finding(severity, summary, *_WAITS[kind], evidence, kind, began=trainer.steps[0])


def _seconds(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
