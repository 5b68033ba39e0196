"""Distillation: how far the student is from its teacher, at `objective.temperature`."""

from collections.abc import Callable

import numpy as np

from glassloop.metrics.batch import Batch, Unmeasured
from glassloop.metrics.metric import Metric
from glassloop.metrics.reducers import smp, tok, value
from glassloop.metrics.splits import Split


def _succeeded(b: Batch) -> np.ndarray:
    """A sample that was not judged is no success."""
    if "hinted" not in b.sample or "unjudged" not in b.sample:  # no self-distillation, or no reward
        raise Unmeasured
    return 1.0 * (b.sample.correct == 1)


def _hints(name: str, values: Callable[[Batch], np.ndarray], meaning: str, **more: str) -> Metric:
    return Metric(f"self_distillation/{name}", smp, values, meaning, (), Split.OUTCOME, **more)


_BOUND = "From a server, a lower bound: that of its top tokens and one bucket for the rest."

# fmt: off
GAPS = [
    Metric("gkd/loss", tok, lambda b: b.token.divergence,
           "The divergence that `objective` describes, with no weight on it.", (), Split.TURN,
           healthy="Falling. Batches differ more than steps do, so judge it on validation."),
    Metric("gkd/teacher_student_gap", tok, lambda b: b.token.teacher_gap,
           "tea - cur, also for a token outside the top k. On the student's own samples at "
           "temperature 1, its expectation is minus the reverse KL.", (), Split.TURN,
           healthy="Negative, and rising towards 0."),
    Metric("gkd/topk_overlap", tok, lambda b: b.token.topk_overlap,
           "The share of `metrics.overlap_k` likeliest tokens that both sides have in common.",
           (), Split.TURN, healthy="Rising. If it stays low, choose a teacher nearer the student."),
    Metric("gkd/teacher_topk_mass", tok, lambda b: b.token.teacher_topk_mass,
           "The teacher's probability on the loss's k tokens; without `objective.top_k`, on the "
           "overlap's.", (), Split.TURN,
           healthy="Near 1. Well below, the loss sees too little: raise `objective.top_k`."),
    Metric("gkd/forward_kl", tok, lambda b: b.token.forward_kl,
           f"KL(teacher, student) over the vocabulary. {_BOUND}", (), Split.TURN),
    Metric("gkd/reverse_kl", tok, lambda b: b.token.reverse_kl,
           "KL(student, teacher), likewise.", (), Split.TURN),
    Metric("gkd/teacher_entropy", tok, lambda b: b.token.teacher_entropy,
           "The teacher's entropy, likewise.", (), Split.TURN),
    Metric("gkd/student_entropy", tok, lambda b: b.token.student_entropy,
           "The student's, always over the whole vocabulary.", (), Split.TURN),
]
METRICS = [
    *GAPS,
    Metric("gkd/on_policy", value, lambda b: b.step.on_policy,
           "1 if the student sampled this step's completions, else 0."),
    Metric("gkd/top_k", value, lambda b: b.step.top_k,
           "The tokens that the loss is cut to; 0 if it is not."),
    Metric("optimization/distill_loss", value, lambda b: b.step.distill_loss,
           "The divergence as it enters the objective, without `objective.distill_weight`.",
           ("train/distill_loss",)),

    Metric("self_distillation/success_group_fraction", smp,
           lambda b: b.group_range(_succeeded(b))[1],
           "Groups with a correct sample.", (), Split.CATEGORY),
    Metric("self_distillation/correct_sample_fraction", smp, _succeeded,
           "Correct samples.", (), Split.CATEGORY),
    _hints("success_sample_fraction", lambda b: b.sample.shown_solution,
           "Samples whose teacher saw a correct sibling's answer."),
    _hints("feedback_available_fraction", lambda b: b.sample.has_feedback,
           "Samples for which the reward gave feedback."),
    _hints("feedback_used_fraction", lambda b: b.sample.shown_feedback,
           "Samples whose teacher saw it."),
    _hints("reprompt_sample_fraction", lambda b: b.sample.hinted,
           "Samples whose teacher saw either, or the row's own context. Only these are taught.",
           healthy="Well above 0. Otherwise raise `rollout.samples_per_prompt`, or use a reward "
           "that gives feedback."),
    _hints("empty_target_batch", lambda b: 1 - b.sample.hinted, "The other samples."),
    Metric("self_distillation/dynamic_weighting_enabled", value, lambda b: b.step.entropy_weighting,
           "1 with `objective.entropy_weighting`, else 0."),
]
# fmt: on
