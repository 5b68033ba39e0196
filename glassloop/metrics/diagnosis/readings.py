"""Reads one row's signals, and infers those that its trainer does not log."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from glassloop.metrics.diagnosis.series import Origin
from glassloop.metrics.diagnosis.signals import meanings
from glassloop.metrics.logbook import MetricsRow

OF_GROUPS = ("signal", "hinted")  # Each group is one trial of these.
COUNTS = ("errors", "timeouts", "unjudged")  # These are read as shares of the samples.
# A log that does not record its sizes may be of the smallest batch, so it needs more steps.
ASSUMED_GROUPS, ASSUMED_GROUP_SIZE, ASSUMED_HELD_OUT = 2, 8, 100
SUMMARY_GROUPS = 16  # A summary has no more steps to give.
_SETTINGS = {  # as verl, TRL, ms-swift and slime name them
    "groups": "data.train_batch_size rollout_batch_size",
    "group_size": "actor_rollout_ref.rollout.n num_generations n_samples_per_prompt",
    "limit": "data.max_response_length max_completion_length rollout_max_response_len",
}
_CORRECTNESS = re.compile(r"accura|correct|exact_match|(^|[^a-z])(acc|em)($|[^a-z])", re.IGNORECASE)
Batch = tuple[int, int]  # the number of groups in a step, and their size


class Reading(NamedTuple):
    key: str  # the logged key that it comes from
    value: float
    origin: Origin = "logged"


def setting(settings: Mapping[str, Any], name: str) -> float:
    """The value of one of `_SETTINGS` in another trainer's log, or 0 if it is not recorded."""
    values = (settings.get(key) for key in _SETTINGS[name].split())
    return next((n for n in values if type(n) in (int, float) and n and 1 <= n < 1e9), 0)


def read_signals(
    row: MetricsRow, batch: Batch | None, settings: Mapping[str, Any], summary: bool, steps: int
) -> Iterator[tuple[str, Reading, float]]:
    """Each signal's name and reading, and the number of independent trials behind it. The row
    comes this many `steps` after the last reward."""
    ranked = sorted((rank, name, key) for key in row for name, rank in meanings(key))
    found = {name: Reading(key, row[key]) for _, name, key in reversed(ranked)}
    groups, samples = _sizes(found, batch, settings, summary)
    # TRL and ms-swift, which have these keys, log the mean since their last row.
    if found.keys() & {"spread", "no_spread"} and not summary:
        groups, samples = (size * min(max(steps, 1), 20) for size in (groups, samples))
    for name in found.keys() & COUNTS:
        found[name] = Reading(found[name].key, found[name].value / samples)
    if "carried" in found:  # The gap on older tokens says nothing about the engine.
        found.pop("logprob_gap", None)
        if gaps := [found[name] for name in ("fresh_gap", "sync_gap") if name in found]:
            found["logprob_gap"] = max(gaps, key=lambda gap: gap.value)
    inferred = {
        "accuracy": _correctness(found),
        "signal": _signal_share(row, found, batch),
        "hinted": _complement(found.get("unhinted")),
        "gradient": norm if (norm := found.get("grad_norm")) and norm.value > 0 else None,
    }
    found = {name: reading for name, reading in inferred.items() if reading} | found
    # With refills, the accuracy is that of the chosen groups alone.
    chosen = "rollout/sampled_raw_reward" in row
    if success := found.get("accuracy" if "accuracy" in found and not chosen else "reward"):
        found["success"] = success
    # A group's samples are far from independent, so it counts as two trials at most.
    trials = min(samples, 2 * groups)
    for name, reading in found.items():
        family, _, subject = name.partition(":")
        if family == "category":
            yield name, reading, (row.get(f"reward/{subject}/count_frac") or 0.25) * trials
        elif family.startswith("held_out"):
            yield name, reading, max(1, row.get(f"val-aux/{subject}/prompts", ASSUMED_HELD_OUT))
        else:
            yield name, reading, groups if name in OF_GROUPS else trials


def _sizes(
    found: Mapping[str, Reading], given: Batch | None, settings: Mapping[str, Any], summary: bool
) -> tuple[float, float]:
    """The numbers of groups and of samples in this step."""
    if given:
        return given[0], given[0] * given[1]

    def logged(name: str) -> float:
        return found[name].value if name in found and 1 <= found[name].value < 1e12 else 0

    size = logged("group_size") or setting(settings, "group_size") or ASSUMED_GROUP_SIZE
    each = logged("prompt_length") + logged("length")
    assumed = setting(settings, "groups") or (SUMMARY_GROUPS if summary else ASSUMED_GROUPS)
    samples = max(1, logged("samples") or (each and logged("tokens") / each) or assumed * size)
    return min(logged("groups"), samples) or max(1, samples / size), samples


def _complement(reading: Reading | None) -> Reading | None:
    return reading and Reading(reading.key, 1 - reading.value, "complement")


def _correctness(found: Mapping[str, Reading]) -> Reading | None:
    """The part of a mixed reward whose name says that it grades the answer."""
    parts = sorted(name for name in found if name.startswith("part:") and "format" not in name)
    return next((found[name] for name in parts if _CORRECTNESS.search(name)), None)


def _signal_share(
    row: MetricsRow, found: Mapping[str, Reading], batch: Batch | None
) -> Reading | None:
    """Infer the share of groups whose rewards differ from what other trainers log."""
    if "no_spread" in found:
        return _complement(found["no_spread"])
    if "all_wrong" in found and "all_right" in found:
        wrong, right = found["all_wrong"], found["all_right"]
        return Reading(wrong.key, 1 - wrong.value - right.value, "derived")
    if "spread" in found:
        return Reading(found["spread"].key, float(found["spread"].value > 0), "upper_bound")
    if "reward" not in found or "value_loss" in found:  # With a critic, equal rewards still teach.
        return None
    if "lowest" in found and "highest" in found and found["lowest"].value == found["highest"].value:
        return Reading(found["highest"].key, 0, "upper_bound")
    # A group whose rewards differ has a sample with a positive advantage.
    if (best := found.get("highest_advantage")) and best.value == 0:
        return Reading(best.key, 0, "upper_bound")
    flat = {key: n for key, n in row.items() if key.startswith("rollout/zero_std/count_")}
    if flat and batch:
        share = max(0, 1 - sum(flat.values()) / batch[0])
        return Reading("rollout/zero_std/count_*", share, "derived")
    levels = {key.rpartition("_")[2] for key in flat}
    levels |= {str(found[name].value) for name in ("lowest", "highest") if name in found}
    if levels and levels <= {"0", "1", "0.0", "1.0"}:
        # Each such group holds a sample of the rarer outcome, and few groups have over 16 samples.
        (key, mean, _), size = found["reward"], batch[1] if batch else 16
        return Reading(key, max(0, min(1, size * min(mean, 1 - mean))), "upper_bound")
    return best and Reading(best.key, 1, "upper_bound")
