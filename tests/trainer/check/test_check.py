"""`glassloop check` passes on a sound machine, and fails for each fault that it looks for."""

import json
import shutil
import tempfile
import time

import pytest
import torch
from support.runs import torchrun, write_task
from support.tiny import configure

from glassloop.configs.loader import dump_config
from glassloop.rollout.engines.transformers_engine import TransformersEngine
from glassloop.rollout.engines.vllm_engine import VllmEngine
from glassloop.scripts.cli import main
from glassloop.trainer.check import machine, memory
from glassloop.trainer.check.worst_step import WorstStep
from glassloop.trainer.model import head
from glassloop.trainer.model.zero import ZeroModel

pytestmark = pytest.mark.slow

ALL = [
    "device",
    "collectives",
    "sandbox",
    "start",
    "gradient",
    "sync",
    "abort",
    "sleep",
    "checkpoint",
]
# Whether this machine has a sandbox is test_sandbox.py's concern.
ANY_SANDBOX = "sandbox.allow_unisolated=true"
QUICK = "rollout.engine=transformers"


@pytest.fixture
def check(capfd, tmp_path, monkeypatch):
    """Runs the command, and returns each check by its name."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))

    def run(*arguments):
        capfd.readouterr()
        status = main(["check", *map(str, arguments), "--json"])
        said = capfd.readouterr().out  # under pytest, vLLM's log lines come before the JSON
        report = json.loads(said[said.rindex('{\n "checks"') :])
        checks = {found["name"]: found for found in report["checks"]}
        assert status == bool(failed(checks))
        assert bool(list(tmp_path.glob("scratch/glassloop-check-*/rank0.log"))) == bool(status)
        return checks

    return run


def failed(checks):
    return [name for name, found in checks.items() if not found["ok"]]


def test_it_passes_on_two_ranks_and_downloads_nothing(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    said = torchrun("glassloop", "check", ANY_SANDBOX, "model.dtype=float16", "train.zero_stage=3")
    assert [line.split()[1] for line in said.splitlines() if line.startswith("ok ")] == ALL
    assert "Devices: 2 x CPU" in said and f"torch {torch.__version__.partition('+')[0]}" in said


@pytest.mark.cpu_vllm
def test_it_fails_when_the_sync_does_nothing(check, monkeypatch):
    monkeypatch.setattr("glassloop.rollout.engines.vllm_engine._load", lambda *_: None)
    checks = check(ANY_SANDBOX, "model.dtype=bfloat16")
    assert failed(checks) == ["sync"] and QUICK in checks["sync"]["detail"]


@pytest.mark.cpu_vllm
def test_it_fails_when_cached_keys_outlive_the_sync(check, monkeypatch):
    from vllm import LLM

    monkeypatch.setattr(LLM, "reset_prefix_cache", lambda *_: True)
    monkeypatch.setattr(VllmEngine, "sleep", lambda _: None)  # which would clear them too
    assert failed(check(ANY_SANDBOX)) == ["sync"]


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.01), ("bfloat16", 1.2)])
def test_it_fails_when_the_gradient_is_wrong(check, monkeypatch, dtype, factor):
    differentiate = head._HeadPass.differentiate

    def wrong(*arguments):
        value, (d_states, *others) = differentiate(*arguments)
        return value, [d_states * factor, *others]

    monkeypatch.setattr(head._HeadPass, "differentiate", wrong)
    checks = check(ANY_SANDBOX, QUICK, f"model.dtype={dtype}")
    assert failed(checks) == ["gradient"] and "train.fast_path" in checks["gradient"]["detail"]


def test_each_other_fault_fails_its_own_check(check, monkeypatch):
    abort, load = TransformersEngine.abort, ZeroModel.load

    def lossy_abort(engine, ids):
        for draw in (d for d in engine._waiting if d.request.id in ids and not d.finish_reason):
            draw.ids, draw.logprobs = [], []
        return abort(engine, ids)

    def load_without_moments(zero, folder):
        load(zero, folder)
        for state in zero.engine.optimizer.optimizer.state.values():
            state["exp_avg"].zero_()

    def wake_with_old_weights(engine, model, weights, sync=TransformersEngine.sync):
        sync(engine, model, [] if engine._asleep else weights)

    monkeypatch.setattr(TransformersEngine, "abort", lossy_abort)
    monkeypatch.setattr(TransformersEngine, "sync", wake_with_old_weights)
    monkeypatch.setattr(ZeroModel, "load", load_without_moments)
    monkeypatch.setattr(
        torch.distributed,
        "broadcast",
        lambda tensor, *_, **__: tensor.add_(tensor.numel() == 2**16 and tensor.dim() == 1),
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    checks = check(QUICK, "model.lora_rank=4")
    assert failed(checks) == ["device", "collectives", "sandbox", "abort", "sleep", "checkpoint"]
    assert "sandbox.allow_unisolated=true" in checks["sandbox"]["detail"]


@pytest.fixture
def config(models, tmp_path):
    settings = [*write_task(tmp_path), QUICK, f"run.dir={tmp_path}/scratch/mine"]
    (tmp_path / "mine.yaml").write_text(dump_config(configure(models(), *settings)))
    return tmp_path / "mine.yaml"


def test_a_config_gets_its_worst_step(check, config, tmp_path, monkeypatch):
    sizes, forward = [], ZeroModel.__call__
    monkeypatch.setattr(
        ZeroModel, "__call__", lambda z, *a: sizes.append(a[0].input_ids.numel()) or forward(z, *a)
    )
    checks = check(config, "rollout.max_new_tokens=100", "train.micro_batch_tokens=600")
    phases = [f"worst_{phase}" for phase in ("sampling", "update", "sync", "save")]
    assert list(checks)[2:] == ["start", "sync", *phases]
    longest = len("user: Row 11???????????\nassistant:") + 1
    assert (
        f"5 x 4 responses of 100 tokens, to prompts of {longest}."
        in checks["worst_sampling"]["detail"]
    )
    assert not failed(checks) and "Peak" in checks["worst_update"]["detail"]
    assert 590 < max(sizes) <= 600 and not (tmp_path / "scratch/mine").exists()


def test_self_distillation_with_carry_over_and_saving_gets_those_phases(check, config):
    settings = "teacher.self_distill=true", "objective={policy_weight: 0, distill_weight: 1}"
    checks = check(config, *settings, "rollout.carry_over=true")
    assert not failed(checks) and "7 x 4 responses" in checks["worst_sampling"]["detail"]
    assert "wrote a checkpoint" in checks["worst_save"]["detail"]


def test_a_collective_that_hangs_is_a_failure(check, monkeypatch):
    monkeypatch.setattr(machine, "COLLECTIVES_LIMIT_S", 0.1)
    monkeypatch.setattr(machine, "_try_collectives", lambda _: time.sleep(5))
    checks = check()
    assert failed(checks) == ["collectives"] and "NCCL_P2P" in checks["collectives"]["detail"]


def test_running_out_of_memory_names_the_phase_and_the_settings(check, config, monkeypatch):
    monkeypatch.setattr(WorstStep, "update", lambda _: torch.empty(2**60))
    checks = check(config)
    assert failed(checks) == ["worst_update"] == list(checks)[-1:]
    assert "a lower train.micro_batch_tokens (now 4096)" in checks["worst_update"]["detail"]


def test_a_peak_is_seen_though_it_has_passed(cluster):
    def spike(size):
        held = torch.ones(size, dtype=torch.uint8)
        time.sleep(0.3)
        del held
        return ""

    low, high = (memory.measure(cluster, lambda s=size: spike(s)).detail for size in (1, 2**28))
    assert float(high.split()[1]) - float(low.split()[1]) > 0.2


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.lr=1e-6", "name a config first"),
        ("model.dtyp=float16", "Did you mean"),
        ("no.yaml", "no config file"),
    ],
)
def test_a_mistake_exits_2(argument, message, capfd):
    assert main(["check", argument]) == 2 and message in capfd.readouterr().err
