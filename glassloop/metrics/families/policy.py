"""Policy and optimization: how hard each step pushes, and how far the policy moves."""

import numpy as np

from glassloop.metrics.batch import Batch
from glassloop.metrics.metric import Metric
from glassloop.metrics.reducers import highest, like_loss, seq, tok, value
from glassloop.metrics.splits import Split
from glassloop.trajectory import MAX_LOG_RATIO


def _clipped(b: Batch) -> np.ndarray:
    low, high = b.objective.ratio_bounds
    return -b.advantage * np.clip(b.ratio, low, high) > -b.advantage * b.ratio


def _k3(b: Batch) -> np.ndarray:
    u = np.clip(b.token.ref_logprobs - b.token.logprobs, -MAX_LOG_RATIO, MAX_LOG_RATIO)
    return np.expm1(u) - u


def _unclipped_loss(b: Batch) -> np.ndarray:
    kl = b.objective.kl_coef * _k3(b) if b.objective.kl_coef else 0
    return kl - b.ratio * b.advantage


# fmt: off
METRICS = [
    Metric("policy_shift/update_kl", value, lambda b: b.step.update_kl,
           "The mean k3 from old to the weights after the step, over the tokens of "
           "`metrics.update_kl_samples` samples. In bfloat16, rounding gives it a floor.",
           ("train/update_kl",),
           healthy="Steady. If it jumps tenfold and the reward then falls, lower `train.lr`."),
    Metric("policy_shift/ppo_kl", seq, lambda b: b.token.old_logprobs - b.token.logprobs,
           "old - cur. With one update a step it is 0 by construction.",
           ("train/ppo_kl",), Split.OUTCOME),
    Metric("policy_shift/ois", seq, lambda b: b.ratio,
           "The ratio r of the policy loss. With one update a step it is 1.",
           ("train/ois",), Split.OUTCOME),
    Metric("policy_shift/pg_clipfrac", seq, _clipped,
           "Tokens whose clipped term is the larger, and so give no gradient.",
           ("train/pg_clipfrac",), Split.OUTCOME,
           healthy="If it keeps rising, lower `train.lr` or `train.updates_per_step`. "
           "GSPO clips far more by design."),
    Metric("policy_shift/log_probs", seq, lambda b: b.token.logprobs, "cur.", ("train/log_probs",)),
    Metric("policy_shift/old_log_probs", seq, lambda b: b.token.old_logprobs, "old.",
           ("train/old_log_probs", "train_inference_mismatch/log_probs", "rollout/log_probs")),
    Metric("policy_shift/ref_log_probs", seq, lambda b: b.token.ref_logprobs, "ref.",
           ("rollout/ref_log_probs",)),
    Metric("policy_shift/ref_kl", seq, lambda b: b.token.logprobs - b.token.ref_logprobs,
           "cur - ref.", ("train/ref_kl",), Split.OUTCOME),

    Metric("optimization/loss", value, lambda b: b.step.loss,
           "The whole objective. This and the next four are means over the step's updates.",
           ("train/loss",)),
    Metric("optimization/pg_loss", value, lambda b: b.step.pg_loss,
           "The importance-weighted policy loss. Its size says little about progress.",
           ("policy_shift/pg_loss", "train/pg_loss")),
    Metric("optimization/entropy_loss", value, lambda b: b.step.entropy_loss,
           "The entropy in the objective, without its coefficient.", ("train/entropy_loss",)),
    Metric("optimization/kl_loss", value, lambda b: b.step.kl_loss,
           "The KL in the objective, without its coefficient. Absent without a reference.",
           ("train/kl_loss", "actor/kl_loss")),
    Metric("optimization/grad_norm", value, lambda b: b.step.grad_norm,
           "The gradient's global L2 norm before clipping; 0 for an update with no gradient.",
           ("train/grad_norm", "actor/grad_norm"),
           healthy="Steady. On repeated spikes, check the mismatch and then lower `train.lr`."),
    Metric("optimization/lr-pg_<i>", value, lambda b: dict(enumerate(b.step.lr)),
           "The learning rate of matrices (0) and of the other parameters (1).",
           ("train/lr-pg_<i>",)),
    Metric("actor/pg_loss", value,
           lambda b: b.step.pg_loss if b.objective.policy_weight else b.step.distill_loss,
           "The policy loss; with `objective.policy_weight=0`, the distillation loss, as in SDPO."),
    Metric("optimization/policy_weight", value, lambda b: b.step.policy_weight,
           "`objective.policy_weight`, so that a log shows whether the rewards are trained on."),
    Metric("actor/lr", value, lambda b: b.step.lr[0], "The learning rate."),
    Metric("optimization/skipped_updates", value, lambda b: b.step.skipped_updates,
           "This step's updates in which no sample had a gradient.",
           healthy="Mostly 0. Otherwise see the unanimous-group fractions."),
    Metric("optimization/nonfinite_updates", value, lambda b: b.step.nonfinite_updates,
           "This step's updates that were dropped for a NaN or infinite gradient.",
           healthy="0. Otherwise lower `train.lr` and check the size of the rewards."),
    Metric("optimization/update_survival", value, lambda b: b.step.update_survival,
           "The share of the master weights' change since the start that the sampling weights "
           "have: the projection of one change on the other, over a fixed sample of weights.",
           healthy="1 in float32. In 16 bits it rises as the change grows. If it stays under 0.5 "
           "and the run learns little, see [Precision](precision.md)."),
    Metric("optimization/loss_scale", value, lambda b: b.step.loss_scale,
           "In float16: what the loss is multiplied by, so that small gradients do not underflow.",
           healthy="It falls in the first step and then settles. Near 1, use bfloat16."),
    Metric("optimization/entropy", tok, lambda b: b.token.entropy,
           "The entropy over the whole vocabulary, in nats, before the step.", (), Split.POSITION,
           healthy="No fixed range. If it collapses while the reward is flat, raise "
           "`objective.clip_high` or `objective.entropy_coef`."),
    Metric("actor/entropy", like_loss, lambda b: b.token.entropy, "The same entropy."),

    Metric("grpo_loss/kl_divergence_mean", seq, _k3,
           "k3 from cur to ref, without the loss's cap of 10.", (), Split.OUTCOME,
           healthy="Slow growth. If it runs away, raise `objective.kl_coef`."),
    Metric("grpo_loss/kl_divergence_max", highest, _k3, "The same, for the worst token."),
    Metric("grpo_loss/policy_gradient_loss", seq, lambda b: b.ratio * b.advantage,
           "r A: the unclipped objective, which is the loss negated."),
    Metric("grpo_loss/total_loss", seq, _unclipped_loss, "`kl_coef` k3 - r A."),

    Metric("training/global_step", value, lambda b: b.step.number, "The step, from 1."),
    Metric("training/epoch", value, lambda b: b.step.epoch,
           "The epoch of the step's last row, from 0."),
    Metric("rollout/num_groups", value, lambda b: b.step.groups,
           "The groups that were trained on. Diagnosis judges sampling noise by it."),
    Metric("rollout/num_samples", value, lambda b: b.step.samples, "Their samples."),
    Metric("rollout/step", value, lambda b: b.step.number, "The axis of the rollout's sections."),
    Metric("train/step", value, lambda b: b.step.number * b.step.updates,
           "Updates so far: the axis of the trainer's sections."),
]
# fmt: on
