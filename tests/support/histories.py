"""Made-up logs with the sampling noise of real ones, and what diagnosis says of them."""

import numpy as np

from glassloop.metrics.diagnosis.doctor import Doctor

GAP = "train_inference_mismatch/train_rollout_logprob_abs_diff"


def healthy(seed=0, steps=40, groups=16, size=8, accuracy=lambda step: 0.4 + step / 150):
    """Prompts differ in difficulty, so a group's samples are correlated."""
    rng, rows = np.random.default_rng(seed), []
    for step in range(1, steps + 1):
        p = np.clip(accuracy(step), 1e-9, 1 - 1e-9)
        right = rng.random((groups, size)) < rng.beta(2 * p, 2 - 2 * p, (groups, 1))
        lengths = rng.lognormal(4, 0.4, (groups, size))
        row = {
            "step": step,
            "format_version": 1,
            "rollout/num_groups": groups,
            "rollout/num_samples": groups * size,
            "optimization/policy_weight": 1,
            "reward/raw_reward": right.mean(),
            "reward/accuracy": right.mean(),
            "reward/signal_group_frac": (right.any(1) & ~right.all(1)).mean(),
            "reward/all_correct_group_frac": right.all(1).mean(),
            "reward/all_incorrect_group_frac": 1 - right.any(1).mean(),
            "reward/errors": 0,
            "response_stats/truncated_frac": (rng.random(right.shape) < 0.04).mean(),
            "response_stats/repetition_frac": 0,
            "response_stats/response_len": lengths.mean(),
            "optimization/entropy": rng.lognormal(-step / 60, 0.15),
            "optimization/grad_norm": rng.lognormal(0, 0.5),
            GAP: rng.lognormal(-4.5, 0.2),
            "training/rollout_probs_diff_mean": rng.lognormal(-6, 0.2),
            "rollout_corr/kl": rng.normal(2e-4, 1e-3),
            "timing_s/step": 10,
            "timing_s/agent_loop/generate_sequences/mean": lengths.mean() / 30,
            "timing_s/agent_loop/slowest/generate_sequences": lengths.max() / 30,
        }
        for name, part in (("a", right[::2]), ("b", right[1::2])):
            row |= {f"reward/{name}/accuracy": part.mean(), f"reward/{name}/count_frac": 0.5}
        if step % 5 == 0 or step == 1:
            row |= {"val-core/v/acc/mean@1": rng.binomial(100, p) / 100, "val-aux/v/prompts": 100}
        rows.append({key: float(value) for key, value in row.items()})
    return rows


def changed(rows, since, changes):
    """From that step on, each key has this value, or this function of the step."""
    return [
        row | {k: v(row["step"]) if callable(v) else v for k, v in changes.items()}
        if row["step"] >= since
        else row
        for row in rows
    ]


def findings(rows, least="warning"):
    found = Doctor().read(rows).findings
    return [finding for finding in found if least == "info" or finding.severity != "info"]
