"""A term that is added to loss.py gets autograd's gradient, whatever it declares."""

import logging
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.tiny import configure, make_groups, plain_scores
from support.updates import (
    ADVANTAGES,
    assert_plain_gradient,
    error,
    first_gradient,
    flat,
    start,
    update,
)

from glassloop.trainer import loss
from glassloop.trainer.gradient_check import with_safe_shortcuts
from glassloop.trainer.loss import Term, loss_terms


def sequence_term(tokens, config):
    """It ties a sample's tokens together, reads the entropy, and ignores the advantage."""
    return 0.01 * tokens.sequence_sum(tokens.logprobs).square() * tokens.entropy


def assert_gradient_with_sequence_term(policy, plain):
    groups = make_groups(ADVANTAGES)
    stats = update(policy, groups)
    assert stats["loss"] == pytest.approx(stats["terms"]["pg_loss"] + stats["terms"].get("new", 0))
    samples = [(group, t) for group in groups for t in group.trajectories]
    total = 0
    for group, t in samples:
        logprobs, entropy = plain_scores(plain.model, group.prompt_ids, t.response_ids, 0.7)
        total += -t.advantage * logprobs.sum() + 0.01 * logprobs.sum() ** 2 * entropy.sum()
    (total / sum(len(t.response_ids) for _, t in samples)).backward()
    assert error(first_gradient(policy), flat(p.grad for p in plain.model.parameters())) < 2e-5


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING)
    return lambda: [text for text in caplog.messages if "shortcuts" in text]


@pytest.mark.slow
@pytest.mark.parametrize("declared", [{}, {"tokenwise": True}, {"needs_advantage": True}])
def test_a_new_sequence_level_term(cluster, models, monkeypatch, warnings, declared):
    new = Term("new", 1.0, sequence_term, **declared)
    monkeypatch.setattr("glassloop.trainer.update.loss_terms", lambda o: [*loss_terms(o), new])
    policy, plain = start(cluster, models(), "objective.importance=none")
    assert len(warnings()) == len(declared)
    assert_gradient_with_sequence_term(policy, plain)


@pytest.mark.slow
def test_a_built_in_term_that_is_edited_in_place(cluster, models, monkeypatch, warnings):
    clipped = loss.ppo_loss
    monkeypatch.setattr(loss, "ppo_loss", lambda *args: clipped(*args) + sequence_term(*args))
    policy, plain = start(cluster, models(), "objective.importance=none")
    assert len(warnings()) == 1
    assert_gradient_with_sequence_term(policy, plain)


@given(
    st.fixed_dictionaries(
        {
            "ratio": st.sampled_from(["token", "sequence"]),
            "importance": st.sampled_from(["none", "token", "sequence"]),
            "importance_mode": st.sampled_from(["truncate", "mask"]),
            "aggregation": st.sampled_from(["token_mean", "sequence_mean", "fixed_length"]),
            "kl_estimator": st.sampled_from(["k1", "k2", "k3"]),
            **dict.fromkeys(["policy_weight", "kl_coef"], st.sampled_from([0, 0.3])),
            **dict.fromkeys(["entropy_coef", "distill_weight"], st.sampled_from([0, 0.3])),
        }
    ).filter(lambda objective: objective["policy_weight"] or objective["distill_weight"])
)
def test_the_built_in_shortcuts_are_right_and_kept(cluster, objective):
    config = configure("m", "teacher.model=t", f"objective={objective}")
    terms = loss_terms(config.objective)
    assert with_safe_shortcuts(terms, config, cluster) == terms


@pytest.mark.slow
def test_sequence_importance_weights_in_a_first_update(cluster, models, warnings):
    """The engine is close to the trainer here, so that no weight is hidden by its cap."""
    policy, plain = start(cluster, models(), "objective.importance=sequence")
    groups = make_groups(ADVANTAGES)
    for group in groups:
        for t in group.trajectories:
            logprobs, _ = plain_scores(plain.model, group.prompt_ids, t.response_ids, 0.7)
            t.rollout_logprobs = logprobs.detach().float().numpy() + 0.02
    assert_plain_gradient(policy, plain, groups)
    assert not warnings()


@pytest.mark.parametrize(
    "function",
    [
        # In a first update, the old log-probs are the ones that the head is still filling in.
        lambda tokens, _: tokens.logprobs * tokens.sequence_sum(tokens.old_logprobs),
        # The log-probs that are not filled in yet are 0, so this shortcut gives NaN.
        lambda tokens, _: tokens.logprobs * tokens.sequence_sum((-tokens.logprobs).log()),
        lambda tokens, _: (
            tokens.sequence_sum(tokens.logprobs) ** 2 if tokens.rollout_logprobs is None else None
        ),
    ],
    ids=["first update", "not finite", "off-policy"],
)
def test_a_shortcut_that_is_wrong_in_only_one_way_is_found(cluster, function):
    terms = [Term("new", 1.0, function, tokenwise=True)]
    config = configure("m", "objective={sft_weight: 1, on_policy_fraction: 0.5}")
    assert not with_safe_shortcuts(terms, config, cluster)[0].tokenwise


def test_a_random_term_is_not_taken_for_a_wrong_one(cluster):
    noisy = Term("noisy", 1.0, lambda tokens, _: tokens.logprobs * torch.rand_like(tokens.mask))
    config = configure("m")
    terms = [*loss_terms(config.objective), noisy]
    assert with_safe_shortcuts(terms, config, cluster) == terms


def test_a_wrong_shortcut_on_the_divergence_is_found(cluster):
    config = configure("m", "teacher.model=t", "objective={policy_weight: 0, distill_weight: 1}")
    *others, distill = sorted(loss_terms(config.objective), key=lambda term: term.needs_teacher)
    tied = replace(distill, function=lambda tokens, _: tokens.sequence_sum(tokens.divergence) ** 2)
    assert not with_safe_shortcuts([*others, tied], config, cluster)[-1].tokenwise
