"""Where devices wait for each other."""

from collections.abc import Iterator
from statistics import fmean

from glassloop.metrics.diagnosis.finding import Finding, recent, rule
from glassloop.metrics.diagnosis.history import History

_CARRY = "Set rollout.carry_over=true or rollout.loop_tokens, or lower rollout.max_new_tokens."


def _at(history: History, name: str, step: int) -> float:
    series = history[name][-8:]
    return dict(zip(series.steps, series.values, strict=True)).get(step, 0.0)


@rule("slowest_s usual_s step_s", "longest length")
def straggler(history: History) -> Iterator[Finding]:
    """In two of the last 5 steps, one response took five times the mean, and 30% of the step was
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

    slow = list(filter(held_up, history["slowest_s" if timed else "longest"].steps[-5:]))
    if len(slow) < history.lasting(2) or slow[-1] != history.step:
        return
    cause = "A step waits for its longest response, while the devices have next to nothing to do."
    if not timed:
        costly = history.latest("gen_s") >= history.latest("step_s") / 2 > 0
        summary = (
            f"One response has {history.latest('longest'):.0f} tokens, where the mean is "
            f"{history.latest('length'):.0f}."
        )
        evidence = recent(history, "longest", "length", "gen_s", "step_s")
        yield Finding("warning" if costly else "info", summary, cause, _CARRY, evidence, "length")
        return
    own, tools = history.latest("slowest_s"), history.latest("slowest_tool_s")
    length = f"{history.latest('slowest_length'):.0f}-token " * history.has("slowest_length")
    summary = (
        f"One {length}response takes {_seconds(own + tools)} of a "
        f"{_seconds(history.latest('step_s'))} step, where the mean is "
        f"{_seconds(history.latest('usual_s') + history.latest('usual_tool_s'))}."
    )
    evidence = recent(history, "slowest_s", "slowest_length", "usual_s", "step_s")
    if tools > own:
        cause = "A step waits for one episode's slow tool or environment."
        advice = "Lower rollout.env_timeout_s or sandbox.timeout_s, or set rollout.carry_over=true."
        evidence = recent(history, "slowest_tool_s") | evidence
        yield Finding("warning", summary, cause, advice, evidence, "tools")
    else:
        yield Finding("warning", summary, cause, _CARRY, evidence, "length")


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
    if history["update_s"] and history.latest("step_s"):
        passes = sum(recent(history, "update_s", "old_s", steps=5).values())
        lost = passes * (1 - 1 / ratio) / history["step_s"][-5:].mean
        summary += f", which costs about {lost:.0%} of a step"
    yield Finding(
        "info" if lost is not None and lost < 0.05 else "warning",
        f"{summary}.",
        "A few long samples or groups cannot be split, so the other ranks wait for theirs.",
        "Raise rollout.prompts_per_step or lower train.micro_batch_tokens, so that there is more "
        "to share out; or lower rollout.max_new_tokens or data.max_prompt_tokens.",
        recent(history, "fullest_rank", "mean_rank", "emptiest_rank", steps=5),
    )


def _seconds(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
