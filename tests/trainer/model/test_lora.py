"""LoRA beside peft's own model in float64, and through the engine, checkpoints and export."""

import shutil

import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support.runs import assert_same_run, read_steps, train, weights, write_task
from support.tiny import make_groups, open_model, plain_scores
from support.updates import ADVANTAGES, SMOOTH, error, flat, stages, start, update

from glassloop import UserError
from glassloop.scripts.cli import main
from glassloop.trainer.model.packing import Work
from glassloop.trajectory import Hint

pytestmark = pytest.mark.slow

LORA = "model={lora_rank: 4, lora_alpha: 12}"
MISMATCH = "train_inference_mismatch/train_rollout_logprob_abs_diff"


def adapters(policy):
    named = policy.model.named_parameters()
    return {name: safe_get_full_fp32_param(p) for name, p in named if p.requires_grad}


def start_both(cluster, model, *overrides):
    """The plain trainer gets peft's wrapper, with the same first adapters."""
    policy, plain = start(cluster, model, LORA, SMOOTH, *overrides)
    first = adapters(policy)
    targets = list({name.partition(".lora_")[0] for name in first})
    for name in ["model", *["teacher"] * policy.config.teacher.self_distill]:
        turned = policy.model.config.model_type == "gpt2"
        settings = LoraConfig(r=4, lora_alpha=12, target_modules=targets, fan_in_fan_out=turned)
        wrapped = get_peft_model(getattr(plain, name), settings)
        assert not wrapped.base_model.model.load_state_dict(first, strict=False).unexpected_keys
        setattr(plain, name, wrapped)
    trained = [p for p in plain.model.parameters() if p.requires_grad]
    plain.optimizer = torch.optim.AdamW(trained, 1e-3, eps=1e-4, weight_decay=0)
    return policy, plain


def assert_follows(policy, plain, hinted=False):
    first = flat(adapters(policy).values())
    for step in (1, 2, 3):
        groups = make_groups(ADVANTAGES, seed=step)
        for group in groups * hinted:
            group.trajectories[0].hint = Hint(group.prompt_ids[::-1].copy(), True, False)
        stats = update(policy, groups, step)
        assert (stats["loss"], stats["grad_norm"]) == pytest.approx(plain.step(groups), 2e-3, 1e-5)
    expected = flat(p for p in plain.model.parameters() if p.requires_grad)
    assert error(flat(adapters(policy).values()) - first, expected - first) < 1e-3
    return stats


@stages
def test_updates_follow_peft_with_the_base_as_the_reference(cluster, models, stage):
    settings = f"train.zero_stage={stage}", "objective.kl_coef=2", "train.micro_batch_tokens=40"
    policy, plain = start_both(cluster, models(), *settings, "train.gradient_checkpointing=true")
    assert policy.route.shares_prompts
    assert assert_follows(policy, plain)["kl_loss"] > 1e-4


@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "moe", "recurrent", "scaled_head"])
def test_updates_merge_as_in_peft(cluster, models, kind):
    policy, plain = start_both(cluster, models(kind))
    for model in (plain.model, plain.reference):
        model.set_experts_implementation("eager")  # the grouped kernel has no float64
    assert_follows(policy, plain)
    expected = dict(plain.model.merge_and_unload().named_parameters())
    found = dict(policy.weights())
    assert found.keys() == expected.keys()
    torch.testing.assert_close(found, expected, check_dtype=False, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("teacher", "stage"), [("local", 2), ("self", 2), ("self", 3)])
def test_updates_distil(cluster, models, teacher, stage):
    own = "{self_distill: true, ema_rate: 0.4}"
    setting = own if teacher == "self" else f"{{model: {models('teacher')}}}"
    objective = "objective={policy_weight: 0, distill_weight: 1}"
    both = start_both(
        cluster, models(), f"teacher={setting}", objective, f"train.zero_stage={stage}"
    )
    assert_follows(*both, hinted=teacher == "self")


@pytest.mark.parametrize(("dtype", "lr", "stage"), [("bfloat16", 3e-5, 2), ("float16", 4e-6, 3)])
def test_updates_in_16_bits_reach_the_merged_weights(cluster, models, dtype, lr, stage):
    settings = f"model.dtype={dtype}", f"train={{lr: {lr}, zero_stage: {stage}}}"
    policy, _ = start(cluster, models(), LORA, *settings)
    base = {name: weight.clone() for name, weight in policy.weights()}
    assert (
        error(flat(base.values()), flat(open_model(models(), policy.model.dtype).parameters())) == 0
    )
    logged = update(policy, make_groups(ADVANTAGES))["update_survival"]
    merged, trained = dict(policy.weights()), adapters(policy)
    layers = [name.partition(".lora_B")[0] for name in trained if "lora_B" in name]
    changes = {
        f"{layer}.weight": 3
        * torch.mm(*(trained[f"{layer}.lora_{x}.default.weight"] for x in "BA"))
        for layer in layers
    }
    learnt, before = flat(changes.values()), flat(base[name] for name in changes)

    def share(weights):
        return float((flat(weights) - before) @ learnt / (learnt @ learnt))

    assert (
        share((base[name] + change).to(base[name].dtype) for name, change in changes.items()) < 0.3
    )
    assert share(merged[name] for name in changes) == pytest.approx(1, abs=0.1)
    assert logged == pytest.approx(share(merged[name] for name in changes), rel=1e-3)
    assert torch.equal(flat(merged.values()), flat(weight for _, weight in policy.weights()))


@pytest.mark.parametrize(("kind", "stage"), [("qwen2", 2), ("gpt2", 3), ("moe", 1)])
def test_updates_in_16_bits_have_the_gradient_of_peft(cluster, models, kind, stage):
    """These layers have a forward and a backward pass of our own. GPT-2's weights are turned."""
    policy, plain = start_both(
        cluster, models(kind), "model.dtype=float16", f"train.zero_stage={stage}"
    )
    for model in (plain.model, plain.reference):
        model.set_experts_implementation("eager")
    for step in (1, 2):
        groups = make_groups(ADVANTAGES, seed=step)
        assert update(policy, groups, step)["grad_norm"] == pytest.approx(
            plain.step(groups)[1], 0.02
        )
    ours, theirs = adapters(policy), dict(plain.model.base_model.model.named_parameters())
    ups = [name for name in ours if "lora_B" in name]
    assert error(flat(ours[name] for name in ups), flat(theirs[name] for name in ups)) < 0.05


@torch.no_grad()
def test_the_trainer_s_own_pass_keeps_a_small_adapter(cluster, models):
    policy, _ = start(cluster, models(), LORA, "model.dtype=bfloat16")
    layer, inputs = policy.model.model.layers[0].mlp.up_proj, torch.randn(1, 2000, 64).bfloat16()
    before = layer(inputs).float()
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight.normal_(0, 3e-5)
    learnt = (3 * inputs.float() @ down.float().T @ up.float().T).flatten()

    def share(after):
        return float((after - before).flatten() @ learnt / (learnt @ learnt))

    assert share((before.flatten() + learnt).bfloat16().view_as(before)) < 0.3  # as peft adds it
    assert share(layer(inputs)) == pytest.approx(1, abs=0.1)


def test_the_reference_loads_no_second_model(cluster, models, monkeypatch):
    from glassloop.trainer.model import policy

    loads, load = [], policy.load_model
    monkeypatch.setattr(policy, "load_model", lambda *args: loads.append(args) or load(*args))
    assert start(cluster, models(), LORA, "objective.kl_coef=1")[0].reference
    assert len(loads) == 1


def test_targets_are_chosen_by_name_and_frozen_weights_cost_no_gradient(cluster, models):
    policy, _ = start(cluster, models(), LORA, "model.lora_targets=[q_proj, mlp.up_proj]")
    count = 2 * 4 * ((64 + 64) + (64 + 96))
    assert sum(map(torch.numel, adapters(policy).values())) == count
    assert policy.trained_flops(Work(fed=10, predicted=10)) == 2 * 10 * count
    for wrong in ("lm_head", "embed_tokens", "q_prj"):
        with pytest.raises(UserError, match=f"called {wrong}.*q_proj"):
            start(cluster, models(), LORA, f"model.lora_targets={wrong}")


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.cpu_vllm
def test_a_run_reaches_vllm_resumes_and_exports(models, tmp_path, stage, capfd):
    base = shutil.copytree(models(), tmp_path / "base")
    task = [f"model.name={base}", *write_task(tmp_path), LORA, f"train.zero_stage={stage}"]
    task += ["train.save_every=2", "objective={kl_coef: 0.1, distill_weight: 1}", "data.eval=null"]
    task += ["teacher.self_distill=true", "rollout.engine=vllm"]
    whole = train(task, tmp_path / "whole")
    steps = read_steps(whole)
    assert max(row[MISMATCH] for row in steps.values()) < 1e-4
    assert steps[1]["optimization/kl_loss"] == 0 and steps[4]["optimization/kl_loss"] > 1e-3

    parted = shutil.copytree(whole, tmp_path / "parted")
    for later in ("model", "adapter", "checkpoints/step_000004"):
        shutil.rmtree(parted / later)
    for change in ("lora_rank=8", "lora_rank=0", "lora_alpha=1", "lora_targets=q_proj"):
        with pytest.raises(UserError, match=f"another model.{change.partition('=')[0]}"):
            train(task, parted, "run.resume=true", f"model.{change}")
    assert_same_run(train(task, parted, "run.resume=true"), whole)

    checkpoint = whole / "checkpoints" / "step_000004"
    for path in checkpoint.glob("zero/*model_states.pt"):
        assert all("lora_" in name for name in torch.load(path, weights_only=False)["module"])
    assert main(["export", str(checkpoint), f"{tmp_path}/adapter", "--adapter"]) == 0
    sample = [1, 2, 3], list(range(40, 60))
    expected = plain_scores(open_model(whole / "model"), *sample)[0]
    assert (expected - plain_scores(open_model(base), *sample)[0]).abs().max() > 0.05
    for folder in (whole / "adapter", tmp_path / "adapter"):
        assert len(load_file(folder / "adapter_model.safetensors")) == 2 * 7 * 2
        found = plain_scores(PeftModel.from_pretrained(open_model(base), folder), *sample)[0]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)

    export = ["export", str(checkpoint), f"{tmp_path}/merged"]
    base = base.rename(tmp_path / "moved")
    for wrong in ([], ["--base", str(whole / "model")]):
        assert main([*export, *wrong]) == 2 and "--base" in capfd.readouterr().err
    assert main([*export, "--base", str(base)]) == 0
    torch.testing.assert_close(weights(tmp_path / "merged"), weights(whole / "model"))
    with pytest.raises(UserError, match="holds an adapter"):
        train(task, tmp_path / "next", f"model.name={checkpoint}")
