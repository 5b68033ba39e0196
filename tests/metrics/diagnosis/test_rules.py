"""The rules, on made-up histories. benchmarks/faults causes the same faults in real runs."""

import json
import math
import random
import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.histories import GAP, changed, findings, healthy

from glassloop.configs.loader import settings
from glassloop.metrics.diagnosis.advice import TRAINERS, advice_for
from glassloop.metrics.diagnosis.doctor import Doctor
from glassloop.metrics.diagnosis.history import History
from glassloop.metrics.diagnosis.rules import RULES
from glassloop.metrics.diagnosis.signals import SIGNALS

SLOWEST = "timing_s/agent_loop/slowest/generate_sequences"
HINTED = "self_distillation/reprompt_sample_fraction"
UNHINTED = "self_distillation/empty_target_batch"
NOISE, SURVIVAL = "train_inference_mismatch/rounding_noise", "optimization/update_survival"
PROB_GAP, KL = "training/rollout_probs_diff_mean", "grpo_loss/kl_divergence_mean"
CUT = "response_stats/truncated_frac"
TAUGHT = {"optimization/distill_loss": 1, "optimization/policy_weight": 0}
RANKS = {"global_seqlen/mean": 100, "global_seqlen/max": 190, "timing_s/update_actor": 5}


def flat(**kwargs):
    return healthy(accuracy=lambda _: 0.5, **kwargs)


def wavy(level):
    return lambda step: level(step) * (1 + 0.03 * math.sin(step))


def from_step(step, before, after):
    return wavy(lambda now: after if now >= step else before)


def in_bfloat16(gap=lambda _: 0.034, noise=lambda _: 0.03):
    """The gaps of a small model, which are beyond the limits that suit a large one."""
    gaps = {GAP: wavy(gap), PROB_GAP: lambda s: gap(s) / 2.8, NOISE: wavy(noise)}
    return changed(flat(), 1, gaps | {"rollout_corr/k3_kl": lambda s: 2 * gap(s) ** 2})


def with_servers(trainer_wait=0.05, server_wait=0.05, kl=0.01, gap=1e-6, age=1.5):
    """No token is from the current weights, so the batch's own gap is large."""
    waits = {"perf/trainer_wait_frac": trainer_wait, "perf/server_wait_frac": server_wait}
    ages = {"rollout/staleness/mean": age, "rollout/stale_token_frac": min(age, 1)}
    gaps = {"train_inference_mismatch/sync_logprob_abs_diff": gap, "rollout_corr/k3_kl": kl}
    return changed(flat(), 1, waits | ages | gaps | {GAP: 0.2})


def without(key, rows):
    return [{name: value for name, value in row.items() if name != key} for row in rows]


def others(rows):
    """As another trainer logs them: with no accuracy, and no count of samples."""
    ours = "reward/accuracy", "rollout/num_samples", "rollout/num_groups"
    return [{key: value for key, value in row.items() if key not in ours} for row in rows]


# The rule, its kind and severity, the step at which the fault starts, and the log.
# fmt: off
FAULTS = [
    ("no_signal", "too_hard", "critical", 1, healthy(accuracy=lambda _: 0)),
    ("no_signal", "too_easy", "critical", 1, healthy(accuracy=lambda _: 1)),
    ("no_signal", "unparsed", "critical", 1,
     changed(healthy(accuracy=lambda _: 0), 1, {"reward/incorrect_format": 0.95})),
    ("no_signal", "lost", "critical", 10,
     changed(flat(), 10, {"reward/signal_group_frac": 0, "reward/all_incorrect_group_frac": 1})),
    ("no_signal", "alike", "warning", 10,
     changed(flat(), 10, {"reward/signal_group_frac": 1 / 16})),
    ("group_of_one", "", "warning", 1, changed(flat(), 1, {
        "rollout/num_samples": 16, "reward/signal_group_frac": 0})),
    ("group_of_one", "", "warning", 1, changed(others(flat()), 1, {
        "critic/score/max": 1, "critic/advantages/max": 0.999999,
        "critic/score/min": 0, "critic/advantages/min": 0})),
    ("dead_reward", "", "warning", 1, changed(flat(), 1, {"reward_parts/format": 0})),
    ("dead_reward", "", "warning", 11, changed(healthy(steps=70, accuracy=lambda s: 0.3 + s / 200),
                                               1, {"reward_parts/format": lambda s: s <= 10})),
    ("not_learning", "level", "warning", 1, flat(steps=60)),
    ("not_learning", "unmoved", "warning", 1, changed(flat(steps=60), 1, {KL: 2e-5})),
    ("reward_hacking", "accuracy", "warning", 20, changed(flat(), 1, {
        "reward/raw_reward": from_step(20, 0.6, 1.4), "reward_parts/tags": from_step(20, .1, .9)})),
    ("reward_hacking", "validation", "warning", 20, changed(
        others(flat()), 1, {"reward/raw_reward": from_step(20, 0.4, 0.8)})),
    ("slow_reward", "", "warning", 10,
     changed(flat(), 1, {"timing_s/reward": from_step(10, 0.1, 6)})),
    ("slow_reward", "", "warning", 1, changed(flat(), 1, {"timing_s/adv": 6})),
    ("kl_blowup", "grows", "warning", 20, changed(flat(), 1, {KL: from_step(20, 0.02, 3)})),
    ("kl_blowup", "spikes", "warning", 12, changed(flat(), 9, {KL: lambda s: s % 4 / 99 or 1e5})),
    ("length_collapse", "", "warning", 20, changed(flat(), 20, {"response_stats/response_len": 3})),
    ("length_collapse", "", "warning", 2, changed(flat(), 2, {"response_stats/response_len": 3})),
    ("entropy_explosion", "", "warning", 20, changed(flat(), 20, {"optimization/entropy": 5})),
    ("reward_errors", "errors", "warning", 10, changed(flat(), 10, {"reward/errors": 6})),
    ("reward_errors", "timeouts", "critical", 1, changed(flat(), 1, {"reward/timeouts": 100})),
    ("reward_errors", "unjudged", "warning", 1, changed(flat(), 1, {"reward/unjudged": 100})),
    ("mismatch", "stale", "critical", 2, changed(flat(), 1, {GAP: lambda s: 1e-6 + (s - 1) / 300})),
    ("mismatch", "stale", "warning", 10,
     changed(flat(), 10, {"training/rollout_probs_diff_mean": 0.02})),
    ("mismatch", "settings", "warning", 1, changed(flat(), 1, {"rollout_corr/kl": 0.02})),
    ("mismatch", "settings", "warning", 1,
     changed(flat(), 1, {"rollout_corr/kl": 0.0039, GAP: 0.004})),
    ("mismatch", "stale", "critical", 10, in_bfloat16(from_step(10, 0.034, 0.1))),
    ("mismatch", "stale", "warning", 10, without(NOISE, in_bfloat16(from_step(10, 0.034, 0.11)))),
    ("mismatch", "settings", "warning", 1, in_bfloat16(lambda _: 0.15)),
    ("mismatch", "settings", "warning", 1, in_bfloat16(noise=lambda _: 0.003)),
    ("mismatch", "settings", "warning", 1, in_bfloat16(lambda _: 0.024, lambda _: 0.003)),
    ("mismatch", "settings", "warning", 1, in_bfloat16(lambda _: 0.04, lambda _: 0)),
    ("mismatch", "stale", "critical", 30, in_bfloat16(
        lambda s: 0.04 if s < 5 else 0.003 if s < 30 else 0.06, from_step(5, 0.04, 0.003))),
    ("rounding", "", "warning", 10, changed(flat(), 1, {SURVIVAL: 0.2})),
    ("rounding", "", "warning", 10,
     changed(flat(steps=15), 1, TAUGHT | {SURVIVAL: 0.2, "gkd/loss": 0.3})),
    ("mismatch", "unknown", "warning", 11, changed(flat(), 1, {GAP: 0.2})[10:]),
    ("mismatch", "weights", "critical", 10,
     changed(flat(), 10, {"rollout_corr/rollout_is_eff_sample_size": 0.2})),
    ("mismatch", "weights", "critical", 5, changed(flat(), 5, {"rollout_corr/rollout_is_mean": 3})),
    ("truncation", "grew", "warning", 10, changed(flat(), 10, {CUT: 0.3})),
    ("truncation", "short", "warning", 1, changed(flat(), 1, {CUT: 0.25})),
    ("truncation", "writes_on", "warning", 1,
     changed(flat(), 1, {CUT: 1, "response_stats/correct/truncated_frac": 1})),
    ("truncation", "distilled", "warning", 1, changed(flat(), 1, TAUGHT | {CUT: 1})),
    ("truncation", "short", "warning", 1, changed(
        without(CUT, flat()), 1, {"response_stats/response_len": lambda s: 256 - s % 3 * 9.5})),
    ("repetition", "", "warning", 10, changed(flat(), 10, {"response_stats/repetition_frac": 0.1})),
    ("length_bias", "paid", "warning", 20,
     changed(flat(), 20, {"response_stats/response_len": 120, "critic/advantages/mean": 0.2})),
    ("length_bias", "wrong_grow", "warning", 20,
     changed(healthy(), 1, {"response_stats/correct/response_len": 50,
                            "response_stats/incorrect/response_len": from_step(20, 55, 140)})),
    ("length_bias", "paid", "warning", 20,
     changed(healthy(), 1, {"response_stats/correct/response_len": 50, "critic/advantages/mean": 1,
                            "response_stats/incorrect/response_len": from_step(20, 55, 140)})),
    ("straggler", "length", "warning", 10, changed(flat(), 10, {SLOWEST: 40, "timing_s/step": 50})),
    ("straggler", "tools", "warning", 10,
     changed(flat(), 10, {"timing_s/agent_loop/slowest/tool_calls": 40, "timing_s/step": 50})),
    ("device_split", "servers", "warning", 1, with_servers(trainer_wait=0.5)),
    ("device_split", "trainer", "warning", 1, with_servers(server_wait=0.5)),
    ("device_split", "both", "warning", 1, with_servers(trainer_wait=0.6, server_wait=0.3)),
    ("staleness", "", "warning", 1, with_servers(kl=0.2)),
    ("mismatch", "stale", "critical", 10,
     with_servers(kl=from_step(10, 1e-3, 0.2), gap=from_step(10, 1e-6, 0.3))),
    ("imbalance", "", "warning", 10, changed(flat(), 10, RANKS)),
    ("entropy_collapse", "", "warning", 20, changed(flat(), 20, {"optimization/entropy": 0.05})),
    ("instability", "not_finite", "critical", 9,
     changed(flat(), 9, {"optimization/grad_norm": math.nan})),
    ("instability", "spikes", "warning", 12,
     changed(flat(), 12, {"optimization/grad_norm": lambda step: 1 if step % 3 else 40})),
    ("instability", "crash", "critical", 20, changed(flat(), 20, {"reward/raw_reward": 0.05})),
    ("instability", "crash", "warning", 30, changed(flat(), 30, {"reward/raw_reward": 0.05})),
    ("instability", "crash", "critical", 20,
     changed(flat(), 1, {"reward/raw_reward": from_step(20, -300, -900)})),
    ("instability", "large_steps", "warning", 3, changed(flat(), 3, {"policy_shift/update_kl": 2})),
    ("category_regression", "", "warning", 20,
     changed(flat(), 20, {"reward/a/accuracy": 0.05, "reward/b/accuracy": 0.9})),
    ("overfit", "falls", "warning", 30,
     [r | {"val-core/v/acc/mean@1": 0.2} if r["step"] in (30, 35, 40) else r for r in healthy()]),
    ("teacher_gap", "widens", "warning", 10,
     changed(flat(), 1, TAUGHT | {"gkd/loss": from_step(10, 0.1, 0.3)})),
    ("teacher_gap", "stalls", "warning", 20,
     changed(flat(), 1, TAUGHT | {"gkd/loss": wavy(lambda _: 0.3)})),
    ("topk_too_small", "", "warning", 1,
     changed(flat(), 1, TAUGHT | {"gkd/teacher_topk_mass": 0.6, "gkd/top_k": 2})),
    ("no_distill_targets", "no_hints", "critical", 1, changed(flat(), 1, TAUGHT | {HINTED: 0})),
    ("no_distill_targets", "masked", "critical", 1,
     changed(flat(), 1, TAUGHT | {"optimization/skipped_updates": 1})),
]
# What looks like a fault and is none: the rule that gives `info`, if any, and the log.
HARMLESS = {
    "a learnt task": ("no_signal", healthy(accuracy=lambda step: min(1, 0.4 + step / 30))),
    "distillation needs no signal": (None, changed(healthy(accuracy=lambda _: 0), 1, TAUGHT)),
    "distillation of cut responses": ("truncation", changed(flat(), 1, TAUGHT | {CUT: .6})),
    "cut at the very start": ("truncation", changed(flat(), 1, {CUT: lambda s: 0.6 * (s < 3)})),
    "one overflow": ("instability", changed(flat(), 1, {
        "optimization/grad_norm": lambda step: math.inf if step == 9 else 1})),
    "three empty steps": (None, changed(flat(), 1, {
        "reward/signal_group_frac": lambda step: 0.6 * (step > 3)})),
    "a penalty that nobody pays": (None, changed(flat(), 1, {"reward_parts/length_penalty": 0})),
    "a format that is learnt late": (None, changed(flat(), 1, {
        "reward_parts/format": lambda step: max(0, step - 22) / 20})),
    "a slow start": (None, healthy(steps=120, accuracy=lambda step: 0.3 + max(0, step - 60) / 150)),
    "a resumed run on its plateau": (
        "not_learning", [row | {"step": row["step"] + 900} for row in flat(steps=60)]),
    "shorter and better": (None, changed(healthy(accuracy=lambda step: 0.2 + step / 60), 1, {
        "response_stats/response_len": from_step(20, 4000, 500)})),
    "carried tokens are old": (None, changed(flat(), 3, {
        "rollout/stale_token_frac": 0.2, GAP: 0.3, "rollout_corr/kl": 0.1,
        "train_inference_mismatch/fresh_logprob_abs_diff": 0.01, SLOWEST: 40})),
    "servers and trainer keep each other busy": (None, with_servers()),
    "an on-policy run takes turns": ("device_split", with_servers(0.5, 0.5, kl=0, age=0)),
    "longer and better": (None, changed(
        healthy(accuracy=lambda step: 0.2 + step / 60), 1,
        {"response_stats/response_len": lambda step: 50 + 3 * step})),
    "surer and better": (None, changed(
        healthy(accuracy=lambda step: 0.2 + step / 60), 20, {"optimization/entropy": 0.15})),
    "the loss has the whole vocabulary": (None, changed(
        flat(), 1, TAUGHT | {"gkd/teacher_topk_mass": 0.6, "gkd/top_k": 0})),
    "the teacher only watches": (None, changed(flat(), 1, {"gkd/loss": from_step(10, 0.1, 0.3)})),
    "the ranks were balanced": (None, changed(
        flat(), 1, RANKS | {"global_seqlen/balanced_max": 104})),
    "a few responses hold most tokens": (None, changed(flat(), 20, {
        "response_stats/truncated_frac": 0.04, "rollout/response_len/max": 8000,
        "response_stats/response_len": 380, "optimization/entropy": 0.1})),
    "bfloat16 rounds": (None, in_bfloat16()),
    "bfloat16 rounds, in a log without its noise": (None, without(NOISE, in_bfloat16())),
    "the noise grows with the gap": (None, in_bfloat16(
        from_step(20, 0.02, 0.07), from_step(20, 0.02, 0.07))),
    "few updates survive, yet it learns": (None, changed(healthy(steps=60), 1, {SURVIVAL: 0.1})),
    "few updates survive, yet it distils": (None, changed(
        flat(), 1, TAUGHT | {SURVIVAL: 0.1, "gkd/loss": wavy(lambda step: 0.3 - step / 200)})),
    "most updates survive": (None, changed(flat(), 1, {SURVIVAL: lambda step: min(1, step / 9)})),
    "one slow step": (None, changed(flat(), 1, {SLOWEST: lambda step: 9.9 if step == 9 else 3})),
}
# fmt: on
# A trend needs steps on both sides, and these rules wait for a number of steps by design.
WAIT = {
    "not_learning": 50,
    "dead_reward": 50,
    "teacher_gap": 12,
    "length_collapse": 10,
    "spikes": 21,
}
NO_ONSET = {("rounding", ""), ("teacher_gap", "stalls")}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault[0]}-{fault[1]}")
def test_a_fault_is_found_once_in_time_and_under_its_own_rule(fault):
    rule, kind, severity, start, rows = fault
    (found,) = findings(rows)
    assert (found.rule, found.kind, found.severity) == (rule, kind, severity)
    assert abs(found.began - start) <= 2 or (rule, kind) in NO_ONSET
    assert start <= found.step <= start + WAIT.get(rule, WAIT.get(kind, 8))
    assert found.evidence and found.passed is None
    named = re.findall(r"\b(?:train|rollout|objective|reward|data|teacher)\.\w+", found.advice)
    assert named and set(named) <= settings().keys()
    for trainer in TRAINERS if rule not in ("topk_too_small", "no_distill_targets") else ():
        theirs = advice_for(trainer, found.advice)
        assert "glassloop" not in theirs and theirs != found.advice


def test_every_rule_has_such_a_test():
    assert {fault[0] for fault in FAULTS} == {rule.name for rule in RULES} and len(RULES) == 26


@pytest.mark.parametrize("case", HARMLESS)
def test_what_is_harmless_raises_no_warning(case):
    rule, rows = HARMLESS[case]
    assert [(f.rule, f.severity) for f in findings(rows, "info")] == [(rule, "info")] * bool(rule)


def test_noise_alone_seldom_raises_a_warning():
    shapes = [(2, 4), (4, 4), (8, 8), (32, 8)]
    runs = [healthy(seed, 60, *shape) for seed, shape in product(range(25), shapes)]
    assert sum(bool(findings(rows)) for rows in runs) <= 3


def test_rounding_is_never_announced_while_a_run_learns_well():
    for seed in range(20):
        doctor, rows = Doctor(), healthy(seed, 20, 32, accuracy=lambda step: 0.2 + step / 30)
        news = [f for r in changed(rows, 1, {SURVIVAL: 0.1}) for f in doctor.see(int(r["step"]), r)]
        assert "rounding" not in {finding.rule for finding in news}


def test_rounding_is_withdrawn_when_a_run_starts_to_learn():
    rows = healthy(steps=60, accuracy=lambda step: 0.3 if step < 30 else 0.6)
    rows = changed(rows, 1, {SURVIVAL: 0.1})
    assert "rounding" in {finding.rule for finding in findings(rows[:25])}
    assert "rounding" not in {finding.rule for finding in findings(rows)}


@pytest.mark.parametrize(
    ("row", "start", "evidence"),
    [
        ({"reward/signal_group_frac": 0.02}, "2%", {"reward/signal_group_frac": 0.02}),
        ({"frac_reward_zero_std": 0.98}, "2%", {"groups with a signal": 0.02}),
        ({"reward": 0.0025, "critic/score/max": 1.0}, "At most 4%", {"groups with a signal": 0.04}),
        ({HINTED: 0.02}, "The teacher has a hint for 2%", {HINTED: 0.02}),
        ({UNHINTED: 0.98}, "The teacher has a hint for 2%", {UNHINTED: 0.98}),
    ],
)
def test_evidence_shows_a_key_only_with_its_logged_value(row, start, evidence):
    (found,) = findings([row | {"step": step} for step in range(1, 21)])
    assert found.summary.startswith(start)
    assert {label: found.evidence[label] for label in evidence} == pytest.approx(evidence)


KEYS = [key for keys in SIGNALS.values() for key in keys] + [
    *("reward/a/accuracy", "reward/b/accuracy", "reward/a/count_frac", "val-core/v/acc/mean@1"),
    *("val-core/w/acc/mean@1", "val-aux/v/prompts", "rollout/num_samples", "rollout/num_groups"),
    *("rewards/acc", "rewards/tags/mean", "perf/total_num_tokens", "prompt_length/mean"),
]
ODD = [0.0, 1.0, 0.5, 0.01, -3.0, 40.0, 1e300, -1e300, math.nan, math.inf]


@given(st.integers(0, 10**6), st.booleans())
def test_no_numbers_break_a_rule_or_its_json(seed, summary):
    rng = random.Random(seed)
    keys, doctor = rng.sample(KEYS, rng.randint(1, len(KEYS))), Doctor(History(summary))
    levels = {key: rng.choice(ODD) for key in keys}
    for step in range(1 if summary else 55):
        levels |= {key: rng.choice(ODD) for key in keys if rng.random() < 0.15}
        doctor.see(step, {key: value for key, value in levels.items() if rng.random() < 0.9})
    found = json.loads(json.dumps(doctor.as_json(), allow_nan=False))
    assert not {finding["rule"] for finding in found["findings"]} & found["unjudged"].keys()
