"""What only a GPU does by default, forced on a CPU. test_gpu.py runs it on a real card."""

from functools import partial

import pytest
import torch
from support.runs import read_steps, train, write_task
from support.tiny import configure, make_groups, make_tokenizer
from support.updates import ADVANTAGES, assert_plain_gradient, start, update
from torch.nn.attention import flex_attention

from glassloop.trainer.model import attention, probe
from glassloop.trainer.model import logprob_model as scorer
from glassloop.trainer.model.logprob_model import ForwardMode, LogprobModel, load_model

pytestmark = pytest.mark.slow


@pytest.fixture
def flex(monkeypatch):
    """Without Inductor's kernels, torch has a backward pass for flex attention on any device."""
    for_device = attention._for_device.__wrapped__
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(probe, "can_train_with_flex", lambda _: True)
    functions = flex_attention.flex_attention, flex_attention.create_block_mask
    as_on_a_gpu = {function: for_device(function, True) for function in functions}
    monkeypatch.setattr(attention, "_for_device", lambda function, _: as_on_a_gpu[function])
    reader = scorer._compiled_reader.__wrapped__()
    monkeypatch.setattr(scorer, "_compiled_reader", lambda: reader)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    yield
    torch.compiler.reset()


def test_compiled_flex_has_the_plain_gradient_and_few_graphs(cluster, models, flex):
    settings = "train={compile: true, head_chunk_tokens: 512}", "objective.distill_weight=1"
    policy, plain = start(cluster, models(), *settings, f"teacher.model={models('untied')}")
    assert policy.route is ForwardMode.FLEX and policy.optimizer.engine.module.compiled
    assert_plain_gradient(policy, plain, make_groups(ADVANTAGES, longest=60))
    update(policy, make_groups(ADVANTAGES, seed=1, longest=90), 2)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for step, longest in enumerate((50, 120, 200), 3):
        update(policy, make_groups(ADVANTAGES, seed=step, longest=longest), step)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] <= graphs + 2 < 40


@pytest.mark.cpu_vllm
def test_a_bfloat16_run_on_flex_with_the_asynchronous_scheduler(
    models, tmp_path, flex, monkeypatch, capfd
):
    """That scheduler has a batch in flight when requests are aborted, and as the engine sleeps."""
    from vllm.platforms.cpu import CpuPlatform

    update_config = CpuPlatform.check_and_update_config

    def keep_asynchronous(config):
        update_config(config)
        config.scheduler_config.async_scheduling = True

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keep_asynchronous))
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    schedule, rounds = AsyncScheduler.schedule, []
    monkeypatch.setattr(AsyncScheduler, "schedule", lambda *a: rounds.append(1) or schedule(*a))

    task = [f"model.name={models()}", *write_task(tmp_path), "data.eval=null"]
    task += ["rollout={carry_over: true, sleep: true, stop: [a, e], max_new_tokens: 100}"]
    steps = read_steps(
        train(task, tmp_path / "run", "model.dtype=bfloat16", "metrics.report=false")
    )
    assert "on flex attention" in capfd.readouterr().out and len(rounds) > 100
    assert any(row["rollout/stale_token_frac"] for row in steps.values())
    for row in steps.values():
        assert row["train_inference_mismatch/fresh_logprob_abs_diff"] < 0.02
    assert steps[1]["policy_shift/update_kl"] > 0.02  # so that a stale engine would have shown


def test_a_model_in_host_memory_is_probed_on_its_first_layers(cluster, models):
    config = configure(models("deep"))
    own = LogprobModel(load_model(config.model, cluster.device), 1.0, 64)
    names = [name for name, _ in own.model.named_parameters()]
    with probe.first_layers_on(cluster.device, own):
        assert len(own.layers()) == probe.FEW_LAYERS
        probe.take_best_route(own, make_tokenizer(), cluster, config.train)
    assert own.route is ForwardMode.SHARED
    assert [name for name, _ in own.model.named_parameters()] == names
