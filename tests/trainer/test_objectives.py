"""Per-token advantages and SFT give the plain gradient. test_ranks.py runs this on two ranks."""

import numpy as np
import pytest
import torch
from support.tiny import make_groups, plain_scores
from support.updates import ADVANTAGES, error, first_gradient, flat, start, update

from glassloop import UserError

pytestmark = pytest.mark.slow

CODE = """
import random
import numpy as np

def trajectories(groups): return [t for group in groups for t in group.trajectories]
def each_token(groups):
    # The first sample gets a number. The second's advantages sum to 0, and the third's are all 0.
    first, second, third, *others = trajectories(groups)
    return [0.3, np.append([1, -1], np.zeros(99))[: len(second.loss_mask)], 0 * third.loss_mask] + [
        t.advantage + t.tokens["entropy"] - 5 + t.response_ids % 2 for t in others
    ]
def gap(groups):
    return [t.tokens["teacher_logprobs"] - t.tokens["old_logprobs"] for t in trajectories(groups)]
def noise(groups): return [random.SystemRandom().random() for _ in trajectories(groups)]
def nested(groups): return [[0 for _ in group.trajectories] for group in groups]
def short(groups): return [np.ones(99) for _ in trajectories(groups)]
def none(groups): return [None for _ in trajectories(groups)]
def nothing(groups): pass
def by_id(tokens, config):
    return -(tokens.teacher_logprobs + 6) * (tokens.ids % 3) * tokens.logprobs
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def scores(model, group, trajectory):
    return plain_scores(model, group.prompt_ids, trajectory.response_ids, 0.7)


def weighted_mean(model, weighted):
    """The mean of -weight x log-prob over the model's tokens, from (group, trajectory, weights)."""
    losses = [
        (-torch.as_tensor(weights) * scores(model, group, t)[0])[t.loss_mask]
        for group, t, weights in weighted
    ]
    return torch.cat(losses).mean()


def assert_gradient_of(loss, policy, plain):
    loss.backward()
    assert error(first_gradient(policy), flat(p.grad for p in plain.model.parameters())) < 5e-5


def batch():
    groups = make_groups(ADVANTAGES, seed=3)
    for trajectory in groups[2].trajectories:
        trajectory.loss_mask[1:3] = False
    return groups, [(group, t) for group in groups for t in group.trajectories]


@pytest.mark.parametrize(("tokens", "stage"), [(20, 3), (4096, 2)])
def test_each_token_may_have_its_own_advantage(cluster, models, code, tokens, stage):
    objective = f"objective={{step_advantage: '{code}:each_token', importance: none}}"
    train = f"train={{micro_batch_tokens: {tokens}, zero_stage: {stage}}}"
    policy, plain = start(cluster, models(), objective, train)
    groups, pairs = batch()
    expected = [
        t.advantage + scores(plain.model, g, t)[1].detach().numpy() - 5 + t.response_ids % 2
        for g, t in pairs
    ]
    expected[:3] = 0.3, np.append([1, -1], np.zeros(len(expected[1]) - 2)), 0
    update(policy, groups)
    weighted = [(*pair, own) for pair, own in zip(pairs, expected, strict=True)]
    assert_gradient_of(weighted_mean(plain.model, weighted), policy, plain)
    for _, t, own in weighted:
        assert t.advantage == pytest.approx(np.mean((own * t.loss_mask)[t.loss_mask]), abs=1e-4)


@pytest.mark.parametrize("hook", ["step_advantage: '{}:gap'", "policy_loss: '{}:by_id'"])
def test_hooks_get_the_ids_and_the_teacher_s_logprobs(cluster, models, code, hook):
    objective = f"objective={{{hook.format(code)}, importance: none, temperature: 0.7}}"
    settings = f"teacher.model={models('teacher')}", "train.micro_batch_tokens=30"
    policy, plain = start(cluster, models(), objective, *settings)
    groups, pairs = batch()
    update(policy, groups)
    weighted = []
    for group, t in pairs:
        ours, theirs = (scores(model, group, t)[0] for model in (plain.model, plain.teacher))
        own = theirs - ours if "gap" in hook else (theirs + 6) * torch.tensor(t.response_ids % 3)
        weighted.append((group, t, own.detach()))
    assert_gradient_of(weighted_mean(plain.model, weighted), policy, plain)


def test_all_ranks_train_on_the_same_advantages(cluster, models, code):
    policy, _ = start(cluster, models(), f"objective.step_advantage={code}:noise")
    groups, pairs = batch()
    update(policy, groups)
    found = cluster.gather([t.advantage for _, t in pairs])
    assert found == found[:1] * cluster.size and len(set(found[0])) == len(pairs)


@pytest.mark.parametrize("name", ["nested", "short", "none", "nothing"])
def test_nonsense_from_a_step_s_estimator_never_reaches_the_loss(cluster, models, code, name):
    policy, _ = start(cluster, models(), f"objective.step_advantage={code}:{name}")
    with pytest.raises(UserError, match=r"objective\.step_advantage"):
        update(policy, batch()[0])


def completions(seed):
    groups = make_groups([[0]] * len(ADVANTAGES), seed)
    for (trajectory,) in (group.trajectories for group in groups):
        trajectory.from_data, trajectory.rollout_logprobs = True, None
    return groups


def test_sft_alone_is_the_cross_entropy(cluster, models):
    policy, plain = start(cluster, models(), "objective.sft_weight=2")
    groups = completions(seed=1)
    stats = update(policy, groups)
    loss = weighted_mean(plain.model, [(group, group.trajectories[0], 1) for group in groups])
    assert stats["sft_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_gradient_of(2 * loss, policy, plain)


@pytest.mark.parametrize("aggregation", ["token_mean", "fixed_length"])
def test_sft_adds_to_the_other_terms_and_leaves_them_alone(cluster, models, aggregation):
    objective = f"sft_weight: 0.5, kl_coef: 1, entropy_coef: 0.1, aggregation: {aggregation}"
    settings = f"objective={{{objective}, distill_weight: 1}}", f"teacher.model={models('teacher')}"
    policy, plain = start(cluster, models(), *settings, "train={micro_batch_tokens: 40, lr: 0}")
    groups = batch()[0]
    for group, other in zip(groups[1:], completions(seed=1), strict=False):
        group.demonstration = other.trajectories[0]
    stats = update(policy, groups)
    others, _ = plain.step(groups)  # It leaves its gradient in the model, and SFT's is added.
    sft = weighted_mean(plain.model, [(group, group.demonstration, 1) for group in groups[1:]])
    if aggregation == "fixed_length":
        sft = sft * sum(len(group.demonstration.loss_mask) for group in groups[1:]) / (3 * 256)
    assert stats["loss"] == pytest.approx(others + 0.5 * sft.item(), abs=1e-5)
    assert_gradient_of(0.5 * sft, policy, plain)
