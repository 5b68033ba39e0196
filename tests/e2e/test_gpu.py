"""The real card, with the vLLM that is built for it. Each test starts a process that sees it."""

import json

import numpy as np
import pytest
import torch
from support.gpus import count_gpus, on_gpu
from support.runs import command, read_samples, read_steps, write_task
from support.tiny import configure, open_model, plain_scores

from glassloop.configs.loader import dump_config

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

# A tiny model needs little of the card.
SMALL = [
    "rollout.gpu_memory_utilization=0.05",
    "rollout.engine_args.kv_cache_memory_bytes=268435456",
]


def check(*arguments, launcher=(), status=0):
    said = on_gpu(
        *launcher, "-m", "glassloop", "check", *arguments, *SMALL, "--json", status=status
    )
    return {found["name"]: found["detail"] for found in json.loads(said)["checks"]}


@pytest.mark.parametrize(
    "settings",
    [
        "model.dtype=auto",
        "model.dtype=float32",
        "model.dtype=float16 train.zero_stage=3",
        "model.lora_rank=8 train.zero_stage=1 train.gradient_checkpointing=true",
    ],
)
def test_the_check_passes_on_flex_attention(settings):
    checks = check(*settings.split(), "sandbox.allow_unisolated=true")
    assert "GPU" in checks["device"] and "nccl" in checks["collectives"]
    assert checks["start"].endswith("chunked head." if "stage=3" in settings else "; compiled.")
    assert "vllm samples" in checks["start"] and "flex attention" in checks["start"]


@pytest.mark.parametrize("settings", ["", "rollout.tensor_parallel=2 train.zero_stage=3"])
def test_the_check_passes_on_two_cards(settings):
    if count_gpus() < 2:
        pytest.skip("this machine has only one GPU")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    checks = check(*settings.split(), "sandbox.allow_unisolated=true", launcher=torchrun)
    assert "2 ranks" in checks["collectives"] and "flex attention" in checks["start"]


def test_a_step_that_cannot_fit_is_found_before_training(models, tmp_path):
    """One chunk's logits alone would take 200,000 x 4 bytes x 250,000 tokens."""
    settings = ["rollout={prompts_per_step: 125, samples_per_prompt: 8, max_new_tokens: 250}"]
    settings += ["train={micro_batch_tokens: 999999, head_chunk_tokens: 999999, compile: false}"]
    config = configure(models("wide"), *write_task(tmp_path), *settings, "train.fast_path=false")
    (tmp_path / "large.yaml").write_text(dump_config(config))
    checks = check(tmp_path / "large.yaml", status=1)
    assert "Peak" in checks["worst_sampling"]
    assert "a lower train.micro_batch_tokens" in checks["worst_update"]


@pytest.mark.parametrize("method", ["grpo", "gkd"])
def test_a_run_learns_on_the_model_s_own_logprobs(models, tmp_path, method):
    task = [f"model.name={models()}", *write_task(tmp_path), *SMALL, "data.eval=null"]
    task += ["rollout={prompts_per_step: 8, samples_per_prompt: 8, max_new_tokens: 12, stop: [Z]}"]
    task += ["train={steps: 25, lr: 0.01, save_every: 24}"]
    if method == "gkd":
        task += [
            f"teacher.model={models('teacher')}",
            "objective={policy_weight: 0, distill_weight: 1}",
        ]
        task += ["model.dtype=float16", "rollout.sleep=true", "train.lr=3e-3"]
    said = on_gpu("-m", "glassloop", *command(task, tmp_path / "run"))
    assert "cuda, sampling with vllm" in said and "flex attention" in said
    assert "] mismatch" not in said and "] rounding" not in said
    first, *_, last = (row for row in read_steps(tmp_path / "run").values())
    if method == "gkd":
        assert last["gkd/loss"] < 0.7 * first["gkd/loss"]
    else:
        assert first["reward/raw_reward"] < 0.4 and last["reward/raw_reward"] > 0.7

    model, gaps = open_model(tmp_path / "run/checkpoints/step_000024"), []
    for sample in read_samples(tmp_path / "run", 25):
        assert "Z" not in sample["response"][:-1]
        with torch.no_grad():
            own, _ = plain_scores(model, sample["prompt_ids"], sample["response_ids"], 1.3)
        gaps.append(np.abs(own.numpy() - [sample["old_logprobs"], sample["rollout_logprobs"]]))
    assert np.concatenate(gaps, 1).mean(1).max() < 0.03
