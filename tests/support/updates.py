"""Real updates beside plain ones, and how to compare them."""

from contextlib import ExitStack

import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from support.plain import PlainTrainer
from support.tiny import configure

from glassloop.clock import Clock
from glassloop.rollout.tokenizer import ChatTokenizer
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.teachers.checks import check_teachers
from glassloop.trainer.teachers.loading import load_teacher
from glassloop.trainer.update import Updater

stages = pytest.mark.parametrize("stage", [1, 2, 3])

# With a group that has no gradient, and one sample without it inside a group that has.
ADVANTAGES = [[1.0, -0.5, -0.5, 0.3], [0.0, 0.0, 0.0], [0.7, 0.0, -1.4], [-1.0, 1.0]]
# At its default limits, ZeRO 3 would keep the whole of a tiny model gathered.
ZERO = (
    "train.deepspeed.zero_optimization={stage3_param_persistence_threshold: 100, "
    "stage3_max_reuse_distance: 5e4, stage3_max_live_parameters: 5e4, "
    "stage3_prefetch_bucket_size: 25000, reduce_bucket_size: 20000}"
)
BASE = ["train.lr=1e-3", "train.max_grad_norm=0", "rollout.temperature=0.7", ZERO]
# Far above rounding noise, which Adam would otherwise turn into whole steps.
SMOOTH = "train.eps=1e-4"


class Student(Policy):
    """A policy that keeps its teacher and its updater at hand."""

    def __init__(self, config, cluster):
        self.clients, chat = ExitStack(), ChatTokenizer(config.model, config.data)
        checked = check_teachers(config, chat, 1, set(config.teacher.by_source), True, self.clients)
        self.teacher = load_teacher(config, checked, chat, cluster)
        super().__init__(config, cluster, chat.tokenizer)
        self.updater = Updater(self, self.teacher)


def start(cluster, model, *overrides):
    config = configure(model, *BASE, "train.head_chunk_tokens=7", *overrides)
    return Student(config, cluster), PlainTrainer(config)


def update(student, groups, step=1):
    if student.teacher:
        student.teacher.prepare(groups)
    stats = student.updater.update(groups, step, Clock(student.cluster))
    if student.teacher:
        student.teacher.after_step(student.model, stats["grad_norm"] is not None)
    share_tokens(student.cluster, groups)
    return stats


def share_tokens(cluster, groups):
    """Every rank then checks what the first one would report."""
    trajectories = [t for group in groups for t in group.trajectories]
    reported = cluster.gather([t.tokens for t in trajectories])[0]
    for trajectory, tokens in zip(trajectories, reported, strict=True):
        trajectory.tokens = tokens


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def first_gradient(policy):
    """After one update, Adam's first moment is (1 - beta1) times the gradient."""
    optimizer = policy.optimizer.engine.optimizer
    if policy.config.train.zero_stage < 3:  # DeepSpeed's lookup has seen only the first group
        optimizer._hp_optimizer_states_linked = False
        optimizer._lazy_init_hp_params_optimizer_state()
    moments = [safe_get_full_optimizer_state(p, "exp_avg") for p in policy.model.parameters()]
    return flat(moments) / (1 - policy.config.train.betas[0])


def masters(policy):
    return flat(safe_get_full_fp32_param(p) for p in policy.model.parameters())


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def assert_plain_gradient(policy, plain, groups):
    stats = update(policy, groups)
    loss, norm = plain.step(groups)
    assert error(first_gradient(policy), flat(p.grad for p in plain.model.parameters())) < 2e-5
    assert stats["loss"] == pytest.approx(loss, abs=1e-5)
    assert stats["grad_norm"] == pytest.approx(norm, rel=1e-4)
