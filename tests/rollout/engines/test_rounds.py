"""The shortcuts in a round of decoding, against vLLM's own way, in a real engine."""

from contextlib import closing

import numpy as np
import pytest
import torch
from support.tiny import END, EOS, configure, open_model, plain_scores
from transformers import AutoConfig

from glassloop.rollout.engines.base import Request, Sampling
from glassloop.rollout.engines.vllm_engine import VllmEngine

pytestmark = [pytest.mark.slow, pytest.mark.cpu_vllm]

CONTEXT = 160


def requests(seed):
    """They end by an id, a text, their own limit or the context, and some share a prompt."""
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(0, 256, rng.integers(1, 100)).tolist() for _ in range(6)]
    for number in range(24):
        limit, stop = int(rng.integers(1, 140)), ("e", "ab") * (number % 3 == 0)
        sampling = Sampling(limit, 1.3, stop=stop, stop_ids=(EOS, END) * (number % 2))
        yield Request(f"{seed}-{number}", prompts[number % 6], sampling, number)


def play(engine, seed, abort_after):
    asked, done = list(requests(seed)), []
    for request in asked:
        engine.submit(request)
    for _ in range(abort_after):
        done += engine.poll()
    left = {request.id for request in asked} - {completion.id for completion in done}
    done += engine.abort(sorted(left))
    engine.poll()  # The asynchronous scheduler still has a round in flight.
    return asked, sorted(done, key=lambda completion: int(completion.id.partition("-")[2]))


@pytest.mark.parametrize(("kind", "asynchronous"), [("mistral", False), ("llama", True)])
def test_the_shortcuts_change_no_completion(models, monkeypatch, kind, asynchronous):
    from vllm.platforms.cpu import CpuPlatform

    update_config = CpuPlatform.check_and_update_config

    def choose_scheduler(config):
        update_config(config)
        config.scheduler_config.async_scheduling = asynchronous

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(choose_scheduler))
    # The cache is so small that requests are pre-empted.
    config = configure(models(kind), "rollout.engine_args.num_gpu_blocks_override=24")
    shape, model = AutoConfig.from_pretrained(models(kind)), open_model(models(kind))
    with closing(VllmEngine(config, shape, torch.float32, CONTEXT)) as engine:
        scheduler = engine.llm.llm_engine.engine_core.engine_core.scheduler
        counts = {"_update_request_with_output": 0, "_preempt_request": 0}
        for name in counts:

            def counted(*given, name=name, call=getattr(scheduler, name), **named):  # noqa: B008
                counts[name] += 1
                return call(*given, **named)

            setattr(scheduler, name, counted)
        cases = [(0, 600), (1, 30)]
        quick = [play(engine, *case) for case in cases]
        tokens = sum(len(c.token_ids) for _, done in quick for c in done)
        assert counts["_update_request_with_output"] < tokens / 5
        assert counts["_preempt_request"] or kind == "mistral"
        del scheduler.update_from_output, scheduler.kv_cache_manager.allocate_slots
        assert engine.llm.reset_prefix_cache()  # This fails if a block has been leaked.
        own = [play(engine, *case) for case in cases]

    assert {c.finish_reason for _, done in quick for c in done} == {"stop", "length", "abort"}
    for (asked, done), (_, expected) in zip(quick, own, strict=True):
        for request, ours, theirs in zip(asked, done, expected, strict=True):
            shared = min(len(ours.token_ids), len(theirs.token_ids))
            assert ours.token_ids[:shared] == theirs.token_ids[:shared]
            if "abort" not in (ours.finish_reason, theirs.finish_reason):
                assert (ours.token_ids, ours.finish_reason) == (
                    theirs.token_ids,
                    theirs.finish_reason,
                )
            if ours.token_ids:
                plain, _ = plain_scores(model, request.prompt_ids, ours.token_ids, 1.3)
                assert ours.logprobs == pytest.approx(plain.tolist(), abs=1e-4)
