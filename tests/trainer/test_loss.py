"""Advantages, losses and the schedule, against values worked out on paper and a plain loop."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.plain import sample_losses
from support.tiny import configure, make_groups

from glassloop.advantages import assign_advantages, group_advantages, has_signal
from glassloop.configs.schema import ObjectiveConfig, TrainConfig
from glassloop.trainer.loss import MinibatchLoss, Tokens, kl_term, loss_terms, token_weights
from glassloop.trainer.model.packing import sample_of
from glassloop.trainer.update import learning_rate, split_into_minibatches
from glassloop.trajectory import Grade


@pytest.mark.parametrize(
    ("rewards", "normalize", "expected"),
    [
        ([1, 0, 0, 0], True, [1.5, -0.5, -0.5, -0.5]),
        ([1, 0, 0, 0], False, [0.75, -0.25, -0.25, -0.25]),
        ([1, None, 0, None], True, [0.5**0.5, 0, -(0.5**0.5), 0]),
    ],
)
def test_advantages(rewards, normalize, expected):
    assert group_advantages(rewards, normalize) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("rewards", [[1.0], [0.1] * 3, [1, None, None, None], [None, None]])
def test_a_group_with_nothing_to_compare_has_exactly_no_advantage(rewards):
    assert group_advantages(rewards, True) == [0.0] * len(rewards)


@pytest.mark.parametrize(("failure", "expected"), [("null", None), ("-1", -1.0)])
def test_penalties_and_failures_shape_the_reward_but_not_the_score(failure, expected):
    (group,) = make_groups([[0] * 5])
    for trajectory, length in zip(group.trajectories, [6, 8, 10, 1, 1], strict=True):
        trajectory.response_ids, trajectory.grade = np.zeros(length), Grade(1.0, True)
    group.trajectories[3].grade, group.trajectories[4].grade = Grade(error="raised"), Grade()
    reward = f"reward={{overlong_buffer: 4, overlong_penalty: 0.5, failure_reward: {failure}}}"
    assign_advantages(group, configure("m", reward, "rollout.max_new_tokens=10"))
    assert [t.reward for t in group.trajectories] == [1, 0.75, 0.5, expected, None]
    assert group.trajectories[0].advantage > 0 == group.trajectories[4].advantage
    assert not has_signal(group)


def test_a_loop_that_was_ended_early_fares_as_if_it_had_run_on():
    (group,) = make_groups([[0] * 3])
    for t, reason in zip(group.trajectories, ["stop", "loop", "length"], strict=True):
        length = 10 if reason == "length" else 2
        t.response_ids, t.loss_mask = np.zeros(length), np.ones(length, bool)
        t.finish_reason, t.grade = reason, Grade(1.0, True)
    settings = "reward.overlong_buffer=4", "objective.mask_truncated=true"
    config = configure("m", "rollout.max_new_tokens=10", *settings)
    assign_advantages(group, config)
    assert [t.reward for t in group.trajectories] == [1, 0, 0]
    (samples,) = split_into_minibatches([group], 1)
    loss = MinibatchLoss(loss_terms(config.objective), config, samples)
    assert [loss.has_gradient(sample) for sample in samples] == [True, False, False]


def token_losses(tokens, config):
    terms = [term for term in loss_terms(config) if term.coefficient]
    return sum(term.coefficient * term.function(tokens, config) for term in terms)


def tokens_of(cur, old, roll, ref, entropy, advantages, lengths):
    sample = torch.repeat_interleave(torch.tensor(lengths))
    advantages = torch.tensor(advantages, dtype=cur.dtype)[sample]
    mask, ids = torch.ones_like(cur), torch.zeros_like(sample)
    return Tokens(cur, entropy, old, roll, ref, advantages, mask, sample, len(lengths), ids)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.25, 2, -2.5, -2.5),
        (1.5, 2, -2.56, 0),
        (0.5, 2, -1, -1),
        (0.5, -2, 1.6, 0),
        (2, -2, 4, 4),
        (5, -2, 6, 0),
    ],
)
def test_clip_higher_and_dual_clip(ratio, advantage, loss, slope):
    cur, zero = torch.tensor([math.log(ratio)], requires_grad=True), torch.zeros(1)
    tokens = tokens_of(cur, zero, zero, None, zero, [advantage], [1])
    found = token_losses(tokens, ObjectiveConfig(clip_high=0.28))
    found.backward()
    assert (found.item(), cur.grad.item()) == pytest.approx((loss, slope))


def test_kl_estimators():
    cur, ref = torch.tensor([-1.0, -50.0]), torch.tensor([-2.0, 0.0])
    tokens = tokens_of(cur, cur, cur, ref, cur, [0], [2])

    def estimate(name):
        return kl_term(tokens, ObjectiveConfig(kl_estimator=name))

    assert estimate("k1").tolist() == [1, -50]
    assert estimate("k2").tolist() == [0.5, 1250]
    assert estimate("k3").tolist() == pytest.approx([1 / math.e, 10])


@pytest.mark.parametrize(
    ("aggregation", "first", "last"),
    [
        ("token_mean", 1 / 8, 1 / 8),
        ("sequence_mean", 1 / 4, 1 / 12),
        ("fixed_length", 1 / 30, 1 / 30),
    ],
)
def test_token_weights(aggregation, first, last):
    samples = [sample_of(np.zeros(1), np.zeros(length)) for length in (2, 3, 6)]
    config = configure("m", f"objective.aggregation={aggregation}", "rollout.max_new_tokens=10")
    found = [weights.tolist() for weights in token_weights(samples, samples[::2], config).values()]
    assert found == [[first] * 2, [0] * 3, [last] * 6]
    assert not any(weights.any() for weights in token_weights(samples, [], config).values())


@given(
    st.builds(
        ObjectiveConfig,
        ratio=st.sampled_from(["token", "sequence"]),
        clip_high=st.sampled_from([None, 0.28]),
        dual_clip=st.sampled_from([None, 1.5]),
        importance=st.sampled_from(["none", "token", "sequence"]),
        importance_mode=st.sampled_from(["truncate", "mask"]),
        importance_min=st.sampled_from([None, 0.9]),
        kl_estimator=st.sampled_from(["k1", "k2", "k3"]),
        kl_coef=st.just(0.3),
        entropy_coef=st.sampled_from([0, 0.2]),
    ),
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
    st.integers(0, 999),
)
def test_losses_and_gradients_match_a_plain_loop(config, lengths, seed):
    rng = np.random.default_rng(seed)
    values = torch.tensor(rng.normal(-2, 0.4, (5, sum(lengths))), requires_grad=True)
    advantages = rng.normal(size=len(lengths)).tolist()
    columns = values[0], *values[1:4].detach(), values[4]
    found = token_losses(tokens_of(*columns, advantages, lengths), config)
    parts = zip(*(column.split(lengths) for column in columns), advantages, strict=True)
    expected = torch.cat([sample_losses(*part, config) for part in parts])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), values, retain_graph=True) for x in (found, expected))
    )


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1]), ("linear", [1, 0.7333333, 0.4666667]), ("cosine", [1, 0.8, 0.4])],
)
def test_learning_rate(schedule, after_warmup):
    config = TrainConfig(lr=1, steps=5, warmup_steps=2, schedule=schedule, min_lr_ratio=0.2)
    rates = [learning_rate(step, config) for step in range(1, 6)]
    assert rates == pytest.approx([0.5, 1, *after_warmup])
