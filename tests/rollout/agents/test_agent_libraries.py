"""Unchanged libraries train through their examples: verifiers, and the OpenAI Agents SDK."""

import json
from pathlib import Path

import pytest
import torch
from support import ROOT
from support.reciting import marked_tokenizer, reciter
from support.runs import read_samples, read_steps, train

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)


@pytest.fixture
def step(tmp_path, cluster):
    """Trains one step on all the rows, and gives its samples."""

    def step(agent, model, rows, rollout):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        task = [f"model.name={model}", f"data.train={tmp_path}/rows.jsonl", "train.steps=1"]
        task += [f"rollout.agent={ROOT}/examples/{agent}", f"rollout.prompts_per_step={len(rows)}"]
        task += ["rollout.engine=transformers", "metrics.report=false", f"rollout={rollout}"]
        run = train(task, tmp_path / "run")
        assert read_steps(run)[1]["optimization/grad_norm"] > 0
        samples = read_samples(run, 1)
        assert {(sample["segment"], sample["num_turns"]) for sample in samples} == {(0, 2)}
        return samples

    return step


def test_an_environment_of_verifiers(step, models, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr("verifiers.v1.runtimes.subprocess.CACHE_DIR", tmp_path)
    env = {"taskset": {"id": "vowel-taskset"}, "agent": {"harness": {"id": "vowel-taskset"}}}
    rows = [{"env": env, "task": index} for index in range(3)]
    rollout = "{samples_per_prompt: 3, max_new_tokens: 24}"
    samples = step("verifiers_env.py:play", models(), rows, rollout)

    assert len(samples) == 9
    for sample in samples:
        asked, first, again, second = (message["content"] for message in sample["messages"])
        assert again == "Again."
        if asked == "Sing of broken.":  # The library itself gives this trace a reward of 0.
            assert "ValueError: no gold" in sample["error"]
            continue
        assert not sample["error"]
        assert sample["score"] == sum(map((first + second).lower().count, "aeiou")) / 8
        index = ["Sing of cats.", "Sing of dogs."].index(asked)
        assert dict(sample["reward_extras"]) == {"index": index}


def test_an_agent_of_the_agents_sdk(step, tmp_path):
    prompt = "add;<|open|>user\n4+5?<|close|>\n<|open|>assistant\n"
    call = '<tool_call>{"name": "add", "arguments": {"a": 4, "b": 5}}</tool_call>'
    turns = f"{call}<|close|>\n<|open|>tool\n9<|close|>\n<|open|>assistant\nIt is "
    tokenizer = marked_tokenizer(TEMPLATE, call, "<|close|>")
    model = reciter(tokenizer, f"{prompt}{turns}9")
    with torch.no_grad():  # It now answers 8 as often as 9.
        wrong, right = tokenizer.convert_tokens_to_ids(["8", "9"])
        model.lm_head.weight[wrong] = model.lm_head.weight[right]
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    rows, rollout = [{"prompt": "4+5?", "answer": 9}], "{samples_per_prompt: 6, max_new_tokens: 80}"
    samples = step("agents_sdk.py:solve", tmp_path / "model", rows, rollout)

    found = {(s["prompt"], s["response"], s["score"], s["error"]) for s in samples}
    assert found == {(prompt, f"{turns}8", 0, None), (prompt, f"{turns}9", 1, None)}
    from agents import trace

    assert trace("any").export() is None  # Tracing is off, so nothing is uploaded.
