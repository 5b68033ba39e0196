"""The signals that rules read, and their keys in each trainer's logs."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache

_REWARD = "reward/raw_reward rollout/raw_reward critic/score/mean critic/rewards/mean reward "
_REWARD += "reward/mean rewards/mean mean_reward avg_reward objective/scores"
_MISMATCH = "train_inference_mismatch/"
# A signal is the first of its keys that a row has. A key may have "train/" in front, and "_" for
# each "/".
SIGNALS = {
    name: keys.split()
    for name, keys in {
        # Dynamic sampling selects the trained groups, so progress shows only over all samples.
        "reward": f"rollout/sampled_raw_reward {_REWARD}",
        "accuracy": "reward/accuracy critic/acc/mean episode/success_rate accuracy",
        "lowest": "critic/score/min critic/rewards/min",
        "highest": "critic/score/max critic/rewards/max",
        "spread": "reward_std",
        "signal": "reward/advantage_group_frac reward/signal_group_frac",
        "no_spread": "frac_reward_zero_std",
        "all_wrong": "reward/all_incorrect_group_frac",
        "all_right": "reward/all_correct_group_frac",
        "unparsed": "reward/incorrect_format",
        "errors": "reward/errors",
        "timeouts": "reward/timeouts",
        "unjudged": "reward/unjudged",
        "env_failed": "response_stats/env_failed_frac",
        "advantage": "critic/advantages/mean",
        "lowest_advantage": "critic/advantages/min",
        "highest_advantage": "critic/advantages/max",
        "value_loss": "critic/vf_loss value_loss",
        "policy_weight": "optimization/policy_weight",
        "distilled": "optimization/distill_loss",
        "epoch": "training/epoch epoch",
        "samples": "rollout/num_samples",
        "groups": "rollout/num_groups",
        "group_size": "group_size_mean",
        "tokens": "perf/total_num_tokens",
        "prompt_length": "prompt_length/mean",
        "entropy": "optimization/entropy actor/entropy actor/entropy_loss entropy entropy/mean "
        "entropy_loss policy/entropy_avg",
        "grad_norm": "optimization/grad_norm actor/grad_norm grad_norm",
        "loss": "optimization/loss actor/pg_loss loss",
        "lr": "optimization/lr actor/lr learning_rate lr",
        "nonfinite": "optimization/nonfinite_updates",
        "skipped": "optimization/skipped_updates",
        "kl": "grpo_loss/kl_divergence_mean actor/kl_loss actor/reward_kl_penalty critic/kl kl "
        "kl_loss",
        "update_kl": "policy_shift/update_kl update_kl actor/ppo_kl ppo_kl",
        "logprob_gap": f"{_MISMATCH}fresh_logprob_abs_diff "
        f"{_MISMATCH}train_rollout_logprob_abs_diff train_rollout_logprob_abs_diff "
        "sampling/sampling_logp_difference/mean",
        "fresh_gap": f"{_MISMATCH}fresh_logprob_abs_diff",
        "sync_gap": f"{_MISMATCH}sync_logprob_abs_diff",
        "rounding_noise": f"{_MISMATCH}rounding_noise",
        "survival": "optimization/update_survival",
        "prob_gap": "training/rollout_probs_diff_mean",
        "mismatch_kl": "rollout_corr/kl",
        "mismatch_k3": "rollout_corr/k3_kl",
        "effective_size": "rollout_corr/rollout_is_eff_sample_size",
        "weight": "rollout_corr/rollout_is_mean tis",
        "carried": "rollout/stale_token_frac",
        "staleness": "rollout/staleness/mean",
        "truncated": "response_stats/truncated_frac rollout/truncated_ratio rollout/truncated "
        "response_length/clip_ratio completions/clipped_ratio response_clip_ratio",
        "right_truncated": "response_stats/correct/truncated_frac",
        "repeats": "response_stats/repetition_frac rollout/repetition_frac",
        "loops": "response_stats/loop_frac",
        "length": "response_stats/response_len rollout/response_len/mean rollout/response_lengths "
        "response_length/mean completions/mean_length completion_length",
        "longest": "rollout/response_len/max response_length/max completions/max_length",
        "right_length": "response_stats/correct/response_len",
        "wrong_length": "response_stats/incorrect/response_len",
        "step_s": "timing_s/step perf/time_per_step perf/step_time",
        "gen_s": "timing_s/gen timing/gen perf/rollout_time",
        "reward_s": "timing_s/reward",
        "advantage_s": "timing_s/adv",
        "update_s": "timing_s/update_actor",
        "old_s": "timing_s/old_log_prob",
        "trainer_wait": "perf/trainer_wait_frac",
        "server_wait": "perf/server_wait_frac",
        "usual_s": "timing_s/agent_loop/generate_sequences/mean",
        "usual_tool_s": "timing_s/agent_loop/tool_calls/mean",
        "slowest_s": "timing_s/agent_loop/slowest/generate_sequences "
        "timing_s/agent_loop/generate_sequences/max",
        "slowest_tool_s": "timing_s/agent_loop/slowest/tool_calls",
        "slowest_length": "timing_s/agent_loop/slowest/response_length response_length/max",
        "fullest_rank": "global_seqlen/balanced_max global_seqlen/max",
        "emptiest_rank": "global_seqlen/balanced_min global_seqlen/min",
        "mean_rank": "global_seqlen/mean",
        "divergence": "gkd/loss rollout/opd_reverse_kl opd_reverse_kl",
        "teacher_gap": "gkd/teacher_student_gap",
        "overlap": "gkd/topk_overlap",
        "top_k": "gkd/top_k",
        "top_mass": "gkd/teacher_topk_mass",
        "hinted": "self_distillation/reprompt_sample_fraction",
        "unhinted": "self_distillation/empty_target_batch",
        "solved_groups": "self_distillation/success_group_fraction",
    }.items()
}
# A family has a signal for each subject, as in "part:format". These are its keys in our own logs.
FAMILIES = {
    "part": "reward_parts/<name>",
    "category": "reward/<category>/accuracy",
    "held_out": "val-core/<source>/acc/mean@n",
    "held_out_category": "val-aux/<source>/<category>/acc/mean@n",
}
_NO_SCORE = r"loss|runtime|second|ratio|std|tokens|time|pass@\d+|length|step|epoch|kl|entropy"
# The first pattern that fits a key decides. Each "/" in it also stands for "_".
_PATTERNS = [
    (family, re.compile(pattern.replace("/", "[/_]")))
    for family, pattern in [
        ("", r"(?:train/)?rewards/(?:.+/(?:std|min|max)|std|min|max|total/reward)"),
        ("part", r"(?:train/)?(?:rewards|reward_parts)/(.+?)(?:/mean)?"),
        ("held_out", r"val-core/(.+)/(?:acc|reward|score)/mean@\d+"),
        ("held_out_category", r"val-aux/(.+)/acc/mean@\d+"),
        ("held_out", r"(?:val/)?test_score/(.+)"),
        ("held_out", r"val/(.+)/test_score"),
        ("held_out", r"(?:eval|val)/(reward|accuracy|success_rate)"),
    ]
] + [
    ("category", re.compile(r"reward/([^/]+)/accuracy")),
    ("held_out", re.compile(rf"eval/(?!.*(?:{_NO_SCORE})$)([^/]+)")),  # slime's data sets
]
_TRAINERS = {  # The first that has a key in a row wrote the log.
    "glassloop": "format_version optimization/",
    "verl": "actor/ critic/ timing_s/ val-core/",
    "slime": "rollout/ perf/",
    "ms-swift": "train_speed memory(GiB)",
    "TRL": "reward_std rewards/ completion",
}


def _plain(key: str) -> str:
    return key.replace("/", "_")


@cache
def _spelt() -> dict[str, list[tuple[int, int, str]]]:
    """By a key's plain spelling: each signal's place in `SIGNALS`, the key's rank, and the name."""
    found: dict[str, list[tuple[int, int, str]]] = {}
    for place, (name, keys) in enumerate(SIGNALS.items()):
        for rank, key in enumerate(keys):
            found.setdefault(_plain(key), []).append((place, rank, name))
    return found


@lru_cache(maxsize=8192)
def meanings(key: str) -> tuple[tuple[str, int], ...]:
    """The signals that a key can give, each with the key's rank among that signal's keys."""
    spellings = {_plain(key), _plain(key).removeprefix("train_")}
    if found := sorted(entry for spelling in spellings for entry in _spelt().get(spelling, ())):
        return tuple((name, rank) for _, rank, name in found)
    for family, pattern in _PATTERNS:
        if match := pattern.fullmatch(key):
            return ((f"{family}:{match[1]}", 0),) if family else ()
    return ()


def signal_of(key: str) -> str | None:
    """What a key of any trainer measures, such as "entropy" or "held_out:gsm8k"."""
    return next((name for name, _ in meanings(key)), None)


def trainer_of(keys: Iterable[str]) -> str:
    """The trainer that logs such keys, or "" if they do not tell."""
    plain = [_plain(key).removeprefix("train_") for key in keys]
    for trainer, signs in _TRAINERS.items():
        starts = tuple(_plain(sign).removeprefix("train_") for sign in signs.split())
        if any(key.startswith(starts) for key in plain):
            return trainer
    return ""
