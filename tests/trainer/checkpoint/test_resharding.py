"""Checkpoints pass from 1 rank to 2, to 3 and back to 1, and change their ZeRO stage on the way.

Only 3 ranks need padding for the tiny models. The other ranks run this file as a script.
"""

import logging
import os
import shutil
import sys
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from support import ROOT
from support.runs import torchrun
from support.tiny import configure, make_groups
from support.updates import (
    ADVANTAGES,
    BASE,
    SMOOTH,
    Student,
    error,
    flat,
    stages,
    update,
)

from glassloop.distributed import join_cluster
from glassloop.errors import UserError
from glassloop.trainer.checkpoint.reshard import copy_part
from glassloop.trainer.checkpoint.state import State
from glassloop.trainer.checkpoint.store import checkpoint_path, load_checkpoint, save_checkpoint
from glassloop.trajectory import Hint

SETTINGS = [*BASE, SMOOTH, "train={weight_decay: 0.1, fast_path: false}"]
SETTINGS += ["teacher={self_distill: true, ema_rate: 0.3}", "objective.distill_weight=0.5"]
OFFLOAD = "train.offload_optimizer=true"
# With these, ZeRO 2 shuffles the weights within a group, and ZeRO 3 splits the groups.
REORDER = "train.deepspeed.zero_optimization={round_robin_gradients: true, sub_group_size: 9000}"
# The model, the stages of steps 1 to 4, which have 1, 2, 3 and 1 ranks, and more settings.
CASES = {
    "float32": ("llama", [2, 2, 3, 2]),
    "untied": ("untied", [3, 3, 2, 3], REORDER),
    "buffers": ("buffers", [3, 1, 2, 3]),
    "lora": ("llama", [2, 3, 3, 1], "model.lora_rank=4"),
    "bfloat16": ("llama", [3, 1, 3, 1], "model.dtype=bfloat16"),
    "bfloat16_back": ("llama", [1, 3, 1, 2], "model.dtype=bfloat16"),
    "float16": ("llama", [3, 2, 3, 2], "model.dtype=float16", OFFLOAD),
}


def make(model, stage, *settings):
    config = configure(model, *SETTINGS, f"train.zero_stage={stage}", *settings)
    return Student(config, join_cluster())


def student_of(folder, step):
    _, stage_of_step, *settings = CASES[folder.name]
    return make(folder / "model", stage_of_step[step - 1], *settings)


def take_step(policy, step):
    groups = make_groups(ADVANTAGES, seed=step)
    for trajectory in (t for group in groups for t in group.trajectories):
        trajectory.hint = Hint(np.int32([step, 5, 6]), True, False)
    assert update(policy, groups, step)["grad_norm"] > 0


def save(policy, folder, step):
    state = State(step, 0, policy.cluster.size, policy.config.train.zero_stage)
    save_checkpoint(policy, policy.teacher, state, folder)
    return checkpoint_path(folder, step)


def trained(policy):
    return [p for p in policy.model.parameters() if p.requires_grad]


def masters(policy):
    return flat(map(safe_get_full_fp32_param, trained(policy)))


def everything(policy):
    """What a checkpoint must bring back. DeepSpeed's own getters gather the optimizer's part."""
    optimizer, teacher = policy.optimizer.engine.optimizer, policy.teacher
    if policy.model.dtype == torch.float32 and not policy.adapted:  # The saved model holds these.
        assert_same(dict(policy.optimizer.master_weights(policy.model)), dict(policy.weights()))
    if hasattr(optimizer, "round_robin_bit16_groups"):
        # The getters ignore the shuffle, and have seen only the first group's moments.
        with patch.object(optimizer, "bit16_groups", optimizer.round_robin_bit16_groups):
            optimizer._link_all_hp_params()
            optimizer._relink_hp_params_optimizer_state()
    found = {"masters": masters(policy), "weights": flat(w for _, w in policy.weights())}
    for key in ("exp_avg", "exp_avg_sq"):
        found[key] = flat(safe_get_full_optimizer_state(p, key) for p in trained(policy))
    (found["step"],) = {float(state["step"]) for state in optimizer.optimizer.state.values()}
    if policy.optimizer.scales_loss:
        found["loss scale"] = optimizer.loss_scale, optimizer.loss_scaler.cur_iter
    for kind, tensors in {"average": teacher._average(), "teacher": teacher._weights()}.items():
        parts = policy.cluster.gather(tensors) if teacher._frozen.sharded else [tensors]
        for name in tensors:
            weight = policy.model.get_parameter(name)
            size = getattr(weight, "ds_numel", weight.numel())
            found[f"{kind} {name}"] = flat(part[name] for part in parts)[:size]
    return found


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def go_on(folder, step):
    """Load the step before, compare it with what was saved, take this step and save it."""
    policy = student_of(folder, step)
    if step == 1:
        shift_buffers(policy)
    else:
        load_checkpoint(policy, policy.teacher, checkpoint_path(folder, step - 1))
        assert_same(everything(policy), torch.load(folder / f"{step - 1}.pt"))
    take_step(policy, step)
    expected = everything(policy)
    if policy.cluster.rank == 0:
        torch.save(expected, folder / f"{step}.pt")
    save(policy, folder, step)


def shift_buffers(policy):
    """Otherwise a fresh model would already have the stored values."""
    for name, buffer in policy.model.named_buffers():
        if name.endswith("correction_bias"):
            buffer += 1


@pytest.fixture(scope="module")
def passed_on(models, tmp_path_factory):
    """A folder for each case, with the checkpoints of steps 1 to 3."""
    root = tmp_path_factory.mktemp("resharding")
    for case, (kind, *_) in CASES.items():
        (root / case).mkdir()
        (root / case / "model").symlink_to(models(kind))
        go_on(root / case, 1)
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        for ranks in (2, 3):
            torchrun("trainer.checkpoint.test_resharding", root, ranks=ranks)
    return root


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_one_rank_gets_exactly_what_two_or_three_saved(passed_on, case, caplog):
    folder, (_, stage_of_step, *_) = passed_on / case, CASES[case]
    files = {path: path.read_bytes() for path in folder.glob("checkpoints/**/*.*")}
    caplog.set_level(logging.INFO, "glassloop")
    policy = student_of(folder, 4)
    for step in (2, 3):
        load_checkpoint(policy, policy.teacher, checkpoint_path(folder, step))
        assert_same(everything(policy), torch.load(folder / f"{step}.pt"))
        said = f"from {step} rank(s) at ZeRO {stage_of_step[step - 1]} to 1 at ZeRO"
        assert caplog.text.count(said) == 1
    take_step(policy, 4)
    assert files == {path: path.read_bytes() for path in folder.glob("checkpoints/**/*.*")} != {}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["float32", "untied", "lora"])
def test_it_ends_with_the_weights_of_the_unbroken_run(passed_on, case):
    folder = passed_on / case
    unbroken = student_of(folder, 1)
    first = masters(unbroken)
    for step in (1, 2, 3, 4):
        take_step(unbroken, step)

    def error_after_resuming(lose_optimizer=False, lose_teacher=False):
        policy = student_of(folder, 4)
        teacher = None if lose_teacher else policy.teacher
        load_checkpoint(policy, teacher, checkpoint_path(folder, 3))
        if lose_optimizer:
            policy.optimizer.engine.optimizer.optimizer.state.clear()
        take_step(policy, 4)
        return error(masters(policy) - first, masters(unbroken) - first)

    assert error_after_resuming() < 1e-5
    assert error_after_resuming(lose_optimizer=True) > 0.1
    assert error_after_resuming(lose_teacher=True) > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "dtype", "setting"),
    [
        (1, "bfloat16", OFFLOAD),  # This changes the optimizer's class.
        (2, "float32", OFFLOAD),
        (3, "float16", OFFLOAD),
        (3, "float32", REORDER),
    ],
)
def test_a_memory_option_can_change_alone(models, tmp_path, stage, dtype, setting):
    before = None
    for step, more in enumerate([[], [setting], []], 1):
        policy = make(models(), stage, f"model.dtype={dtype}", *more)
        if before:
            load_checkpoint(policy, policy.teacher, checkpoint_path(tmp_path, step - 1))
            assert_same(everything(policy), before)
        take_step(policy, step)
        before = everything(policy)
        save(policy, tmp_path, step)


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [(2, 3), (3, 2)])
def test_a_checkpoint_from_before_the_first_update(models, tmp_path, old, new):
    resumed, fresh = make(models(), new), make(models(), new)
    load_checkpoint(resumed, resumed.teacher, save(make(models(), old), tmp_path, 0))
    for policy in (resumed, fresh):
        take_step(policy, 1)
    assert_same(everything(resumed), everything(fresh))


@pytest.mark.slow
@stages
def test_a_new_max_grad_norm_holds_after_resuming(models, tmp_path, stage):
    """After one update, Adam's first moment is a tenth of the clipped gradient."""
    policy = make(models(), stage, "train.max_grad_norm=0.01")
    policy.optimizer.load(save(make(models(), stage, "train.max_grad_norm=1"), tmp_path, 0))
    take_step(policy, 1)
    assert float(everything(policy)["exp_avg"].norm()) == pytest.approx(0.001, rel=1e-3)


@pytest.mark.slow
def test_another_model_or_a_missing_shard_is_refused(passed_on, models, tmp_path):
    policy = make(models("teacher"), 2)
    checkpoint = checkpoint_path(passed_on / "float32", 3)
    with pytest.raises(UserError, match=r"Cannot resume from .* holds other weights"):
        policy.optimizer.load(checkpoint)
    with pytest.raises(UserError, match="holds no moving average"):
        policy.teacher.restore(checkpoint)
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    (copy / "zero/zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    with pytest.raises(UserError, match=r"Cannot resume from .*No such file"):
        make(models(), 2).optimizer.load(copy)


def test_any_part_is_copied_from_any_pieces():
    whole = torch.arange(1.0, 8)
    padded = [*whole.tolist(), 0, 0]
    for cuts in ([], [3], [0, 2, 2, 7], [1, 2, 3, 4, 5, 6]):
        for start, stop in combinations(range(10), 2):
            target = torch.zeros(stop - start)
            copy_part(whole.tensor_split(cuts), start, target)
            assert target.tolist() == padded[start:stop]


if __name__ == "__main__":
    for name in CASES:
        go_on(Path(sys.argv[1], name), step=join_cluster().size)
