"""To add a rule, declare it with `@rule` and list it here."""

from glassloop.metrics.diagnosis.rules import (
    distillation,
    load,
    mismatch,
    policy,
    precision,
    responses,
    rewards,
    validation,
)

RULES = [
    rewards.no_signal,
    rewards.reward_errors,
    mismatch.mismatch,
    responses.truncation,
    responses.repetition,
    responses.length_bias,
    load.straggler,
    load.imbalance,
    policy.entropy_collapse,
    policy.instability,
    validation.category_regression,
    validation.overfit,
    distillation.teacher_gap,
    distillation.topk_too_small,
    distillation.no_distill_targets,
    precision.rounding,
]
