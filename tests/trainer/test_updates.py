"""Real DeepSpeed against plain PyTorch. test_ranks.py runs this file again on two ranks."""

import numpy as np
import pytest
import torch
from support.tiny import make_groups, make_tokenizer, open_model, plain_scores
from support.updates import (
    ADVANTAGES,
    SMOOTH,
    ZERO,
    assert_plain_gradient,
    error,
    first_gradient,
    flat,
    masters,
    stages,
    start,
    update,
)

from glassloop.clock import Clock
from glassloop.metrics.batch import batch_of
from glassloop.metrics.families import METRICS
from glassloop.metrics.metric import evaluate
from glassloop.metrics.splits import Categories
from glassloop.trainer.checkpoint.export import export
from glassloop.trainer.checkpoint.state import State
from glassloop.trainer.checkpoint.store import save_checkpoint, save_model

pytestmark = pytest.mark.slow


@stages
@pytest.mark.parametrize("budget", [1, 30, 4096])
@pytest.mark.parametrize("fast", ["true", "false"])
def test_gradient_does_not_depend_on_path_or_split(cluster, models, stage, budget, fast):
    """The model has dropout, and its samples end on the pad id."""
    settings = f"train={{zero_stage: {stage}, micro_batch_tokens: {budget}, fast_path: {fast}}}"
    policy, plain = start(cluster, models(), settings)
    assert policy.route.shares_prompts == (fast == "true")
    assert_plain_gradient(policy, plain, make_groups(ADVANTAGES))


@stages
@pytest.mark.parametrize("option", ["gradient_checkpointing", "offload_optimizer"])
def test_memory_options_keep_the_gradient(cluster, models, stage, option):
    settings = f"train={{zero_stage: {stage}, micro_batch_tokens: 30, {option}: true}}"
    assert_plain_gradient(*start(cluster, models("untied"), settings), make_groups(ADVANTAGES))


def test_gradient_checkpointing_runs_each_layer_again(cluster, models):
    policy, _ = start(cluster, models(), "train.gradient_checkpointing=true")
    calls = []
    policy.model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    update(policy, make_groups([[1.0, -1.0]]))
    assert len(calls) == 3  # forward, again for backward, and update_kl


@stages
def test_signal_in_the_first_micro_batch_alone_survives(cluster, models, stage):
    """The longest sample goes first, and the later ones add next to nothing."""
    groups = make_groups([[1e-9] * 6], seed=1)
    max(groups[0].trajectories, key=lambda t: len(t.response_ids)).advantage = 1.0
    settings = f"train={{zero_stage: {stage}, micro_batch_tokens: 1}}"
    assert_plain_gradient(*start(cluster, models(), settings), groups)


@stages
@pytest.mark.parametrize("advantages", [[[1.0]], [[1.0, -1.0, 0.5], [0.0]], [[1.0, -1.0, 0.5]]])
def test_ranks_with_unequal_work_stay_in_step(cluster, models, stage, advantages):
    """For the policy's passes and the reference's."""
    for objective in ("{}", "{kl_coef: 0.1}", "{entropy_coef: 0.1}"):
        train = f"train={{zero_stage: {stage}, micro_batch_tokens: 1}}"
        policy, plain = start(cluster, models(), train, f"objective={objective}")
        assert_plain_gradient(policy, plain, make_groups(advantages))


@pytest.mark.parametrize(
    ("stage", "objective"),
    [
        (1, "{clip_low: 0.1, clip_high: 0.28, dual_clip: 1.2, mask_truncated: true}"),
        (2, "{aggregation: fixed_length, importance: none, kl_coef: 0.5, kl_estimator: k1}"),
        (3, "{ratio: sequence, aggregation: sequence_mean, clip_low: 0.05}"),
        (1, "{importance: sequence, kl_coef: 0.5, kl_estimator: k2, policy_weight: 0.5}"),
        (2, "{importance_mode: mask, entropy_coef: 0.1}"),
        (3, "{kl_coef: 0.5, entropy_coef: 0.1, mask_truncated: true, aggregation: sequence_mean}"),
    ],
)
def test_several_steps_of_several_updates_follow_plain_pytorch(cluster, models, stage, objective):
    train = f"train={{zero_stage: {stage}, updates_per_step: 2, lr: 3e-3, weight_decay: 0.1}}"
    settings = train, f"objective={objective}", "train.max_grad_norm=0.5", SMOOTH
    policy, plain = start(cluster, models(), "train.micro_batch_tokens=30", *settings)
    before = masters(policy)
    for step in (1, 2):
        groups = make_groups(ADVANTAGES, seed=step)
        stats = update(policy, groups, step)
        loss, norm = plain.step(groups)
        assert (stats["loss"], stats["grad_norm"]) == pytest.approx(
            (loss, norm), rel=1e-3, abs=1e-5
        )
    assert error(masters(policy) - before, flat(plain.model.parameters()) - before) < 1e-3
    late = groups[-1].trajectories[0].tokens
    assert np.abs(late["logprobs"] - late["old_logprobs"]).max() > 0.01  # the ratio was not 1


@stages
@pytest.mark.parametrize("size", [1e-5, 1, 100])
def test_float16_has_the_plain_gradient_at_any_size(cluster, models, stage, size):
    """Unscaled, the smallest underflows in the head. The others overflow at the first scale."""
    settings = f"train={{zero_stage: {stage}, micro_batch_tokens: 30}}", "model.dtype=float16"
    policy, plain = start(cluster, models(), *settings)
    groups = make_groups([[size * advantage for advantage in group] for group in ADVANTAGES])
    stats = update(policy, groups)
    _, norm = plain.step(groups)
    assert error(first_gradient(policy), flat(p.grad for p in plain.model.parameters())) < 5e-3
    assert stats["grad_norm"] == pytest.approx(norm, rel=5e-3)
    assert stats["nonfinite_updates"] == 0 and (stats["loss_scale"] < 2**20) == (size >= 1)


@stages
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_update_survival_is_the_projection_over_all_weights(cluster, models, stage, dtype):
    settings = f"train={{zero_stage: {stage}, lr: 3e-5}}", f"model.dtype={dtype}"
    policy, _ = start(cluster, models(), *settings)
    before = masters(policy)
    assert update(policy, make_groups([[0.0, 0.0]]))["update_survival"] is None
    found = update(policy, make_groups(ADVANTAGES))["update_survival"]
    whole, kept = masters(policy) - before, flat(w for _, w in policy.weights()) - before
    assert found == pytest.approx(float(kept @ whole / (whole @ whole)), rel=1e-4)
    assert found == 1 if dtype == "float32" else (found < 0.3) == (dtype == "bfloat16")


@stages
def test_bfloat16_tracks_float32_at_a_small_learning_rate(cluster, models, tmp_path, stage):
    """Fifty steps of 1e-6 are below bfloat16's resolution at these weights."""
    open_model(models(), torch.bfloat16).save_pretrained(tmp_path)  # on the first rank only
    make_tokenizer().save_pretrained(tmp_path)
    rounded = cluster.gather(tmp_path)[0]
    changes = []
    for dtype in ("float32", "bfloat16"):
        settings = f"train={{zero_stage: {stage}, lr: 1e-6}}", "metrics.update_kl_samples=0"
        policy, _ = start(cluster, rounded, f"model.dtype={dtype}", *settings)
        assert policy.route.shares_prompts and policy.model.dtype == getattr(torch, dtype)
        before = masters(policy)
        for step in range(1, 51):
            update(policy, make_groups([[1.0, -1.0]], seed=step % 5), step)
        changes.append(masters(policy) - before)
    assert error(changes[1], changes[0]) < 0.1


@stages
@pytest.mark.parametrize("offload", ["false", "true"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_gradients_are_summed_in_float32(cluster, models, stage, offload, dtype):
    """In bfloat16, a thousandth added to 1 is lost every time."""
    gradients = []
    small_step = 1e-3 if dtype == "bfloat16" else 2e-4
    for small in (0.0, small_step):
        (group,) = make_groups([[1.0] * 101])
        for trajectory in group.trajectories:
            trajectory.response_ids, trajectory.loss_mask = np.int32([1, 2]), np.ones(2, bool)
            trajectory.rollout_logprobs = np.zeros(2, np.float32)
            trajectory.advantage = small if trajectory.repetition_id else 1.0
        train = (
            f"train={{zero_stage: {stage}, micro_batch_tokens: 1, offload_optimizer: {offload}}}"
        )
        policy, _ = start(
            cluster, models(), f"model.dtype={dtype}", "objective.importance=none", train
        )
        policy.optimizer.set_loss_scale(2.0**12)  # which spares it the repeats
        update(policy, [group])
        gradients.append(first_gradient(policy))
    assert float(gradients[1].norm() / gradients[0].norm()) - 1 == pytest.approx(
        100 * small_step, rel=0.05
    )


def test_dropout_is_off_in_every_pass(cluster, models):
    settings = (
        "objective.kl_coef=1",
        "train={updates_per_step: 2, lr: 0, gradient_checkpointing: true}",
    )
    policy, _ = start(cluster, models("gpt2"), *settings)
    groups = make_groups(ADVANTAGES)
    assert update(policy, groups)["kl_loss"] == pytest.approx(0, abs=1e-9)
    for tokens in (t.tokens for group in groups for t in group.trajectories):
        assert tokens["logprobs"] == pytest.approx(tokens["old_logprobs"], abs=1e-5)


@stages
def test_a_step_with_no_gradient_leaves_the_weights_alone(cluster, models, stage):
    policy, _ = start(cluster, models(), f"train.zero_stage={stage}", "train.weight_decay=0.1")
    update(policy, make_groups(ADVANTAGES))  # gives Adam momentum
    before, groups = masters(policy), make_groups([[0.0, 0.0]])
    stats = update(policy, groups, 2)
    assert torch.equal(masters(policy), before)
    assert (stats["skipped_updates"], stats["update_kl"]) == (1, 0)
    assert "training_flops" not in stats and "entropy" in groups[0].trajectories[0].tokens


@stages
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_gradient_that_is_not_finite_is_dropped_and_counted(cluster, models, stage, dtype):
    settings = f"train.zero_stage={stage}", f"model.dtype={dtype}"
    (policy, _), (untouched, _) = (start(cluster, models(), *settings) for _ in range(2))
    stats = update(policy, make_groups([[float("nan"), 1.0]]))
    assert (stats["nonfinite_updates"], stats["grad_norm"]) == (1, None)
    for each in (policy, untouched):
        update(each, make_groups(ADVANTAGES))
    assert torch.equal(masters(policy), masters(untouched))


def test_weights_can_be_gathered_after_a_forward_only_pass(cluster, models):
    """ZeRO 3 has by then begun to prefetch for a backward pass that will not come."""
    limits = [
        f"{ZERO.split('=')[0]}.stage3_max_{k}=5e5" for k in ("reuse_distance", "live_parameters")
    ]
    settings = "train={zero_stage: 3, micro_batch_tokens: 1}", SMOOTH, *limits
    policy, plain = start(cluster, models("deep"), *settings)
    for step in (1, 2):
        groups = make_groups(ADVANTAGES, seed=step)
        update(policy, groups, step)
        plain.step(groups)
        assert error(flat(w for _, w in policy.weights()), flat(plain.model.parameters())) < 1e-4


@stages
def test_the_warm_up_reaches_the_optimizer(cluster, models, stage):
    """Adam's first step moves a weight by the learning rate."""
    policy, _ = start(cluster, models(), f"train={{zero_stage: {stage}, warmup_steps: 4}}")
    before = masters(policy)
    assert update(policy, make_groups(ADVANTAGES))["lr"] == [2.5e-4] * 2
    assert float((masters(policy) - before).abs().max()) == pytest.approx(2.5e-4, rel=1e-3)


@stages
def test_saved_models_keep_their_buffers(cluster, models, tmp_path, stage):
    folder, (policy, _) = (
        cluster.gather(tmp_path)[0],
        start(cluster, models("buffers"), f"train.zero_stage={stage}"),
    )
    save_checkpoint(policy, None, State(1, 4, cluster.size, stage), folder)
    save_model(policy, folder / "model")
    cluster.gather(None)
    expected = open_model(models("buffers")).state_dict()
    assert expected["model.layers.1.mlp.gate.e_score_correction_bias"].any()
    for saved in ("model", "checkpoints/step_000001"):
        torch.testing.assert_close(
            open_model(folder / saved).state_dict(), expected, atol=0, rtol=0
        )


def test_update_kl_is_k3_from_old_to_the_new_weights(cluster, models):
    policy, plain = start(cluster, models(), "metrics.update_kl_samples=99", SMOOTH)
    groups = make_groups(ADVANTAGES)
    found = update(policy, groups)["update_kl"]
    plain.step(groups)
    old, new = (
        flat(
            plain_scores(m, g.prompt_ids, t.response_ids, 0.7)[0]
            for g in groups
            for t in g.trajectories
        )
        for m in (plain.reference, plain.model)
    )
    assert found == pytest.approx(float(((new - old).exp() - (new - old) - 1).mean()), rel=1e-3)


@pytest.mark.parametrize("budget", [1, 4096])
def test_metrics_of_a_fixed_batch_do_not_depend_on_ranks_or_split(cluster, models, budget):
    """However many ranks there are, the row is that of one plain pass."""
    policy, plain = start(cluster, models(), f"train.micro_batch_tokens={budget}")
    trained, scored = make_groups(ADVANTAGES), make_groups(ADVANTAGES)
    update(policy, trained)
    for group in scored:
        for t in group.trajectories:
            scores = plain_scores(plain.model, group.prompt_ids, t.response_ids, 0.7)
            logprobs, entropy = (values.detach().numpy() for values in scores)
            t.tokens = {"logprobs": logprobs, "old_logprobs": logprobs, "entropy": entropy}
    found, expected = (
        evaluate(METRICS, batch_of(groups, policy.config.objective, 100), Categories("ab", 5))
        for groups in (trained, scored)
    )
    assert len(expected) > 300
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)


@stages
@pytest.mark.parametrize(
    ("kind", "dtype"), [("llama", "bfloat16"), ("untied", "float32"), ("llama", "float16")]
)
def test_checkpoints_resume_and_export(cluster, models, tmp_path, stage, kind, dtype):
    """Tied and untied heads come back as they were trained."""
    folder = cluster.gather(tmp_path)[0]
    settings = f"train.zero_stage={stage}", f"model.dtype={dtype}"
    (policy, _), (resumed, _) = (start(cluster, models(kind), *settings) for _ in range(2))
    update(policy, make_groups(ADVANTAGES))
    save_checkpoint(policy, None, State(1, 4, cluster.size, stage), folder)
    save_model(policy, folder / "model")
    if cluster.rank == 0:
        export(folder / "checkpoints/step_000001", folder / "exported", "float32")
    cluster.gather(None)

    exported, final = open_model(folder / "exported"), open_model(folder / "model")
    assert torch.equal(flat(exported.parameters()), masters(policy))
    assert torch.equal(flat(final.parameters()), flat(tensor for _, tensor in policy.weights()))
    for model in (exported, final):
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == (kind == "llama")

    resumed.optimizer.load(folder / "checkpoints/step_000001")
    for each in (policy, resumed):
        update(each, make_groups(ADVANTAGES, seed=2), 2)
    assert torch.equal(masters(resumed), masters(policy))

    frozen, _ = start(cluster, models(kind), *settings, "train.eps=1e9")  # a new setting holds
    frozen.optimizer.load(folder / "checkpoints/step_000001")
    update(frozen, make_groups(ADVANTAGES, seed=2), 2)
    assert error(masters(frozen), flat(exported.parameters())) < 1e-8


def test_only_the_first_rank_receives_the_results_of_a_training_pass(cluster, models):
    policy, _ = start(cluster, models())
    groups = make_groups(ADVANTAGES)
    stats = policy.updater.update(groups, 1, Clock(cluster))
    assert all(bool(t.tokens) == (cluster.rank == 0) for g in groups for t in g.trajectories)
    assert cluster.gather(stats["update_kl"]) == [stats["update_kl"]] * cluster.size
    sent = [(cluster.rank, rank, "x" * rank) for rank in range(cluster.size)]
    assert cluster.exchange(sent) == [(r, *sent[cluster.rank][1:]) for r in range(cluster.size)]
