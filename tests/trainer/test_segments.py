"""An update on an agent's episodes, against one that knows only the engine's requests.

It also runs on two ranks.
"""

import numpy as np
import pytest
import torch
from support import chat_agents
from support.plain import divergence, sample_losses
from support.tiny import open_model, plain_logprobs
from support.updates import error, first_gradient, flat, start, update

from glassloop.advantages import assign_advantages
from glassloop.metrics.batch import batch_of
from glassloop.rollout.engines.base import Sampling
from glassloop.rollout.engines.transformers_engine import TransformersEngine
from glassloop.rollout.episode import EpisodeContext
from glassloop.rollout.tokenizer import ChatTokenizer
from glassloop.trajectory import Problem

pytestmark = pytest.mark.slow

ESTIMATOR = """
import numpy as np

def by_turn(groups):
    episodes = [t for group in groups for t in group.trajectories]
    assert all(len(t.tokens["old_logprobs"]) == len(t.response_ids) for t in episodes)
    return [np.where(t.exchange.turns == 1, t.advantage, 0.0) for t in episodes]
"""


def sample(config, cluster):
    chat = ChatTokenizer(config.model, config.data)
    engine = chat_agents.Recording(
        TransformersEngine(open_model(config.model.name), chat.tokenizer, cluster.device)
    )
    context = EpisodeContext(config, chat, None, Sampling(6, 0.7, stop_ids=chat.stop_ids), 400, 0)
    problems = [Problem(name, "made", None, name, None, {"prompt": name}) for name in "abc"]
    groups = chat_agents.play(engine, context, chat_agents.busy, problems, 3)
    for group in groups:
        assign_advantages(group, config)
    return chat, groups, engine.turns


def plain_turn(plain, request, completion, advantage, teacher_context):
    o, ids = plain.config.objective, completion.token_ids
    student, reference, teacher = (
        plain_logprobs(model, context, ids, temperature)
        for model, context, temperature in [
            (plain.model, request.prompt_ids, 0.7),
            (plain.reference, request.prompt_ids, 0.7),
            (plain.teacher, teacher_context, o.temperature),
        ]
    )
    cur, ref = (own[range(len(ids)), ids] for own in (student, reference.detach()))
    losses = sample_losses(
        cur, cur.detach(), None, ref, -(student.exp() * student).sum(-1), advantage, o
    )
    if not o.distill_weight:
        return losses
    own = plain_logprobs(plain.model, request.prompt_ids, ids, o.temperature)
    rows = zip(own.exp(), teacher.exp().detach(), ids, strict=True)
    return losses + o.distill_weight * torch.stack([divergence(*row, o) for row in rows])


def teacher_context(chat, t, turn, context):
    """The context that the student saw, with the hint in its segment's prompt."""
    if not t.hint:
        return context
    number = next(n for n, s in enumerate(t.exchange.segments) if turn in t.exchange.turns[s.span])
    prompt = (t.hint.prompt_ids, *t.hint.later_prompts)[number]
    assert chat.decode(prompt).count("Try harder.") == 1
    return [*prompt, *context[len(t.exchange.segments[number].opening.ids) :]]


@pytest.mark.parametrize(
    "settings",
    [
        "objective={aggregation: token_mean, kl_coef: 0.1, entropy_coef: 0.01}",
        "objective={aggregation: sequence_mean} train={zero_stage: 3, micro_batch_tokens: 100}",
        "objective={aggregation: fixed_length, step_advantage: 'ESTIMATOR:by_turn'}",
        "objective={aggregation: sequence_mean, distill_weight: 0.5} teacher={model: TEACHER}",
        "objective={distill_weight: 1} teacher={self_distill: true, feedback: always}",
    ],
)
def test_the_gradient_is_the_plain_one(cluster, models, tmp_path, settings):
    (tmp_path / "estimator.py").write_text(ESTIMATOR)
    settings = settings.replace("ESTIMATOR", f"{tmp_path}/estimator.py")
    overrides = settings.replace("TEACHER", str(models("teacher"))).replace("} ", "}\n").split("\n")
    policy, plain = start(
        cluster, models(), chat_agents.BUSY, "objective.importance=none", *overrides
    )
    config, o = policy.config, policy.config.objective
    chat, *sampled = sample(config, cluster)
    groups, turns = cluster.gather(sampled)[0]
    episodes = {(g.group_id, t.repetition_id): t for g in groups for t in g.trajectories}
    advantages = {key: t.advantage for key, t in episodes.items()}
    assert {len(t.exchange.segments) for t in episodes.values()} == {1, 4}
    stats = update(policy, groups)

    losses = []
    for key, t in episodes.items():
        own = []
        for number, (request, completion) in enumerate(turns[key]):
            advantage = advantages[key] * (number == 1 or not o.step_advantage)
            context = teacher_context(chat, t, number, request.prompt_ids)
            own.append(plain_turn(plain, request, completion, advantage, context))
        losses.append(torch.cat(own))
        assert t.tokens["old_logprobs"][t.loss_mask] == pytest.approx(
            t.rollout_logprobs[t.loss_mask], abs=1e-4
        )
    loss = {
        "token_mean": torch.cat(losses).mean(),
        "sequence_mean": torch.stack([own.mean() for own in losses]).mean(),
        "fixed_length": torch.cat(losses).sum() / (9 * config.rollout.response_limit()),
    }[o.aggregation]
    loss.backward()
    assert error(first_gradient(policy), flat(p.grad for p in plain.model.parameters())) < 1e-4
    assert stats["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert len(stats["ranks"]) == 27


def test_the_metrics_take_a_sequences_ratio_over_a_segment_as_the_loss_does(cluster, models):
    policy, _ = start(
        cluster, models(), chat_agents.BUSY, "objective={ratio: sequence, importance: sequence}"
    )
    groups, rng, ratios, weights = (
        sample(policy.config, cluster)[1],
        np.random.default_rng(0),
        [],
        [],
    )
    for t in (t for group in groups for t in group.trajectories):
        gap, change = rng.normal(0, 0.1, (2, len(t.response_ids)))
        t.tokens = {
            "old_logprobs": t.rollout_logprobs + gap,
            "logprobs": t.rollout_logprobs + gap + change,
        }
        for span in (segment.span for segment in t.exchange.segments):
            mask = t.loss_mask[span]
            ratios += [np.exp(change[span][mask].mean())] * mask.sum()
            weights += [np.exp(gap[span][mask].sum())] * mask.sum()
    batch = batch_of(groups, policy.config.objective, 100)
    assert batch.size == 9
    assert batch.ratio == pytest.approx(ratios) and batch.weight == pytest.approx(weights)
