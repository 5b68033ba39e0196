"""Whole runs of each family of models. docs/models.md has these tests' table."""

import re
import shutil

import numpy as np
import pytest
from support import ROOT
from support.gpus import need_cpu_vllm
from support.runs import read_samples, read_steps, train, write_task
from support.tiny import BOS, make_tokenizer, open_model, plain_scores

from glassloop import UserError

pytestmark = pytest.mark.slow

KINDS = {
    "Llama": "llama", "Qwen2": "plain_qwen2", "Qwen3": "qwen3", "Qwen3-MoE": "moe",
    "Gemma 2": "gemma2", "Gemma 3": "gemma3", "GPT-2": "gpt2", "LFM2": "recurrent",
    "Qwen3-Next": "delta_net",
}  # fmt: skip
PAGE = (ROOT / "docs" / "models.md").read_text()
MISMATCH = "train_inference_mismatch/train_rollout_logprob_abs_diff"


@pytest.mark.parametrize("family", KINDS)
def test_it_trains_as_the_table_says_on_its_own_logprobs(models, tmp_path, capfd, family):
    ((shares, vllm),) = re.findall(rf"^\| {family} \|.*?\| (yes|no) \| (yes|no)", PAGE, re.M)
    if vllm == "yes":
        need_cpu_vllm()
    folder, engine = models(KINDS[family]), "vllm" if vllm == "yes" else "transformers"
    task = [f"model.name={folder}", *write_task(tmp_path), "data.eval=null"]
    task += [f"rollout.engine={engine}", "train={steps: 2, save_every: 1}"]
    run = train(task, tmp_path / "run", "rollout.prompts_per_step=2")
    assert ("Training on the fast path" in capfd.readouterr().out) == (shares == "yes")
    for step, source in ((1, folder), (2, run / "checkpoints" / "step_000001")):
        model, row = open_model(source), read_steps(run)[step]
        assert row["optimization/grad_norm"] > 0 and row[MISMATCH] < 2e-4
        assert row["policy_shift/update_kl"] > 1e-3
        for sample in read_samples(run, step):
            own, _ = plain_scores(model, sample["prompt_ids"], sample["response_ids"], 1.3)
            np.testing.assert_allclose(sample["old_logprobs"], own.detach(), atol=2e-4)


@pytest.mark.parametrize("kind", ["recurrent", "delta_net"])
@pytest.mark.cpu_vllm
def test_vllm_is_refused_for_recurrent_layers_on_a_cpu(models, tmp_path, kind):
    with pytest.raises(UserError, match="engine=transformers"):
        train([f"model.name={models(kind)}", *write_task(tmp_path)], tmp_path / "run")


THINKING = "{{ messages[0].content }}{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.mark.parametrize(
    ("template", "prompt"), [(None, "<s>Row 0"), (THINKING, "Row 0<think></think>")]
)
def test_base_models_and_template_arguments(models, tmp_path, template, prompt):
    folder = shutil.copytree(models(), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    make_tokenizer(template).save_pretrained(folder)
    task = [f"model.name={folder}", *write_task(tmp_path), "data={eval: null, shuffle: false}"]
    task += ["data.template_args.enable_thinking=false", "rollout.engine=transformers"]
    run = train(task, tmp_path / "run", "train.steps=1")
    first = read_samples(run, 1)[0]
    assert first["prompt"] == prompt and first["prompt_ids"].count(BOS) == (template is None)
    assert read_steps(run)[1]["optimization/grad_norm"] > 0
