"""Every training metric against plain loops, and the properties that they all must have."""

import math
import subprocess
import sys
from statistics import correlation, fmean, median, pstdev, stdev
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.tiny import make_groups

from glassloop.configs.schema import ObjectiveConfig
from glassloop.metrics import compute_metrics
from glassloop.metrics.batch import Values, batch_of, repeats_itself
from glassloop.metrics.families import METRICS
from glassloop.metrics.metric import evaluate
from glassloop.metrics.splits import RESERVED, Categories, escape
from glassloop.trajectory import Grade

seeds = st.integers(0, 10_000)


def draw(seed, groups=6, size=4, shortest=1):
    """Arguments for `compute_metrics`. The padding is NaN, so reading it would show."""
    rng, n = np.random.default_rng(seed), groups * size
    mask = np.arange(9) < rng.integers(shortest, 10, (n, 1))
    old = np.where(mask, -rng.exponential(1, (n, 9)), np.nan)
    return {
        "mask": mask,
        "rewards": rng.choice([0, 0.25, 1], n, p=[0.45, 0.1, 0.45]),
        "group_ids": np.arange(n) // size,
        "categories": np.repeat(rng.choice(np.array(["x", "y", None]), groups), size),
        "old_logprobs": old,
        "logprobs": old + rng.normal(0, 0.2, old.shape),
        "rollout_logprobs": old + rng.normal(0, 0.5, old.shape),
        "ref_logprobs": old + rng.normal(0, 0.3, old.shape),
        "entropy": -old / 2,
        "truncated": mask[:, -1],
        "prompt_lengths": rng.integers(3, 20, n),
    }


def take(arguments, rows):
    return {name: values[rows] for name, values in arguments.items()}


def plain_samples(a):
    samples = []
    for i, reward in enumerate(a["rewards"].tolist()):
        peers = a["rewards"][a["group_ids"] == a["group_ids"][i]].tolist()
        s = SimpleNamespace(
            reward=reward,
            peers=peers,
            category=a["categories"][i],
            cut=float(a["truncated"][i]),
            prompt=int(a["prompt_lengths"][i]),
            A=(reward - fmean(peers)) / (stdev(peers) + 1e-6),
            tokens=[],
        )
        for j in range(a["mask"][i].sum()):
            old, cur, roll, ref = (
                a[f"{k}logprobs"][i, j] for k in ("old_", "", "rollout_", "ref_")
            )
            s.tokens.append(
                SimpleNamespace(
                    old=old,
                    cur=cur,
                    roll=roll,
                    ref=ref,
                    d=old - roll,
                    w=math.exp(old - roll),
                    r=math.exp(cur - old),
                    A=s.A,
                    H=a["entropy"][i, j],
                    k3=math.exp(ref - cur) - ref + cur - 1,
                )
            )
        samples.append(s)
    return samples


def mmm(stem, values):
    return {f"{stem}mean": fmean(values), f"{stem}max": max(values), f"{stem}min": min(values)}


def plain_split(samples, position_only=False):
    def seq(f):
        return fmean(fmean(map(f, s.tokens)) for s in samples if s.tokens)

    tokens = [t for s in samples for t in s.tokens]
    by_position = {
        "train_inference_mismatch/train_rollout_logprob_abs_diff": seq(lambda t: abs(t.d)),
        "train_inference_mismatch/train_rollout_logprob_diff": seq(lambda t: t.roll - t.old),
        "optimization/entropy": fmean(t.H for t in tokens),
    }
    return (
        by_position
        if position_only
        else by_position
        | {
            "policy_shift/ppo_kl": seq(lambda t: t.old - t.cur),
            "policy_shift/ois": seq(lambda t: t.r),
            "policy_shift/pg_clipfrac": seq(
                lambda t: (t.A > 0 and t.r > 1.2) or (t.A < 0 and t.r < 0.8)
            ),
            "policy_shift/ref_kl": seq(lambda t: t.cur - t.ref),
            "grpo_loss/kl_divergence_mean": seq(lambda t: t.k3),
            "train_inference_mismatch/tis": seq(lambda t: t.w),
            "train_inference_mismatch/tis_abs": seq(lambda t: abs(t.w - 1)),
            "train_inference_mismatch/tis_clipfrac": seq(lambda t: t.w > 2),
            "rollout_corr/k3_kl": fmean(t.w - t.d - 1 for t in tokens),
            "reward/raw_reward": fmean(s.reward for s in samples),
            "response_stats/response_len": fmean(len(s.tokens) for s in samples),
            "response_stats/truncated_frac": fmean(s.cut for s in samples),
        }
    )


def plain_splits(samples):
    row = {}
    for category in ("", "x", "y"):
        for outcome in ("", "correct", "incorrect"):
            members = [
                s
                for s in samples
                if category in ("", s.category)
                and outcome in ("", "correct" if s.reward >= 0.5 else "incorrect")
            ]
            if not members:
                continue
            found = plain_split(members)
            if category:
                found["reward/count_frac"] = len(members) / len(samples)
            if not outcome:  # groups are of one size, so a mean over samples is one over groups
                found["reward/accuracy"] = fmean(s.reward >= 0.5 for s in members)
                found["reward/all_correct_group_frac"] = fmean(min(s.peers) >= 0.5 for s in members)
                found["reward/all_incorrect_group_frac"] = fmean(
                    max(s.peers) < 0.5 for s in members
                )
                found["reward/signal_group_frac"] = fmean(len(set(s.peers)) > 1 for s in members)
            for number, third in enumerate(("early", "middle", "late")):
                parts = [
                    SimpleNamespace(
                        tokens=[
                            t
                            for j, t in enumerate(s.tokens)
                            if number <= 3 * j / len(s.tokens) < number + 1
                        ]
                    )
                    for s in members
                ]
                if any(part.tokens for part in parts):
                    found |= {
                        k.replace("/", f"/{third}/"): v for k, v in plain_split(parts, True).items()
                    }
            split = "".join(f"/{part}" for part in (category, outcome) if part)
            row |= {key.replace("/", f"{split}/", 1): value for key, value in found.items()}
    return row


def plain_whole(samples):
    def each(f):
        return [fmean(map(f, s.tokens)) for s in samples]

    tokens, lengths = [t for s in samples for t in s.tokens], [len(s.tokens) for s in samples]
    p, q = [math.exp(t.old) for t in tokens], [math.exp(t.roll) for t in tokens]
    gaps, v = (
        [abs(a - b) for a, b in zip(p, q, strict=True)],
        [min(max(t.w, 0.5), 2) for t in tokens],
    )
    D, W = each(lambda t: -t.d), each(lambda t: t.w)
    flat = [s.reward for s in samples if len(set(s.peers)) == 1]
    corrections = {
        "kl": fmean(-t.d for t in tokens),
        "chi2_token": fmean(t.w**2 for t in tokens) - 1,
        "chi2_seq": fmean(math.prod(t.w for t in s.tokens) ** 2 for s in samples) - 1,
        "training_log_ppl": fmean(each(lambda t: -t.old)),
        "rollout_log_ppl": fmean(each(lambda t: -t.roll)),
        "training_ppl": fmean(map(math.exp, each(lambda t: -t.old))),
        "rollout_ppl": fmean(map(math.exp, each(lambda t: -t.roll))),
        "log_ppl_diff": fmean(D),
        "log_ppl_abs_diff": fmean(map(abs, D)),
        "log_ppl_diff_max": max(D),
        "log_ppl_diff_min": min(D),
        "ppl_ratio": fmean(map(math.exp, D)),
        **mmm("rollout_is_", [t.w for t in tokens]),
        "rollout_is_std": pstdev(v),
        "rollout_is_eff_sample_size": fmean(v) ** 2 / fmean(x * x for x in v),
        "rollout_is_ratio_fraction_high": fmean(t.w > 2 for t in tokens),
        "rollout_is_ratio_fraction_low": fmean(t.w < 0.5 for t in tokens),
        **mmm("rollout_is_seq_", W),
        "rollout_is_seq_std": stdev(W),
        "rollout_is_seq_max_deviation": max(abs(w - 1) for w in W),
        "rollout_is_seq_fraction_high": fmean(w > 2 for w in W),
        "rollout_is_seq_fraction_low": fmean(w < 0.5 for w in W),
    }
    return {f"rollout_corr/{name}": value for name, value in corrections.items()} | {
        "policy_shift/log_probs": fmean(each(lambda t: t.cur)),
        "policy_shift/old_log_probs": fmean(each(lambda t: t.old)),
        "policy_shift/ref_log_probs": fmean(each(lambda t: t.ref)),
        "train_inference_mismatch/rollout_log_probs": fmean(each(lambda t: t.roll)),
        "actor/entropy": fmean(t.H for t in tokens),
        "grpo_loss/kl_divergence_max": max(t.k3 for t in tokens),
        "grpo_loss/policy_gradient_loss": fmean(each(lambda t: t.r * t.A)),
        "grpo_loss/total_loss": 0.1 * fmean(each(lambda t: t.k3))
        - fmean(each(lambda t: t.r * t.A)),
        "grpo_loss/advantage_std": stdev(s.A for s in samples),
        "training/rollout_probs_diff_mean": fmean(gaps),
        "training/rollout_probs_diff_max": max(gaps),
        "training/rollout_probs_diff_std": stdev(gaps),
        "training/rollout_probs_diff_valid": 1,
        "training/rollout_actor_probs_pearson_corr": correlation(p, q),
        "reward/rewards": fmean(s.A for s in samples),
        "reward/advantages": fmean(each(lambda t: t.A)),
        "reward/unjudged": 0,
        **{f"rollout/zero_std/count_{r:.1f}": flat.count(r) / 4 for r in flat},
        **mmm("critic/score/", [s.reward for s in samples]),
        **mmm("critic/rewards/", [s.reward for s in samples]),
        **mmm("critic/advantages/", [t.A for t in tokens]),
        **mmm("response_length/", lengths),
        **mmm("response_length_non_aborted/", lengths),
        **mmm("prompt_length/", [s.prompt for s in samples]),
        "rollout/response_len/median": median(lengths),
        "rollout/response_len/max": max(lengths),
        "rollout/response_len/min": min(lengths),
        "response_length_non_aborted/clip_ratio": fmean(s.cut for s in samples),
        "response/aborted_ratio": 0,
        "perf/total_num_tokens": sum(lengths) + sum(s.prompt for s in samples),
    }


@given(seeds)
def test_every_key_matches_plain_loops(seed):
    arguments = draw(seed)
    found = compute_metrics(**arguments, objective={"kl_coef": 0.1}, metrics={"aliases": False})
    samples = plain_samples(arguments)
    expected = plain_whole(samples) | plain_splits(samples)
    expected["reward/advantage_group_frac"] = fmean(len(set(s.peers)) > 1 for s in samples)
    assert found == pytest.approx(expected, rel=1e-9, abs=1e-12)


def test_an_alias_repeats_its_metric_and_no_name_is_declared_twice():
    row = compute_metrics(**draw(0))
    names = [name for metric in METRICS for name in (metric.name, *metric.aliases)]
    assert len(set(names)) == len(names)
    pairs = [(m.name, alias) for m in METRICS for alias in m.aliases if m.name in row]
    assert len(pairs) > 20 and all(row[name] == row[alias] for name, alias in pairs)


@given(seeds, st.lists(st.integers(0, 24), max_size=4))
def test_values_do_not_depend_on_order_or_ranks(seed, cuts):
    """Groups are torn apart, and some ranks may hold nothing."""
    arguments = draw(seed, shortest=0)
    first, *others = np.split(np.random.default_rng(seed).permutation(24), sorted(cuts))
    parts = []
    for rows in others:
        compute_metrics(**take(arguments, rows), gather=lambda own: parts.extend(own) or own)
    merged = compute_metrics(**take(arguments, first), gather=lambda own: parts + own)
    assert merged == pytest.approx(compute_metrics(**arguments), rel=1e-9, abs=1e-12)


def test_tokens_are_pooled_over_ranks():
    """1 of 10 tokens on one rank and 1 of 2 on another is 2/12, not 0.3."""
    parts = []
    for group, size in enumerate((10, 2)):
        old, roll = [[0.0] * size], [[-1.0 - group] + [0.0] * (size - 1)]
        row = compute_metrics(
            mask=[[1] * size],
            rewards=[group],
            group_ids=[group],
            old_logprobs=old,
            rollout_logprobs=roll,
            gather=lambda own: parts.extend(own) or parts,
        )
    assert row["rollout_corr/rollout_is_ratio_fraction_high"] == pytest.approx(2 / 12)
    assert row["rollout_corr/rollout_is_max"] == pytest.approx(math.e**2)


@given(seeds)
def test_the_identities_between_the_mismatch_metrics(seed):
    row = compute_metrics(**draw(seed), objective={"importance_max": 1e6})
    m = SimpleNamespace(
        **{
            key.split("/")[-1]: v
            for key, v in row.items()
            if key.count("/") == 1 and "rollout_corr" in key
        }
    )
    assert m.rollout_is_mean == pytest.approx(1 + m.k3_kl - m.kl)
    assert m.chi2_token == pytest.approx(m.rollout_is_std**2 + m.rollout_is_mean**2 - 1)
    assert m.rollout_is_eff_sample_size == pytest.approx(
        1 / (1 + (m.rollout_is_std / m.rollout_is_mean) ** 2)
    )
    assert m.log_ppl_diff == pytest.approx(m.training_log_ppl - m.rollout_log_ppl)
    assert m.training_ppl >= math.exp(m.training_log_ppl)
    assert m.rollout_is_seq_max_deviation == max(m.rollout_is_seq_max - 1, 1 - m.rollout_is_seq_min)


def test_the_objective_decides_the_ratio_the_weight_and_the_average():
    old = np.zeros((2, 3))
    arguments = {
        "mask": [[1, 1, 1], [1, 0, 0]],
        "rewards": [1, 0],
        "group_ids": [0, 0],
        "old_logprobs": old,
        "logprobs": np.log([[8, 1, 1], [1, 1, 1]]),
        "rollout_logprobs": -np.log([[1.5, 1.5, 1], [0.4, 1, 1]]),
        "entropy": [[1, 1, 1], [3, 0, 0]],
    }
    objective = {
        "ratio": "sequence",
        "importance": "sequence",
        "importance_mode": "mask",
        "aggregation": "sequence_mean",
    }
    row = compute_metrics(**arguments, objective=objective)
    expected = {
        "policy_shift/ois": (2 + 1) / 2,
        "policy_shift/pg_clipfrac": 0.5,
        "rollout_corr/rollout_is_mean": (3 * 2.25 + 0.4) / 4,
        "rollout_corr/rollout_is_ratio_fraction_high": 0.5,
        "train_inference_mismatch/tis_clipfrac": 1,
        "actor/entropy": 2,
    }
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    assert "train/tis_clipfrac" not in compute_metrics(
        **arguments, objective={"importance": "none"}
    )


@given(
    seeds,
    st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from(["empty", "unjudged", "far", "inf"]),
)
def test_degenerate_batches_log_only_finite_numbers(seed, groups, size, fault):
    arguments = draw(seed, groups, size, shortest=0)
    name, values = {
        "empty": ("mask", False),
        "unjudged": ("rewards", np.nan),
        "far": ("rollout_logprobs", -1e4),
        "inf": ("old_logprobs", -np.inf),
    }[fault]
    arguments[name][:] = values
    row = compute_metrics(**arguments)
    assert row and all(type(value) is float and math.isfinite(value) for value in row.values())


def test_what_was_not_measured_is_left_out():
    row = compute_metrics(
        mask=[[0, 0]],
        rewards=[1],
        group_ids=["g"],
        categories=["x"],
        old_logprobs=[[0, 0]],
        rollout_logprobs=[[0, 0]],
    )
    assert (
        row["response/aborted_ratio"],
        row["training/rollout_probs_diff_valid"],
        row["reward/rewards"],
    ) == (1, 0, 0)
    absent = (
        "incorrect/",
        "ref_",
        "kl",
        "advantage_std",
        "pearson",
        "critic/",
        "timing",
        "grad_norm",
        "entropy",
    )
    assert [key for key in row if any(part in key for part in absent)] == []
    assert compute_metrics(mask=[], rewards=[], group_ids=[]) == {}


names = st.sampled_from(
    [
        "correct",
        "%63orrect",
        "other",
        "late",
        "a/b",
        "a%2Fb",
        "a",
        "",
        "%",
        "数学",
        "a/correct",
        "\n",
        "*",
    ]
) | st.text(max_size=4)


@given(st.lists(names, min_size=1, max_size=8, unique=True))
def test_no_category_collides(categories):
    n = len(categories)
    row = compute_metrics(
        mask=np.ones((n, 1)), rewards=range(1, n + 1), group_ids=range(n), categories=categories
    )
    labels = [escape(category, RESERVED) for category in categories]
    assert [row[f"reward/{label}/raw_reward"] for label in labels] == list(range(1, n + 1))
    assert all(label and "/" not in label and label.isprintable() for label in labels)
    assert row["reward/correct/raw_reward"] == row["reward/raw_reward"] == (n + 1) / 2


def test_rare_categories_go_under_other():
    categories = ["other", "other", "a", "a", "b", "c"]
    with pytest.warns(UserWarning, match="4 categories"):
        row = compute_metrics(
            mask=np.ones((6, 1)),
            rewards=[1, 1, 2, 2, 3, 5],
            group_ids=range(6),
            categories=categories,
            metrics={"max_categories": 2},
        )
    assert [row[f"reward/{label}/raw_reward"] for label in ("%6Fther", "a", "other")] == [1, 2, 4]


def test_a_rewards_own_numbers_average_over_those_that_gave_them_and_collide_with_nothing():
    groups = make_groups([[1.0, -1.0]])
    groups[0].trajectories[0].grade = Grade(
        1.0, True, extras={"raw_reward": 7, "a/raw_reward": 8, "x": 9}
    )
    row = evaluate(METRICS, batch_of(groups, ObjectiveConfig(), 10), Categories("a", 5))
    keys = ("raw_reward", "a/raw_reward", "%72aw_reward", "a%2Fraw_reward", "x")
    assert [row[f"reward/{key}"] for key in keys] == [0.5, 0.5, 7, 8, 9]


def test_load_and_speed():
    groups = make_groups([[1.0, -1.0], [1.0, -1.0]])
    batch = batch_of(groups, ObjectiveConfig(aggregation="fixed_length"), 10)
    batch.token["entropy"] = np.ones(batch.counts.sum())
    batch.sample.update(
        prompt_length=np.array([10.0, 10, 20, 20]),
        response_length=np.array([1.0, 9, 2, 28]),
        seconds=np.array([1.0, 5, 2, 4]),
    )
    batch.seconds = Values(step=10, gen=4, adv=0.1, update_actor=3, old_log_prob=1)
    batch.step = Values(
        world_size=2,
        ranks=[1, 1, 1, 0],
        peak_flops=100,
        sampled_tokens=40,
        training_flops=180,
        scoring_flops=20,
        prompt_limit=20,
        response_limit=50,
    )
    row = evaluate(METRICS, batch, Categories([], 5))
    expected = {
        "perf/throughput": 5,
        "perf/mfu/actor": 0.25,
        "perf/mfu/actor_infer": 0.1,
        "timing_per_token_ms/gen": 100,
        "timing_per_token_ms/adv": 1,
        "timing_per_token_ms/update_actor": 30,
        "global_seqlen/min": 30,
        "global_seqlen/max": 70,
        "global_seqlen/mean": 50,
        "global_seqlen/minmax_diff": 40,
        "global_seqlen/balanced_min": 48,
        "global_seqlen/balanced_max": 52,
        "prompt_length/clip_ratio": 0.5,
        "timing_s/agent_loop/slowest/response_length": 9,
        "timing_s/agent_loop/generate_sequences/mean": 3,
        "num_turns/mean": 2,
        "actor/entropy": batch.counts.sum() / 200,
    }
    assert {key: row[key] for key in expected} == pytest.approx(expected)


def test_repetition():
    noise = "".join(map(chr, np.random.default_rng(0).integers(97, 123, 1000)))
    assert repeats_itself(noise + "again " * 200, 1000)
    assert not repeats_itself("again " * 200 + noise, 1000) and not repeats_itself("a" * 1000, 1000)


def test_tensors_of_any_dtype_are_taken_and_wrong_shapes_are_named():
    arguments = draw(0)
    arguments["old_logprobs"] = torch.tensor(arguments["old_logprobs"]).bfloat16().double().numpy()
    tensors = {k: v if k == "categories" else torch.tensor(v) for k, v in arguments.items()}
    tensors["old_logprobs"] = tensors["old_logprobs"].bfloat16().requires_grad_()
    assert compute_metrics(**tensors) == compute_metrics(**arguments)
    with pytest.raises(ValueError, match=r"rewards has shape \(3,\)"):
        compute_metrics(**arguments | {"rewards": [1, 2, 3]})


def test_the_metrics_need_neither_torch_nor_an_engine():
    code = (
        "import sys; from glassloop.metrics import compute_metrics as f;"
        "assert f(mask=[[1]], rewards=[1], group_ids=[0]);"
        "assert not {'torch', 'vllm', 'deepspeed', 'transformers', 'wandb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
