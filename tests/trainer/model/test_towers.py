"""Multimodal models train on text, and are saved with their towers and processor as they came."""

import json
import shutil

import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param
from peft import PeftModel
from safetensors.torch import load_file, save_file
from support.multimodal import PROCESSOR, TOWER
from support.runs import assert_same_run, read_steps, train, write_task
from support.tiny import configure, make_groups, open_model, plain_scores
from support.updates import ADVANTAGES, SMOOTH, error, first_gradient, flat, start, update

from glassloop import UserError
from glassloop.scripts.cli import main
from glassloop.trainer import perf, setup
from glassloop.trainer.model.logprob_model import ForwardMode, load_model

pytestmark = pytest.mark.slow

MISMATCH = "train_inference_mismatch/train_rollout_logprob_abs_diff"
SAMPLE = [1, 2, 3], list(range(40, 60))


@pytest.fixture
def task(tmp_path):
    settings = ["rollout={engine: transformers, prompts_per_step: 2, max_new_tokens: 10}"]
    settings += ["train={steps: 2, save_every: 1, weight_decay: 0.1}", "metrics.report=false"]
    return [*write_task(tmp_path), "data.eval=null", *settings]


def stored(folder):
    return {k: t for path in folder.glob("model*.safetensors") for k, t in load_file(path).items()}


def assert_only_text_changed(folder, source):
    found, original = stored(folder), stored(source)
    assert found.keys() == original.keys()
    towers = [name for name in original if TOWER.search(name) or name.startswith("mtp.")]
    torch.testing.assert_close(
        *({k: t[k] for k in towers} for t in (found, original)), atol=0, rtol=0
    )
    changed = [k for k, t in original.items() if not torch.equal(found[k], t.to(found[k].dtype))]
    assert towers and len(changed) > 10
    assert type(open_model(folder)) is type(open_model(source))
    assert_has_processor(folder)


def assert_has_processor(folder):
    assert {name: json.loads((folder / name).read_text()) for name in PROCESSOR} == PROCESSOR
    assert (folder / "tokenizer.json").exists()


def assert_on_policy(run):
    for row in read_steps(run).values():
        assert row[MISMATCH] < 2e-4 and row["policy_shift/update_kl"] > 1e-4


@pytest.mark.parametrize(
    ("kind", "teacher", "stage", "route"),
    [
        ("gemma3_vision", "mistral3_vision", 1, ForwardMode.SHARED),
        ("mistral3_vision", "qwen35_vision", 2, ForwardMode.SHARED),
        ("qwen35_vision", "qwen35_vision", 3, ForwardMode.ROWS),
        ("qwen25_vision", "gemma3_vision", 3, ForwardMode.SHARED),
        ("mllama_vision", "llama", 2, ForwardMode.SHARED),
    ],
)
def test_updates_are_the_plain_ones_with_a_teacher_and_a_reference(
    cluster, models, kind, teacher, stage, route
):
    settings = (
        f"train={{zero_stage: {stage}, weight_decay: 0.1}}",
        f"teacher.model={models(teacher)}",
    )
    objective = "objective={kl_coef: 2, distill_weight: 1}"
    policy, plain = start(cluster, models(kind), *settings, objective, SMOOTH)
    assert policy.route is route
    text = {k: p for k, p in plain.model.named_parameters() if not TOWER.search(k)}
    if kind == "mllama_vision":  # Text skips the whole layer that attends to images.
        text = {k: p for k, p in text.items() if ".layers.1." not in k}
    assert [name for name, _ in policy.model.named_parameters()] == list(text)
    for step in (1, 2):
        groups = make_groups(ADVANTAGES, seed=step)
        stats = update(policy, groups, step)
        assert (stats["loss"], stats["grad_norm"]) == pytest.approx(plain.step(groups), 1e-3)
        if step == 1:
            assert error(first_gradient(policy), flat(p.grad for p in text.values())) < 2e-5
    assert stats["kl_loss"] > 1e-4
    masters = flat(map(safe_get_full_fp32_param, policy.model.parameters()))
    assert error(masters, flat(text.values())) < 1e-4


@pytest.mark.parametrize(
    ("kind", "stage", "dtype"),
    [("gemma3_vision", 3, "float32"), ("mistral3_vision", 1, "bfloat16")],
)
def test_a_run_keeps_the_towers_resumes_and_exports(
    models, task, tmp_path, monkeypatch, kind, stage, dtype
):
    """The files are in shards, and in float32 even where the run is not."""
    monkeypatch.setattr(perf, "peak_flops", lambda *_: 1e9)  # Timing bfloat16 on a CPU is slow.
    source = shutil.copytree(models(kind), tmp_path / "source")
    (source / "model.safetensors").unlink()
    open_model(models(kind)).save_pretrained(source, max_shard_size="200KB")
    task += [f"model={{name: '{source}', dtype: {dtype}}}", f"train.zero_stage={stage}"]
    whole = train(task, tmp_path / "whole")
    checkpoint = whole / "checkpoints/step_000001"
    assert main(["export", str(checkpoint), f"{tmp_path}/out", "--dtype", dtype]) == 0
    for folder in (whole / "model", checkpoint, tmp_path / "out"):
        assert_only_text_changed(folder, source)

    parted = shutil.copytree(whole, tmp_path / "parted")
    for later in ("model", "checkpoints/step_000002"):
        shutil.rmtree(parted / later)
    assert_same_run(train(task, parted, "run.resume=true"), whole)


@pytest.mark.parametrize(("kind", "stage"), [("qwen35_vision", 2), ("gemma3_vision", 3)])
def test_adapters_go_on_the_text_model_and_load_with_peft(models, task, tmp_path, kind, stage):
    source = shutil.copytree(models(kind), tmp_path / "source")
    if kind == "qwen35_vision":  # Its files also hold a draft head, which transformers skips.
        tensors = {k: t.clone() for k, t in stored(source).items()}
        save_file(tensors | {"mtp.fc.weight": torch.randn(4, 4)}, source / "model.safetensors")
    task += [f"model={{name: '{source}', lora_rank: 4}}", f"train.zero_stage={stage}"]
    task += ["teacher.self_distill=true", "objective={kl_coef: 0.1, distill_weight: 1}"]
    run = train(task, tmp_path / "run")
    assert_on_policy(run)
    export = ["export", str(run / "checkpoints/step_000002")]
    assert main([*export, f"{tmp_path}/merged"]) == 0
    assert main([*export, f"{tmp_path}/adapter", "--adapter"]) == 0

    expected = plain_scores(open_model(run / "model"), *SAMPLE)[0]
    assert (expected - plain_scores(open_model(source), *SAMPLE)[0]).abs().max() > 0.05
    loaded = [open_model(tmp_path / "merged")]
    for folder in (run / "adapter", tmp_path / "adapter"):
        loaded.append(PeftModel.from_pretrained(open_model(source), folder))
        adapters = [name for name, _ in loaded[-1].named_parameters() if "lora_" in name]
        assert len(adapters) == len(load_file(folder / "adapter_model.safetensors"))
        assert not any(map(TOWER.search, adapters))
        assert_has_processor(folder)
    for model in loaded:
        torch.testing.assert_close(plain_scores(model, *SAMPLE)[0], expected, atol=1e-4, rtol=0)
    for folder in (run / "model", tmp_path / "merged"):
        assert_only_text_changed(folder, source)


@pytest.mark.parametrize(("kind", "rank"), [("gemma3_vision", 0), ("mistral3_vision", 4)])
@pytest.mark.cpu_vllm
def test_vllm_follows_the_text_model(models, task, tmp_path, kind, rank):
    source = shutil.copytree(models(kind), tmp_path / "source")
    if kind == "mistral3_vision":  # vLLM would prefer these files, in Mistral's own format.
        (source / "params.json").write_text("{}")
        shutil.copy(source / "model.safetensors", source / "consolidated.safetensors")
    task += [f"model={{name: '{source}', lora_rank: {rank}}}", "rollout.engine=vllm"]
    assert_on_policy(train(task, tmp_path / "run"))


@pytest.mark.parametrize(("kind", "rank"), [("gemma3_vision", 0), ("qwen35_vision", 4)])
def test_a_checkpoint_from_before_towers_were_frozen_resumes_and_exports(
    models, task, tmp_path, monkeypatch, kind, rank
):
    """Such a run had Gemma 3's towers in its optimizer, and loaded only the text of Qwen3.5."""
    task += [f"model={{name: '{models(kind)}', lora_rank: {rank}}}"]
    with monkeypatch.context() as patch:
        patch.setattr(
            setup,
            "_load_as_the_checkpoint_did",
            lambda config, _: setattr(config.model, "_as_causal_lm", True),
        )
        whole = train(task, tmp_path / "whole")
    parted = shutil.copytree(whole, tmp_path / "parted")
    for later in ("model", "checkpoints/step_000002"):
        shutil.rmtree(parted / later)
    assert_same_run(train(task, parted, "run.resume=true"), whole)
    assert main(["export", str(parted / "checkpoints/step_000002"), f"{tmp_path}/out"]) == 0
    torch.testing.assert_close(stored(tmp_path / "out"), stored(whole / "model"))
    if kind == "gemma3_vision":
        assert_only_text_changed(parted / "model", models(kind))
    else:
        assert type(open_model(parted / "model")).__name__ == "Qwen3_5ForCausalLM"


def test_a_model_may_lack_its_tower_but_none_of_its_text_weights(cluster, models, tmp_path):
    folder = shutil.copytree(models("qwen35_vision"), tmp_path / "model")
    text = {k: t for k, t in stored(models("qwen35_vision")).items() if not TOWER.search(k)}
    save_file(text, folder / "model.safetensors")
    assert not load_model(configure(folder).model, cluster.device).original.towers
    del text["model.language_model.norm.weight"]
    save_file(text, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"no weights for model\.language_model\.norm\.weight,"):
        load_model(configure(folder).model, cluster.device)
