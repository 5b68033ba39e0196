"""Choosing a precision, rounding to it, and whole runs in 16 bits."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from support.runs import read_steps, train, weights, write_task
from support.tiny import configure, make_tokenizer, open_model

from glassloop import UserError, load_config
from glassloop.configs.loader import RECIPES, describe
from glassloop.scripts.cli import main
from glassloop.trainer.model.logprob_model import compute_dtype
from glassloop.trainer.model.lora import round_stochastically

GAP = "train_inference_mismatch/train_rollout_logprob_abs_diff"
NOISE, SURVIVAL = "train_inference_mismatch/rounding_noise", "optimization/update_survival"
SIXTEEN = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_auto_takes_a_type_that_the_card_has(monkeypatch, has_bfloat16):
    """A T4 is not at hand. On it torch answers yes, unless emulation is ruled out."""
    supported = lambda including_emulation=True: including_emulation or has_bfloat16  # noqa: E731
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", supported)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    auto, card = configure("m").model, torch.device("cuda", 0)
    assert compute_dtype(auto, card) == SIXTEEN[not has_bfloat16]
    assert compute_dtype(auto, torch.device("cpu")) == torch.float32
    if not has_bfloat16:
        with pytest.raises(UserError, match=r"T4, has no bfloat16\. Set model\.dtype=float16"):
            compute_dtype(configure("m", "model.dtype=bfloat16").model, card)


def test_the_small_recipes_are_in_float32_on_any_device():
    small = [name for name in RECIPES if "CPU cores" in describe(name)[1]]
    assert len(small) >= 7 and {load_config(name).model.dtype for name in small} == {"float32"}


@given(st.sampled_from(SIXTEEN), st.floats(-4, 4), st.floats(-1, 1), st.integers(0, 99))
def test_stochastic_rounding_takes_a_neighbour_and_keeps_the_mean(dtype, near, offset, seed):
    """Also at 0 and at powers of two, where the gaps on the two sides differ."""
    start = torch.tensor(near).to(dtype).float()
    gap = max(float(start.abs()), 1e-3) * torch.finfo(dtype).eps
    exact = (start + offset * gap).expand(40_000)
    rounded = round_stochastically(exact, dtype, str(seed))
    low, high = rounded.min(), rounded.max()
    assert rounded.dtype == dtype and (low == high or low.nextafter(high) == high)
    assert float(rounded.double().mean()) == pytest.approx(float(exact[0]), abs=0.015 * gap)
    assert torch.equal(
        round_stochastically(start.expand(99), dtype, str(seed)).float(), start.expand(99)
    )


@pytest.fixture(scope="module")
def task(tmp_path_factory, models):
    return [
        f"model.name={models()}",
        *write_task(tmp_path_factory.mktemp("task")),
        "data.eval=null",
    ]


def found(run, *rules):
    findings = json.loads((run / "findings.json").read_text())["findings"]
    return [(f["rule"], f["kind"], f["severity"]) for f in findings if f["rule"] in rules]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_run_in_16_bits_learns_with_no_finding_and_resumes(task, tmp_path, dtype):
    settings = [f"model.dtype={dtype}", "rollout={max_new_tokens: 12, samples_per_prompt: 8}"]
    settings += ["train={steps: 16, lr: 0.01, save_every: 14}", "metrics.report=false"]
    run = train(task, tmp_path / "whole", *settings)
    steps = read_steps(run)
    assert steps[1]["reward/raw_reward"] < 0.4 and steps[16]["reward/raw_reward"] > 0.7
    assert not found(run, "mismatch", "rounding", "instability")
    gap, noise = (sum(row[key] for row in steps.values()) for key in (GAP, NOISE))
    assert noise / 2 < gap < 2 * noise and steps[16][SURVIVAL] > 0.95
    assert ("optimization/loss_scale" in steps[1]) == (dtype == "float16")
    assert open_model(run / "model", "auto").dtype == getattr(torch, dtype)

    resume = f"run.resume={run}/checkpoints/step_000014"
    again = train(task, tmp_path / "again", *settings, resume)
    assert read_steps(again)[16][SURVIVAL] == steps[16][SURVIVAL]
    assert torch.equal(weights(again / "model"), weights(run / "model"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["train={steps: 12, lr: 1e-6}"], ("rounding", "", "warning")),
        (
            ["train={steps: 5, lr: 3e-4}", "rollout.sync_weights=false"],
            ("mismatch", "stale", "critical"),
        ),
        (["train.steps=2", "rollout.top_p=0.9"], ("mismatch", "settings", "warning")),
    ],
)
def test_a_fault_in_bfloat16_gets_its_own_name(task, tmp_path, settings, expected):
    quick = "rollout.engine=transformers", "metrics.report=false"
    run = train(task, tmp_path, "model.dtype=bfloat16", *quick, *settings)
    assert found(run, "mismatch", "rounding") == [expected]


@pytest.mark.slow
def test_a_small_adapter_is_in_the_saved_and_the_exported_model(task, models, tmp_path):
    base = tmp_path / "base"
    open_model(models(), torch.bfloat16).save_pretrained(base)
    make_tokenizer().save_pretrained(base)
    settings = f"model={{name: '{base}', dtype: bfloat16, lora_rank: 4}}", "metrics.report=false"
    run = train(task, tmp_path / "run", *settings, "train={steps: 2, lr: 1e-5, save_every: 2}")
    checkpoint = run / "checkpoints/step_000002"
    assert main(["export", str(checkpoint), f"{tmp_path}/out", "--dtype=bfloat16"]) == 0
    exact = PeftModel.from_pretrained(open_model(base), run / "adapter").merge_and_unload()
    before = weights(base).detach()
    learnt = torch.nn.utils.parameters_to_vector(exact.parameters()).detach() - before

    def share(after):
        return float((after.detach() - before) @ learnt / (learnt @ learnt))

    assert share((before + learnt).bfloat16()) < 0.4
    for folder in (run / "model", tmp_path / "out"):
        assert open_model(folder, "auto").dtype == torch.bfloat16
        assert share(weights(folder)) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_a_model_that_overflows_float16_is_refused(task, models, tmp_path):
    model = open_model(models())
    model.model.layers[0].mlp.down_proj.weight.data *= 2e5
    model.save_pretrained(tmp_path / "loud")
    make_tokenizer().save_pretrained(tmp_path / "loud")
    settings = f"model={{name: '{tmp_path}/loud', dtype: float16}}"
    with pytest.raises(UserError, match=r"overflow float16\. Set model\.dtype=bfloat16"):
        train(task, tmp_path / "run", settings)
