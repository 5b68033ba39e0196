"""Both real engines against the model's own forward pass. test_ranks.py repeats some of it."""

from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.tiny import END, EOS, configure, make_groups, make_tokenizer, open_model, plain_scores
from support.updates import Student, update
from transformers import AutoConfig

from glassloop import UserError
from glassloop.configs.schema import RolloutConfig
from glassloop.rollout.engines.base import Request, Sampling, choose_engine
from glassloop.rollout.engines.transformers_engine import TransformersEngine
from glassloop.rollout.engines.vllm_engine import VllmEngine
from glassloop.trainer.model.logprob_model import load_model

pytestmark = pytest.mark.slow

LONG_PROMPT = list(range(256)) + list(range(44))  # over several blocks of vLLM's prefix cache


@contextmanager
def open_engine(name, folder, cluster, *overrides):
    config = configure(folder, *overrides)
    if name == "vllm":
        engine = VllmEngine(config, AutoConfig.from_pretrained(folder), torch.float32, 400)
    else:
        model = load_model(config.model, cluster.device)
        engine = TransformersEngine(model, make_tokenizer(), cluster.device)
    with closing(engine):
        yield engine


def generate(engine, prompts, sampling, seeds=None):
    for i, prompt in enumerate(prompts):
        engine.submit(Request(str(i), prompt, sampling, seeds[i] if seeds else i))
    done = {}
    while len(done) < len(prompts):
        done |= {completion.id: completion for completion in engine.poll()}
    return [done[str(i)] for i in range(len(prompts))]


def gap(engine, model, temperature=1.0):
    """The worst difference in log-prob between the engine and the model."""
    prompts = [LONG_PROMPT, LONG_PROMPT, [5, 6, 7]]
    completions = generate(engine, prompts, Sampling(12, temperature))
    with torch.no_grad():
        scores = [
            plain_scores(model, prompt, completion.token_ids, temperature)[0].numpy()
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
    return np.abs(np.concatenate(scores) - np.concatenate([c.logprobs for c in completions])).max()


def shaken(folder, seed):
    model = open_model(folder).requires_grad_(False)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="module", params=["vllm", "transformers"])
def started(request, models, cluster):
    with open_engine(request.param, models(), cluster) as engine:
        yield engine


@pytest.fixture
def model(models):
    return open_model(models()).requires_grad_(False)


@pytest.fixture
def engine(started, model):
    started.sync(model, model.named_parameters())
    return started


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.5])
def test_logprobs_are_at_the_sampling_temperature(engine, model, temperature):
    """The model ships top-k 1, a penalty and a temperature."""
    assert gap(engine, model, temperature) < 1e-4


def test_each_request_follows_its_own_seed(engine):
    drawn = [c.token_ids for c in generate(engine, [[1, 2]] * 8, Sampling(20))]
    assert len(set(map(tuple, drawn))) == 8
    again = generate(engine, [[9] * 30, [1, 2]], Sampling(20), seeds=[0, 5])
    assert again[1].token_ids == drawn[5]


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.3}])
def test_logprobs_describe_the_truncated_distribution(engine, model, cut):
    chances, ids = model(torch.tensor([[1, 2]])).logits[0, -1].softmax(-1).sort(descending=True)
    kept = cut.get("top_k") or int((chances.cumsum(0) < cut["top_p"]).sum()) + 1
    expected = dict(
        zip(ids.tolist(), (chances / chances[:kept].sum()).log()[:kept].tolist(), strict=False)
    )
    for completion in generate(engine, [[1, 2]] * 20, Sampling(1, **cut)):
        assert completion.logprobs[0] == pytest.approx(expected[completion.token_ids[0]], abs=1e-4)


def test_more_prompt_tokens_than_the_engine_takes_at_once(engine, model):
    prompts = np.random.default_rng(0).integers(0, 256, (70, 333)).tolist()
    for prompt, completion in zip(prompts, generate(engine, prompts, Sampling(3)), strict=True):
        expected, _ = plain_scores(model, prompt, completion.token_ids)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_greedy_takes_the_likeliest_token(engine, model):
    (completion,) = generate(engine, [[1, 2]], Sampling(6, temperature=0))
    logits = model(torch.tensor([[1, 2, *completion.token_ids]])).logits[0, 1:-1]
    assert logits.argmax(-1).tolist() == completion.token_ids


def test_any_stop_id_is_kept_and_is_no_truncation(engine):
    sampling = Sampling(100, temperature=2.0, stop_ids=(EOS, END))
    completions = generate(engine, [[1, 2]] * 24, sampling)
    for c in completions:
        assert not {EOS, END} & set(c.token_ids[:-1]) and len(c.logprobs) == len(c.token_ids)
        assert c.finish_reason == ("stop" if c.token_ids[-1] in (EOS, END) else "length")
    assert {EOS, END} < {c.token_ids[-1] for c in completions}

    number, stopped = next((i, c) for i, c in enumerate(completions) if c.finish_reason == "stop")
    at_the_limit = replace(sampling, max_new_tokens=len(stopped.token_ids))
    assert generate(engine, [[1, 2]], at_the_limit, [number])[0].finish_reason == "stop"


def test_a_stop_text_ends_the_response_and_stays_in_it(engine):
    (free,) = generate(engine, [[1, 2]], Sampling(200, temperature=2.0))
    letters = [make_tokenizer().decode([token]) for token in free.token_ids]
    at = next(
        i for i in range(3, 199) if (letters[i] + letters[i + 1]).isalnum() and letters[i].isascii()
    )
    sampling = Sampling(200, temperature=2.0, stop=(letters[at] + letters[at + 1],))
    (stopped,) = generate(engine, [[1, 2]], sampling)
    assert (stopped.token_ids, stopped.finish_reason) == (free.token_ids[: at + 2], "stop")


def test_the_prefix_cache_does_not_outlive_a_sync(engine, models):
    moved = shaken(models(), 1)
    assert gap(engine, moved) > 0.1  # and the long prompt is now cached
    engine.sync(moved, moved.named_parameters())
    assert gap(engine, moved) < 1e-4


def test_every_wake_brings_the_current_weights(engine, models):
    """vLLM frees nothing on a CPU, so the test ruins the weights as a GPU would."""
    for step in range(5):
        engine.sleep()
        held = engine.llm.apply_model(lambda m: m)[0] if hasattr(engine, "llm") else engine.model
        for parameter in held.parameters():
            parameter.data.fill_(float("nan"))
        with pytest.raises(RuntimeError, match="asleep"):
            engine.submit(Request("early", [1], Sampling(1), 0))
        moved = shaken(models(), step)
        engine.sync(moved, moved.named_parameters())
        assert gap(engine, moved) < 1e-4


def test_an_abort_returns_the_tokens_so_far(engine, model):
    whole = generate(engine, [[1, 2]], Sampling(30), [7])[0]
    if isinstance(engine, TransformersEngine):
        engine = TransformersEngine(model, make_tokenizer(), model.device, interruptible=True)
    for name, limit in (("short", 5), ("long", 30)):
        engine.submit(Request(name, [1, 2], Sampling(limit), 7))
    while not engine.poll():
        pass
    engine.submit(Request("unbegun", [1, 2], Sampling(30), 7))
    long, unbegun = engine.abort(["long", "unbegun"])
    assert (long.token_ids, long.finish_reason) == (whole.token_ids[:5], "abort")
    assert long.logprobs == pytest.approx(whole.logprobs[:5], abs=1e-5)
    assert (unbegun.token_ids, unbegun.logprobs) == ([], [])


def test_a_sync_waits_for_an_abort(engine, model):
    engine.submit(Request("slow", [1, 2], Sampling(50), 0))
    with pytest.raises(RuntimeError, match="abort them"):
        engine.sync(model, model.named_parameters())
    engine.abort(["slow"])
    engine.sync(model, model.named_parameters())
    assert gap(engine, model) < 1e-4


@pytest.mark.parametrize("name", ["vllm", "transformers"])
@pytest.mark.parametrize("kind", ["llama", "untied", "mistral"])
def test_the_engine_follows_large_updates_at_every_stage(cluster, models, name, kind):
    """The Llama's head is tied."""
    with open_engine(name, models(kind), cluster) as engine:
        for stage in (1, 2, 3):
            config = configure(models(kind), f"train={{zero_stage: {stage}, lr: 0.02}}")
            policy = Student(config, cluster)
            update(policy, make_groups([[1.0, -1.0]] * 2, seed=stage))
            trained = open_model(models(kind)).requires_grad_(False)
            for key, tensor in policy.weights():
                trained.get_parameter_or_buffer(key).copy_(tensor)
            assert gap(engine, trained) > 0.1
            engine.sync(policy.model, policy.weights())
            assert gap(engine, trained, 0.7) < 1e-4


@pytest.mark.cpu_vllm
def test_a_sync_that_misses_a_tensor_is_refused(cluster, models):
    model = open_model(models("untied"))
    with open_engine("vllm", models("untied"), cluster) as engine:
        weights = [pair for pair in model.named_parameters() if pair[0] != "lm_head.weight"]
        with pytest.raises(UserError, match=r"stale.*lm_head"):
            engine.sync(model, weights)


@pytest.mark.cpu_vllm
def test_requests_that_outgrow_the_cache_keep_their_tokens(models, cluster):
    """vLLM then evicts running requests and computes them again."""
    drawn = []
    for blocks in (24, 240):
        small = f"rollout.engine_args.num_gpu_blocks_override={blocks}"
        with open_engine("vllm", models(), cluster, small) as engine:
            drawn.append([c.token_ids for c in generate(engine, [[1] * 100] * 5, Sampling(200))])
    assert drawn[0] == drawn[1]


def test_a_build_of_vllm_for_a_gpu_is_not_chosen_without_one(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.32.0")
    assert choose_engine(RolloutConfig()) == "transformers"
    with pytest.raises(UserError, match="needs a GPU"):
        choose_engine(RolloutConfig(engine="vllm"))
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.32.0+cpu")
    assert choose_engine(RolloutConfig()) == "vllm"
