"""What speed rests on, short of timing it: compiling, recomputing, and the count of the work."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT
from support.tiny import VOCAB, make_groups
from support.updates import ADVANTAGES, assert_plain_gradient, start, update

from glassloop.metrics.batch import Values, batch_of
from glassloop.metrics.families import METRICS
from glassloop.metrics.metric import evaluate
from glassloop.metrics.splits import Categories
from glassloop.rollout.engines.vllm_engine import batch_limits

pytestmark = pytest.mark.slow


def groups_of(advantages, prompt, response):
    groups = make_groups(advantages)
    for group in groups:
        group.prompt_ids = np.arange(prompt, dtype=np.int32)
        for t in group.trajectories:
            t.response_ids = np.full(response, t.repetition_id, np.int32)
            t.loss_mask, t.rollout_logprobs = np.ones(response, bool), np.full(response, -5.0)
    return groups


def test_compiled_layers_keep_the_gradient_and_compile_once(cluster, models):
    teacher = f"teacher.model={models('untied')}", "objective.distill_weight=1"
    settings = "train={compile: true, head_chunk_tokens: 512}"
    policy, plain = start(cluster, models(), settings, *teacher)
    assert policy.optimizer.engine.module.compiled
    assert_plain_gradient(policy, plain, make_groups(ADVANTAGES))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 4
    with torch.compiler.set_stance("fail_on_recompile"):
        for step, longest in enumerate((20, 45, 90), 2):
            update(policy, make_groups(ADVANTAGES, seed=step, longest=longest), step)


def test_a_model_that_does_not_compile_trains_as_it_is(cluster, models, monkeypatch, caplog):
    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("no-such-compiler",))
    monkeypatch.setattr("torch._inductor.config.force_disable_caches", True)
    with caplog.at_level("INFO", "glassloop"):
        policy, plain = start(cluster, models("mistral"), "train.compile=true")
    assert "; not compiled (" in caplog.text
    assert_plain_gradient(policy, plain, make_groups(ADVANTAGES))


@pytest.mark.parametrize(
    ("setting", "response", "passes"),
    [
        ("null", 20, [1, 1]),
        ("null", 400, [1, 1]),
        ("null", 600, [2, 1]),
        ("false", 600, [1, 1]),
        ("true", 20, [2, 2]),
    ],
)
def test_a_cpu_recomputes_only_what_exceeds_its_room(cluster, models, setting, response, passes):
    settings = f"train.gradient_checkpointing={setting}", "metrics.update_kl_samples=0"
    policy, plain = start(cluster, models(), "train.head_chunk_tokens=512", *settings)
    calls = []
    for layer in policy.model.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda module, _: calls.append(module.layer_idx))
    assert_plain_gradient(policy, plain, groups_of([[1.0, -1.0, 0.5, 2.0]], 10, response))
    assert [calls.count(0), calls.count(1)] == passes


@pytest.mark.parametrize(("kind", "mlp"), [("llama", 3 * 64 * 96), ("moe", 64 * (4 + 2 * 3 * 32))])
def test_the_work_and_the_savings_are_counted_as_done(cluster, models, kind, mlp):
    policy, _ = start(cluster, models(kind))
    groups = groups_of([[1.0, -1.0, 0.5], [0.0, 0.0]], prompt=10, response=5)
    stats = update(policy, groups)

    def forward(samples):
        attention = 2 * 64 * (2 * 10**2 / 2 + samples * 2 * (4 * 10 + 4**2 / 2))
        layers = 2 * (2 * 64 * 64 + 2 * 64 * 32 + mlp)
        return 2 * (layers * (10 + 4 * samples) + 64 * VOCAB * 5 * samples + attention)

    # The norms' few weights are left out here.
    assert stats["training_flops"] == pytest.approx(3 * forward(3), rel=0.01)
    assert stats["scoring_flops"] == pytest.approx(forward(2), rel=0.01)
    batch = batch_of(groups, policy.config.objective, 100)
    batch.step = Values(stats)
    row = evaluate(METRICS, batch, Categories([], 5))
    assert row["perf/shared_prompt_saved_frac"] == pytest.approx(3 * 10 / (5 * 14))
    assert row["perf/skipped_backward_frac"] == pytest.approx(18 / 40)


@pytest.mark.cpu_vllm
def test_the_benchmark_gives_both_trainers_the_same_work():
    """It exits with an error if either trains on another number of tokens."""
    command = [sys.executable, "-m", "benchmarks.speed", "gkd", "--model=tiny", "--steps=1"]
    root = ROOT
    result = subprocess.run(command, capture_output=True, text=True, cwd=root, timeout=900)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "| gkd | TRL" in result.stdout and "| gkd | glassloop" in result.stdout


@pytest.mark.parametrize(
    ("samples", "given", "expected"),
    [
        (256, {}, []),
        (328, {}, [336]),
        (520, {}, [528, 528]),
        (5000, {}, [1024, 1024]),
        (520, {"cudagraph_capture_sizes": [8]}, [528]),
    ],
)
def test_a_gpu_takes_the_batch_in_one_wave_and_one_graph(samples, given, expected):
    assert list(batch_limits(samples, given).values()) == expected
