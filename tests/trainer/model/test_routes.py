"""Packing, attention and the chunked head, and the start-up check that chooses among them."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.tiny import VOCAB, configure, make_groups, make_tokenizer, open_model, plain_scores

from glassloop import UserError
from glassloop.configs.schema import TrainConfig
from glassloop.trainer.model.attention import SharedPrompts
from glassloop.trainer.model.head import ChunkedHead, HeadLoss
from glassloop.trainer.model.logprob_model import ForwardMode, LogprobModel, load_model
from glassloop.trainer.model.packing import DUMMY_SAMPLE, fed, pack, plan, row_tokens, sample_of
from glassloop.trainer.model.probe import take_best_route
from glassloop.trajectory import Sample

CPU = torch.device("cpu")


def open_scorer(folder, dtype="float32"):
    return LogprobModel(
        load_model(configure(folder, f"model.dtype={dtype}").model, CPU), 0.7, chunk=5
    )


def samples_of(groups):
    return [
        Sample(0, g.group_id, g.prompt_ids, t.response_ids, t)
        for g in groups
        for t in g.trajectories
    ]


def assert_own_scores(scorer, model, route, samples, backward=False):
    """With `backward`, both models get the gradient of one random mix of the scores."""
    scorer.take(route)
    ((batch,),) = plan(samples, 10_000, 1, route.shares_prompts)
    plain = [plain_scores(model, s.prompt_ids, s.response_ids, 0.7) for row in batch for s in row]
    expected = torch.cat([torch.stack(pair) for pair in plain], dim=1)
    mix = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    loss = HeadLoss(lambda c: (mix * torch.stack([*c.values()])).sum(), tokenwise=True)
    found, value = scorer(pack(batch, route.shares_prompts, CPU), None, loss if backward else None)
    if backward:
        (2 * value).backward()
        (2 * mix * expected).sum().backward()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    for ours, theirs in zip(scorer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=6e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "route", "reason"),
    [
        *(
            (kind, ForwardMode.SHARED, "")
            for kind in ("llama", "qwen2", "qwen3", "mistral", "gemma2", "gpt2", "phi", "moe")
        ),
        ("scaled_head", ForwardMode.PLAIN, "head is not a plain linear layer"),
        ("recurrent", ForwardMode.ROWS, "conv layers cannot share"),
        ("delta_net", ForwardMode.ROWS, "linear_attention layers cannot share"),
        ("own_attention", ForwardMode.ROWS, "do not keep packed samples apart"),
    ],
)
def test_each_model_takes_a_route_that_gives_its_own_gradient(cluster, models, kind, route, reason):
    scorer, model = open_scorer(models(kind)), open_model(models(kind))
    for each in scorer, open_scorer(models(kind), "bfloat16"):
        said = take_best_route(each, make_tokenizer(), cluster, TrainConfig())
        assert each.route is route and reason in said and ("because" in said) == bool(reason)

    assert_own_scores(scorer, model, route, samples_of(make_groups([[0] * 4] * 3)), backward=True)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2"])
@torch.no_grad()
def test_flex_attention_has_the_same_mask(models, kind):
    """Forward only: on a CPU, torch has no backward pass for it."""
    samples = samples_of(make_groups([[0] * 4] * 3, longest=40))
    assert sum(fed(sample) for sample in samples) > 128
    assert_own_scores(
        open_scorer(models(kind)), open_model(models(kind)), ForwardMode.FLEX, samples
    )


@torch.no_grad()
def test_a_window_that_the_architecture_ignores_is_ignored(models):
    """The start-up check is too short to reach it."""
    folder, samples = models("stray_window"), samples_of(make_groups([[0] * 3], longest=200))
    assert max(fed(sample) for sample in samples) > 100
    assert_own_scores(open_scorer(folder), open_model(folder), ForwardMode.SHARED, samples)


def test_damaged_weights_are_the_users_to_fix(models, tmp_path):
    shutil.copytree(models(), tmp_path / "cut")
    os.truncate(tmp_path / "cut" / "model.safetensors", 5000)
    with pytest.raises(UserError, match="Cannot load"):
        open_scorer(tmp_path / "cut")


@pytest.mark.parametrize(("tokenwise", "products"), [(True, 3), (False, 4)])
def test_the_head_makes_logits_once_and_a_chunk_at_a_time(tokenwise, products):
    head = ChunkedHead(torch.nn.Linear(8, 1000, bias=False), softcap=None, chunk=16)
    hidden, targets = torch.randn(200, 8, requires_grad=True), torch.zeros(200, dtype=torch.long)
    loss = HeadLoss(lambda columns: columns["logprobs"].sum(), tokenwise=tokenwise)
    with torch.profiler.profile(record_shapes=True) as profile:
        head(hidden, targets, 1.0, None, loss)[1].backward()
    events = profile.events()
    assert sum(e.name in ("aten::mm", "aten::addmm_") for e in events) == products * 13
    assert max(np.prod(shape) for e in events for shape in e.input_shapes) == 16 * 1000


def test_reading_a_chunk_in_blocks_changes_nothing(models, monkeypatch):
    monkeypatch.setattr("glassloop.trainer.model.head.BLOCK", 2 * VOCAB)
    scorer, model = open_scorer(models("gemma2")), open_model(models("gemma2"))
    assert_own_scores(
        scorer, model, ForwardMode.SHARED, samples_of(make_groups([[0] * 4])), backward=True
    )


def test_attention_has_no_mask_over_a_group_or_a_long_response():
    batch = [[sample_of(np.zeros(20), np.zeros(size)) for size in (11, 11, 500, 5000)]]
    packed = pack(batch, True, CPU)
    layout, x = (
        SharedPrompts(packed, use_flex=False),
        torch.zeros(1, 1, packed.input_ids.numel(), 4),
    )
    assert layout.attend(x, x, x, 1.0, None, None).shape == (1, x.shape[2], 1, 4)
    assert not layout._masks
    # A window that covers everything takes the way that a GPU's SDPA does.
    assert layout.attend(x, x, x, 1.0, 10_000, None).shape == (1, x.shape[2], 1, 4)
    assert [mask.shape for mask in layout._masks.values()] == [(10, 30)]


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
            samples.append(
                replace(
                    sample_of(np.zeros(prompt), np.zeros(size), len(samples)), group_id=str(group)
                )
            )
    plans = plan(samples, budget, ranks, share)
    assert len(plans) == ranks and len({len(batches) for batches in plans}) == 1
    batches = [batch for own in plans for batch in own]
    placed = [s.index for batch in batches for row in batch for s in row if s is not DUMMY_SAMPLE]
    assert sorted(placed) == list(range(len(samples)))
    for batch in batches:
        assert all(len({sample.group_id for sample in row}) == 1 for row in batch)
        alone = sum(map(len, batch)) == 1
        assert alone or pack(batch, share, CPU).input_ids.numel() <= budget


def test_a_prompt_is_fed_once_and_ranks_get_equal_work():
    samples = [
        replace(sample_of(np.zeros(100), np.zeros(11), i), group_id=str(i // 8)) for i in range(32)
    ]
    for ranks, tokens in ((1, 4 * 180), (2, 2 * 180), (8, 140)):
        loads = [
            sum(row_tokens(row) for b in own for row in b)
            for own in plan(samples, 999, ranks, True)
        ]
        assert loads == [tokens] * ranks
