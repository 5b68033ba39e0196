"""The signals that rules read, and their keys in glassloop's, verl's, slime's and TRL's logs."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from glassloop.metrics.diagnosis.series import Origin
from glassloop.metrics.logbook import MetricsRow

_REWARD = "reward/raw_reward rollout/raw_reward critic/score/mean critic/rewards/mean reward"
_MISMATCH = "train_inference_mismatch/"
# A signal is the first of its keys that a row has. TRL's may have "train/" in front.
SIGNALS = {
    name: keys.split()
    for name, keys in {
        # Dynamic sampling selects the trained groups, so progress shows only over all samples.
        "reward": f"rollout/sampled_raw_reward {_REWARD}",
        "success": f"rollout/sampled_raw_reward reward/accuracy {_REWARD}",
        "signal": "reward/advantage_group_frac reward/signal_group_frac",
        "all_wrong": "reward/all_incorrect_group_frac",
        "all_right": "reward/all_correct_group_frac",
        "unparsed": "reward/incorrect_format",
        "errors": "reward/errors",
        "timeouts": "reward/timeouts",
        "unjudged": "reward/unjudged",
        "env_failed": "response_stats/env_failed_frac",
        "advantage": "critic/advantages/mean",
        "policy_weight": "optimization/policy_weight",
        "distilled": "optimization/distill_loss",
        "epoch": "training/epoch epoch",
        "entropy": "optimization/entropy actor/entropy actor/entropy_loss entropy entropy_loss",
        "grad_norm": "optimization/grad_norm actor/grad_norm grad_norm",
        "loss": "optimization/loss actor/pg_loss loss",
        "nonfinite": "optimization/nonfinite_updates",
        "skipped": "optimization/skipped_updates",
        "update_kl": "policy_shift/update_kl update_kl actor/ppo_kl ppo_kl",
        "logprob_gap": f"{_MISMATCH}fresh_logprob_abs_diff "
        f"{_MISMATCH}train_rollout_logprob_abs_diff train_rollout_logprob_abs_diff "
        "sampling/sampling_logp_difference/mean",
        "fresh_gap": f"{_MISMATCH}fresh_logprob_abs_diff",
        "rounding_noise": f"{_MISMATCH}rounding_noise",
        "survival": "optimization/update_survival",
        "prob_gap": "training/rollout_probs_diff_mean",
        "mismatch_kl": "rollout_corr/kl",
        "mismatch_k3": "rollout_corr/k3_kl",
        "effective_size": "rollout_corr/rollout_is_eff_sample_size",
        "weight": "rollout_corr/rollout_is_mean tis",
        "carried": "rollout/stale_token_frac",
        "truncated": "response_stats/truncated_frac rollout/truncated_ratio rollout/truncated "
        "response_length/clip_ratio completions/clipped_ratio",
        "right_truncated": "response_stats/correct/truncated_frac",
        "repeats": "response_stats/repetition_frac rollout/repetition_frac",
        "loops": "response_stats/loop_frac",
        "length": "response_stats/response_len rollout/response_len/mean rollout/response_lengths "
        "response_length/mean completions/mean_length",
        "longest": "rollout/response_len/max response_length/max completions/max_length",
        "right_length": "response_stats/correct/response_len",
        "wrong_length": "response_stats/incorrect/response_len",
        "step_s": "timing_s/step perf/time_per_step perf/step_time",
        "gen_s": "timing_s/gen perf/rollout_time",
        "update_s": "timing_s/update_actor",
        "old_s": "timing_s/old_log_prob",
        "usual_s": "timing_s/agent_loop/generate_sequences/mean",
        "usual_tool_s": "timing_s/agent_loop/tool_calls/mean",
        "slowest_s": "timing_s/agent_loop/slowest/generate_sequences "
        "timing_s/agent_loop/generate_sequences/max",
        "slowest_tool_s": "timing_s/agent_loop/slowest/tool_calls",
        "slowest_length": "timing_s/agent_loop/slowest/response_length response_length/max",
        "fullest_rank": "global_seqlen/balanced_max global_seqlen/max",
        "emptiest_rank": "global_seqlen/balanced_min global_seqlen/min",
        "mean_rank": "global_seqlen/mean",
        "divergence": "gkd/loss",
        "teacher_gap": "gkd/teacher_student_gap",
        "overlap": "gkd/topk_overlap",
        "top_k": "gkd/top_k",
        "top_mass": "gkd/teacher_topk_mass",
        "hinted": "self_distillation/reprompt_sample_fraction",
        "solved_groups": "self_distillation/success_group_fraction",
    }.items()
}
OF_GROUPS = ("signal", "hinted")  # Each group is one trial of these.
COUNTS = ("errors", "timeouts", "unjudged")  # These are read as shares of the samples.
ASSUMED_GROUPS, ASSUMED_GROUP_SIZE, ASSUMED_HELD_OUT = 16, 8, 200

_CATEGORY = re.compile(r"reward/([^/]+)/accuracy")
_HELD_OUT = re.compile(r"val-(core|aux)/(.+)/(acc|reward)/mean@\d+")
_OTHERS_HELD_OUT = re.compile(r"val/test_score/.+|eval[_/]reward|eval/[^/]+")
_NO_SCORE = re.compile(  # TRL's and slime's other keys under eval/
    r"eval/(.*(loss|runtime|_per_second|_ratio|_std|_tokens|_time|pass@\d+)|step|epoch|kl|entropy)"
)


class Reading(NamedTuple):
    key: str  # the logged key that it comes from
    value: float
    origin: Origin = "logged"


def read_signals(
    row: MetricsRow, batch: tuple[int, int] | None
) -> Iterator[tuple[str, Reading, float]]:
    """Each signal's name, reading and trials. `batch` is the number of groups and their size."""
    groups, samples = _batch(row, batch)
    # A group's samples are far from independent, so it counts as two trials at most.
    trials = min(samples, 2 * groups)
    found = {}
    for name, keys in SIGNALS.items():
        if key := next((k for key in keys for k in (key, f"train/{key}") if k in row), None):
            found[name] = Reading(key, row[key] / (samples if name in COUNTS else 1))
    if "carried" in found and "fresh_gap" not in found:
        found.pop("logprob_gap", None)  # A step with no fresh token says nothing about the engine.
    if "signal" not in found and (signal := _signal_share(row, found, batch)):
        found["signal"] = signal
    if "hinted" not in found and (empty := "self_distillation/empty_target_batch") in row:
        found["hinted"] = Reading(empty, 1 - row[empty], "complement")
    for name, reading in found.items():
        yield name, reading, groups if name in OF_GROUPS else trials
    for key in row:
        if key.endswith("/accuracy") and (match := _CATEGORY.fullmatch(key)):
            share = row.get(f"reward/{match[1]}/count_frac", 0) or 0.25
            yield f"category:{match[1]}", Reading(key, row[key]), share * trials
        elif key.startswith(("val", "eval")):
            yield from _held_out(row, key)


def _batch(row: MetricsRow, given: tuple[int, int] | None) -> tuple[float, float]:
    if given:
        return given[0], given[0] * given[1]
    samples = row.get("rollout/num_samples", 0)
    each = row.get("prompt_length/mean", 0) + row.get("response_length/mean", 0)
    if each and not samples:
        samples = row.get("perf/total_num_tokens", 0) / each
    samples = samples if 1 <= samples < 1e9 else ASSUMED_GROUPS * ASSUMED_GROUP_SIZE
    groups = row.get("rollout/num_groups", 0)
    return groups if 1 <= groups <= samples else max(1, samples / ASSUMED_GROUP_SIZE), samples


def _signal_share(
    row: MetricsRow, found: Mapping[str, Reading], batch: tuple[int, int] | None
) -> Reading | None:
    """Infer the share of groups whose rewards differ from what other trainers log."""
    for key in ("frac_reward_zero_std", "train/frac_reward_zero_std"):
        if key in row:
            return Reading(key, 1 - row[key], "complement")
    if "all_wrong" in found and "all_right" in found:
        wrong, right = found["all_wrong"], found["all_right"]
        return Reading(wrong.key, 1 - wrong.value - right.value, "derived")
    no_advantage = row.get("critic/advantages/max") == 0 == row.get("critic/advantages/min")
    if no_advantage and "reward" in found:  # An off-policy step has neither.
        return Reading("critic/advantages/max", 0, "derived")
    flat = {key: n for key, n in row.items() if key.startswith("rollout/zero_std/count_")}
    if flat and batch:
        share = max(0, 1 - sum(flat.values()) / batch[0])
        return Reading("rollout/zero_std/count_*", share, "derived")
    levels = {key.rpartition("_")[2] for key in flat}
    levels |= {str(row[key]) for key in ("critic/score/min", "critic/score/max") if key in row}
    if levels and levels <= {"0", "1", "0.0", "1.0"} and "reward" in found:
        # Each such group holds a sample of the rarer outcome, and few groups have over 16 samples.
        (key, mean, _), size = found["reward"], batch[1] if batch else 16
        return Reading(key, max(0, min(1, size * min(mean, 1 - mean))), "upper_bound")
    return None


def _held_out(row: MetricsRow, key: str) -> Iterator[tuple[str, Reading, float]]:
    if match := _HELD_OUT.fullmatch(key):
        section, subset, variable = match.groups()
        trials = max(1, row.get(f"val-aux/{subset}/prompts", ASSUMED_HELD_OUT))
        if section == "core":
            yield f"held_out:{subset}", Reading(key, row[key]), trials
        elif variable == "acc":
            yield f"held_out_category:{subset}", Reading(key, row[key]), trials
    elif _OTHERS_HELD_OUT.fullmatch(key) and not _NO_SCORE.fullmatch(key):
        yield f"held_out:{key.rpartition('/')[2]}", Reading(key, row[key]), ASSUMED_HELD_OUT
