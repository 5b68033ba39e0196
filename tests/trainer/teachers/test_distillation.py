"""Local teachers on real DeepSpeed against plain PyTorch. test_ranks.py runs it on two ranks."""

import numpy as np
import pytest
import torch
from support.plain import divergence, gaps
from support.tiny import VOCAB, make_groups, open_model, plain_scores
from support.updates import (
    ADVANTAGES,
    SMOOTH,
    assert_plain_gradient,
    error,
    first_gradient,
    flat,
    masters,
    share_tokens,
    stages,
    start,
    update,
)

from glassloop import UserError
from glassloop.trainer.checkpoint.state import State
from glassloop.trainer.checkpoint.store import load_checkpoint, save_checkpoint
from glassloop.trainer.validation import compare_with_teacher
from glassloop.trajectory import Hint

pytestmark = pytest.mark.slow

DISTIL = "objective={policy_weight: 0, distill_weight: 1}"
SELF = "teacher={self_distill: true, ema_rate: 0.3}"


def taught_by(cluster, models, teacher, *overrides, student="llama"):
    settings = f"teacher.model={models(teacher)}", DISTIL, "train.micro_batch_tokens=30"
    return start(cluster, models(student), *settings, *overrides)


def samples(groups):
    return [(group, t) for group in groups for t in group.trajectories]


def with_hints(seed=0):
    """Of many lengths, some shared by siblings, and none for every fourth sample."""
    groups, rng = make_groups(ADVANTAGES, seed), np.random.default_rng(seed)
    for number, (_, t) in enumerate(samples(groups)):
        if number % 2 == 0:
            ids = rng.integers(0, 256, rng.integers(1, 40)).astype(np.int32)
        t.hint = None if number % 4 == 3 else Hint(ids, True, False)
    return groups


@stages
@pytest.mark.parametrize("beta", [0, 0.1, 0.5, 1])
def test_loss_and_gradient_match_float64(cluster, models, stage, beta):
    settings = f"train.zero_stage={stage}", f"objective.beta={beta}"
    policy, plain = taught_by(cluster, models, "teacher", *settings)
    assert_plain_gradient(policy, plain, make_groups(ADVANTAGES))


@pytest.mark.parametrize(
    ("stage", "objective"),
    [
        (1, "{top_k: 5}"),
        (2, "{top_k: 5, top_k_tail: true, beta: 0}"),
        (3, "{top_k: 9, top_k_tail: true, top_k_ids: student, beta: 1}"),
        (1, "{top_k: 5, top_k_ids: student, temperature: 2}"),
        (2, "{top_k: 9999, temperature: 0.5, aggregation: sequence_mean}"),
        (3, "{entropy_weighting: true, mask_truncated: true}"),
        (2, "{policy_weight: 0.7, distill_weight: 0.4, kl_coef: 0.1, entropy_coef: 0.1}"),
        (3, "{policy_weight: 1, distill_weight: 0}"),
    ],
)
def test_every_form_of_the_objective(cluster, models, stage, objective):
    settings = f"train.zero_stage={stage}", f"objective={objective}"
    assert_plain_gradient(
        *taught_by(cluster, models, "teacher", *settings), make_groups(ADVANTAGES)
    )


def test_the_sampled_estimator_has_the_surrogates_gradient_and_reports_the_gap(cluster, models):
    objective = "objective={distill_estimator: sampled, beta: 1, importance: none}"
    policy, plain = taught_by(cluster, models, "teacher", objective)
    groups = make_groups(ADVANTAGES)
    stats = update(policy, groups)
    plain.step(groups)
    assert error(first_gradient(policy), flat(p.grad for p in plain.model.parameters())) < 2e-5
    gap = np.concatenate([t.tokens["teacher_gap"] for _, t in samples(groups)])
    assert stats["loss"] == pytest.approx(-gap.mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("student", "teacher", "setting"),
    [
        ("llama", "padded", "objective.beta=0"),
        ("llama", "padded", "objective={top_k: 20, top_k_tail: true}"),
        ("padded", "llama", "objective.beta=1"),
        ("padded", "llama", "objective={top_k: 20, top_k_ids: student}"),
        ("gemma2", "phi", "train.zero_stage=3"),
        ("phi", "gemma2", "train={zero_stage: 3, gradient_checkpointing: true}"),
        ("llama", "recurrent", "train.micro_batch_tokens=4096"),
        ("recurrent", "teacher", "train.micro_batch_tokens=4096"),
        ("llama", "scaled_head", "train.zero_stage=3"),
        ("scaled_head", "teacher", "train.zero_stage=3"),
        ("llama", "teacher", "train.fast_path=false"),
    ],
)
def test_any_head_and_route_on_either_side(cluster, models, student, teacher, setting):
    policy, plain = taught_by(cluster, models, teacher, setting, student=student)
    assert_plain_gradient(policy, plain, make_groups(ADVANTAGES))


def test_an_id_that_the_teacher_lacks_has_no_gap_and_does_no_harm(cluster, models):
    policy, _ = taught_by(cluster, models, "llama", student="padded")
    groups = make_groups(ADVANTAGES)
    t = groups[0].trajectories[0]
    t.response_ids[0] = VOCAB + 5
    assert update(policy, groups)["grad_norm"] > 0
    assert np.isnan(t.tokens["teacher_gap"]).tolist() == (t.response_ids >= VOCAB).tolist()


@stages
@pytest.mark.parametrize("offload", ["false", "true"])
def test_ranks_with_unequal_work_stay_in_step(cluster, models, stage, offload):
    settings = f"train={{zero_stage: {stage}, micro_batch_tokens: 1}}", f"teacher.offload={offload}"
    policy, plain = taught_by(cluster, models, "teacher", *settings)
    assert_plain_gradient(policy, plain, make_groups([[1.0, -1.0, 0.5]]))
    if stage == 3:
        head = policy.teacher._scorer.head.weight
        assert head.numel() == 0 and head.ds_tensor.numel() == head.ds_numel / cluster.size


@pytest.mark.parametrize("weight", [0, 1])
@pytest.mark.parametrize("self_distill", [False, True])
def test_dummy_samples_leave_zero_3_the_same_trace_on_every_rank(
    cluster, models, weight, self_distill
):
    """DeepSpeed compares the ranks' traces only at a later step."""
    teacher = SELF if self_distill else f"teacher.model={models('teacher')}"
    settings = "train={zero_stage: 3, micro_batch_tokens: 1}", f"objective.distill_weight={weight}"
    policy, plain = start(cluster, models(), teacher, SMOOTH, *settings)
    for step, advantages in enumerate([[1.0], [1.0, -1.0, 0.5], [1.0, -1.0], [1.0]], 1):
        groups = make_groups([advantages], seed=step)
        if self_distill:
            groups[0].trajectories[0].hint = Hint(np.arange(9, dtype=np.int32), True, False)
        found = update(policy, groups, step)["grad_norm"]
        assert found == pytest.approx(plain.step(groups)[1], rel=1e-3)


@stages
def test_long_hints_do_not_take_the_teacher_over_the_token_budget(cluster, models, stage):
    settings = f"train={{zero_stage: {stage}, micro_batch_tokens: 200}}"
    policy, plain = start(cluster, models(), SELF, DISTIL, settings)
    groups, fed = make_groups(ADVANTAGES), []
    for number, (_, t) in enumerate(samples(groups)):
        t.hint = Hint(np.arange(number, 15 * number + 9, dtype=np.int32), False, True)
    embedding = policy.teacher._scorer.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    assert_plain_gradient(policy, plain, groups)
    assert 100 < max(fed) <= 200


@pytest.mark.parametrize("off_policy", [False, True])
def test_replies_carry_no_loss_and_foreign_tokens_no_weight(cluster, models, off_policy):
    groups = make_groups(ADVANTAGES, longest=20)
    for _, t in samples(groups):
        t.loss_mask[2:-2] = False
        t.rollout_logprobs = None if off_policy else t.rollout_logprobs
    policy, plain = taught_by(cluster, models, "teacher", "objective.policy_weight=1")
    assert_plain_gradient(policy, plain, groups)


@stages
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_teacher_equal_to_the_student_has_no_gap(cluster, models, stage, dtype):
    settings = f"train.zero_stage={stage}", f"model.dtype={dtype}"
    policy, _ = taught_by(cluster, models, "llama", *settings)
    groups = make_groups(ADVANTAGES)
    assert update(policy, groups)["loss"] == pytest.approx(0, abs=1e-6)
    for _, t in samples(groups):
        # ZeRO moves the student's weights in memory, which can change a product's last bit.
        assert abs(t.tokens["teacher_gap"]).max() < 2e-6 and (t.tokens["topk_overlap"] == 1).all()


def test_each_column_matches_float64(cluster, models):
    settings = "objective.temperature=1.5", "metrics.overlap_k=30"
    policy, plain = taught_by(cluster, models, "teacher", *settings)
    groups = make_groups(ADVANTAGES)
    compare_with_teacher(policy, policy.teacher, groups)
    share_tokens(cluster, groups)
    for group, t in samples(groups):
        student, teacher = (side.detach() for side in plain.distributions(group, t))
        for i, token in enumerate(t.response_ids):
            expected = gaps(student[i], teacher[i], token, 30)
            expected["divergence"] = divergence(
                student[i], teacher[i], token, plain.config.objective
            )
            assert {name: float(t.tokens[name][i]) for name in expected} == pytest.approx(
                {name: float(value) for name, value in expected.items()}, abs=2e-5
            )


@stages
@pytest.mark.parametrize("objective", ["{}", "{policy_weight: 1, entropy_weighting: true}"])
def test_self_distillation_follows_plain_pytorch_over_steps(cluster, models, stage, objective):
    train = f"train={{zero_stage: {stage}, updates_per_step: 2, lr: 0.01, micro_batch_tokens: 30}}"
    policy, plain = start(cluster, models(), SELF, DISTIL, f"objective={objective}", train, SMOOTH)
    before = masters(policy)
    for step in (1, 2, 3):
        groups = with_hints(step)
        stats = update(policy, groups, step)
        expected = tuple(plain.step(groups))
        assert (stats["loss"], stats["grad_norm"]) == pytest.approx(expected, rel=2e-3, abs=1e-5)
        assert all(("divergence" in t.tokens) == bool(t.hint) for _, t in samples(groups))
    assert error(masters(policy) - before, flat(plain.model.parameters()) - before) < 2e-3


def test_self_distillation_with_nothing_to_show_learns_nothing(cluster, models):
    policy, _ = start(cluster, models(), SELF, DISTIL)
    stats = update(policy, make_groups(ADVANTAGES))
    assert (stats["distill_loss"], stats["skipped_updates"]) == (0, 1)
    groups = make_groups(ADVANTAGES)
    for group, t in samples(groups):
        t.hint = Hint(group.prompt_ids, False, False)
    assert update(policy, groups)["distill_loss"] == pytest.approx(0, abs=1e-6)


def test_the_average_stands_still_when_no_gradient_was_finite(cluster, models):
    policy, _ = start(cluster, models(), SELF, "objective.distill_weight=1")
    update(policy, with_hints())
    before, groups = flat(policy.teacher._average().values()), with_hints()
    groups[0].trajectories[0].advantage = float("nan")
    assert update(policy, groups, 2)["nonfinite_updates"] == 1
    assert torch.equal(flat(policy.teacher._average().values()), before)


@stages
def test_the_average_keeps_small_steps_in_bfloat16(cluster, models, stage):
    """Each step's share is below bfloat16's resolution, but their sum is not."""
    settings = "teacher={self_distill: true, ema_rate: 0.005}", f"train.zero_stage={stage}"
    policy, _ = start(cluster, models(), "model.dtype=bfloat16", DISTIL, *settings)
    update(policy, with_hints())
    for _ in range(1500):
        policy.teacher.after_step(policy.model, updated=True)
    groups = make_groups(ADVANTAGES)
    for group, t in samples(groups):
        t.hint = Hint(group.prompt_ids, False, False)
    compare_with_teacher(policy, policy.teacher, groups)
    share_tokens(cluster, groups)
    first = open_model(models(), torch.bfloat16)
    gap, moved = 0, 0
    for group, t in samples(groups):
        old = plain_scores(first, group.prompt_ids, t.response_ids)[0].detach().float().numpy()
        gap += np.abs(t.tokens["teacher_gap"]).sum()
        moved += np.abs(t.tokens["teacher_logprobs"] - old).sum()
    assert gap < moved / 20


@stages
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_checkpoint_holds_the_average(cluster, models, tmp_path, stage, dtype):
    folder, shape = cluster.gather(tmp_path)[0], f"train.zero_stage={stage}"
    settings = SELF, DISTIL, shape, f"model.dtype={dtype}", "teacher.offload=true"
    (policy, _), (resumed, _) = (start(cluster, models(), *settings) for _ in range(2))
    update(policy, with_hints())
    save_checkpoint(policy, policy.teacher, State(1, 4, cluster.size, stage), folder)
    cluster.gather(None)
    load_checkpoint(resumed, resumed.teacher, folder / "checkpoints/step_000001")
    for step in (2, 3):
        for each in (policy, resumed):
            update(each, with_hints(step), step)
    assert torch.equal(masters(resumed), masters(policy))
    with pytest.raises(UserError, match="holds no moving average"):
        resumed.teacher.restore(folder)
