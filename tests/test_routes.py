"""Packing, attention and the chunked head, and the start-up check that chooses among them."""

import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import configure, make_groups, make_tokenizer, open_model, plain_scores

from glassloop import UserError
from glassloop.trainer.head import ChunkedHead
from glassloop.trainer.packing import FILLER, Sample, pack, plan, row_tokens
from glassloop.trainer.probe import choose_route
from glassloop.trainer.scorer import Route, Scorer, load_model

CPU = torch.device("cpu")


def open_scorer(folder, dtype="float32"):
    return Scorer(load_model(configure(folder, f"model.dtype={dtype}").model, CPU), 0.7, chunk=5)


def samples_of(groups):
    return [
        Sample(0, g.group_id, g.prompt_ids, t.response_ids) for g in groups for t in g.trajectories
    ]


def score_both_ways(scorer, model, route, samples):
    scorer.take(route)
    ((batch,),) = plan(samples, 10_000, 1, route.shares_prompts)
    found = scorer(pack(batch, route.shares_prompts, CPU))
    plain = [plain_scores(model, s.prompt_ids, s.response_ids, 0.7) for row in batch for s in row]
    return torch.stack(found), torch.cat([torch.stack(pair) for pair in plain], dim=1)


@pytest.mark.parametrize(
    ("kind", "route", "reason"),
    [
        *(
            (kind, Route.SHARED, "")
            for kind in ("llama", "qwen2", "mistral", "gemma2", "gpt2", "phi", "moe")
        ),
        ("scaled_head", Route.PLAIN, "head is not a plain linear layer"),
        ("recurrent", Route.ROWS, "conv layers cannot share"),
        ("own_attention", Route.ROWS, "do not keep packed samples apart"),
    ],
)
def test_each_model_takes_a_route_that_gives_its_own_gradient(models, kind, route, reason):
    scorer, model = open_scorer(models(kind)), open_model(models(kind))
    chosen, why = choose_route(scorer, make_tokenizer())
    assert chosen is route and reason in why and bool(why) == bool(reason)
    assert choose_route(open_scorer(models(kind), "bfloat16"), make_tokenizer())[0] is route

    found, expected = score_both_ways(scorer, model, route, samples_of(make_groups([[0] * 4] * 3)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
    for scores in (found, expected):
        (scores * weights).sum().backward()
    for ours, theirs in zip(scorer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=3e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2"])
@torch.no_grad()
def test_flex_attention_has_the_same_mask(models, kind):
    """Forward only: on a CPU, torch has no backward pass for it."""
    samples = samples_of(make_groups([[0] * 4] * 3, longest=40))
    assert sum(sample.fed for sample in samples) > 128
    found, expected = score_both_ways(
        open_scorer(models(kind)), open_model(models(kind)), Route.FLEX, samples
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_window_that_the_architecture_ignores_is_ignored(models):
    """The start-up check is too short to reach it."""
    folder, samples = models("stray_window"), samples_of(make_groups([[0] * 3], longest=200))
    assert max(sample.fed for sample in samples) > 100
    found, expected = score_both_ways(
        open_scorer(folder), open_model(folder), Route.SHARED, samples
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_damaged_weights_are_the_users_to_fix(models, tmp_path):
    shutil.copytree(models(), tmp_path / "cut")
    os.truncate(tmp_path / "cut" / "model.safetensors", 5000)
    with pytest.raises(UserError, match="Cannot load"):
        open_scorer(tmp_path / "cut")


def test_the_head_keeps_no_logits_for_the_backward_pass():
    head = ChunkedHead(torch.nn.Linear(8, 1000), softcap=None, chunk=16)
    hidden, kept = torch.randn(200, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), lambda t: t):
        head(hidden, torch.zeros(200, dtype=torch.long), 1.0)
    assert 0 < sum(kept) <= 200 * (8 + 2)


@given(
    st.lists(
        st.tuples(st.integers(1, 30), st.lists(st.integers(1, 40), min_size=1, max_size=6)),
        min_size=1,
        max_size=6,
    ),
    st.integers(1, 150),
    st.integers(1, 4),
    st.booleans(),
)
def test_a_plan_holds_each_sample_once_within_the_budget(shapes, budget, ranks, share):
    samples = []
    for group, (prompt, responses) in enumerate(shapes):
        for size in responses:
            samples.append(Sample(len(samples), str(group), np.zeros(prompt), np.zeros(size)))
    plans = plan(samples, budget, ranks, share)
    assert len(plans) == ranks and len({len(batches) for batches in plans}) == 1
    batches = [batch for own in plans for batch in own]
    placed = [s.index for batch in batches for row in batch for s in row if s is not FILLER]
    assert sorted(placed) == list(range(len(samples)))
    for batch in batches:
        assert all(len({sample.group for sample in row}) == 1 for row in batch)
        alone = sum(map(len, batch)) == 1
        assert alone or pack(batch, share, CPU).input_ids.numel() <= budget


def test_a_prompt_is_fed_once_and_ranks_get_equal_work():
    samples = [Sample(i, str(i // 8), np.zeros(100), np.zeros(11)) for i in range(32)]
    for ranks, tokens in ((1, 4 * 180), (2, 2 * 180), (8, 140)):
        loads = [
            sum(row_tokens(row) for b in own for row in b)
            for own in plan(samples, 999, ranks, True)
        ]
        assert loads == [tokens] * ranks
