"""Responses: their lengths in tokens, and how they end."""

import numpy as np

from glassloop.metrics.batch import Batch
from glassloop.metrics.metric import Metric, mmm
from glassloop.metrics.reducers import highest, lowest, median, smp, total
from glassloop.metrics.splits import Split


def _written(b: Batch) -> np.ndarray:
    return b.counts.astype(float)


def _own_turns(b: Batch) -> np.ndarray:
    return np.where(b.step.get("on_policy") is False, np.nan, b.sample.turns)


def _if_not_empty(b: Batch, values: np.ndarray) -> np.ndarray:
    return np.where(b.sample.response_length > 0, values, np.nan)


# fmt: off
METRICS = [
    Metric("response_stats/response_len", smp, _written,
           "Tokens that the model wrote.", ("rollout/response_len/mean",), Split.OUTCOME),
    Metric("rollout/response_len/median", median, _written, "The same."),
    Metric("rollout/response_len/max", highest, _written, "The same."),
    Metric("rollout/response_len/min", lowest, _written, "The same."),
    Metric("response_stats/truncated_frac", smp, lambda b: b.sample.truncated,
           "Responses that the length limit ended.",
           ("rollout/truncated_ratio", "response_length/clip_ratio"), Split.OUTCOME,
           healthy="Under 0.1. Above, raise `rollout.max_new_tokens`, or set "
           "`reward.overlong_buffer` or `objective.mask_truncated`."),
    Metric("response_stats/repetition_frac", smp, lambda b: b.sample.repeats,
           "Responses longer than `metrics.repetition_window` characters, whose last window "
           "zlib shrinks more than tenfold.", ("rollout/repetition_frac",), Split.OUTCOME,
           healthy="0. If it rises, the policy is degenerating: lower `train.lr`."),
    Metric("response_stats/loop_frac", smp, lambda b: b.sample.looped,
           "Responses that `rollout.loop_tokens` ended. They lose as truncated ones do, but "
           "are not counted with them.", (),
           Split.OUTCOME, healthy="Near 0. If it rises, lower `train.lr`."),

    *mmm("response_length", lambda b: b.sample.response_length, "All tokens after the prompt."),
    *mmm("response_length_non_aborted", lambda b: _if_not_empty(b, b.sample.response_length),
         "The same, without empty responses."),
    Metric("response_length_non_aborted/clip_ratio", smp,
           lambda b: _if_not_empty(b, b.sample.truncated), "The truncated share of those."),
    Metric("response/aborted_ratio", smp, lambda b: 1.0 * (b.sample.response_length == 0),
           "Empty responses."),
    *mmm("prompt_length", lambda b: b.sample.prompt_length, "Each sample's prompt."),
    Metric("prompt_length/clip_ratio", smp,
           lambda b: 1.0 * (b.sample.prompt_length == b.step.prompt_limit),
           "Prompts exactly at the limit. Longer ones are dropped, never cut."),
    *mmm("num_turns", lambda b: 2 * b.sample.turns,
         "The user's and the model's turns, so that a single exchange is 2."),
    Metric("response_stats/num_turns", smp, _own_turns,
           "The model's turns, in episodes that the student sampled.", ("num_turns",),
           Split.OUTCOME),
    Metric("response_stats/out_of_turns_frac", smp, lambda b: b.sample.out_of_turns,
           "Episodes that `rollout.max_turns` ended before their environment did.", (),
           Split.OUTCOME),
    Metric("response_stats/env_failed_frac", smp, lambda b: b.sample.env_failed,
           "Episodes that ended because their environment raised or ran out of time.", (),
           Split.OUTCOME, healthy="0. Otherwise read the trajectories' `error` column."),
    Metric("rollout/tool_errors", total, lambda b: b.sample.tool_errors,
           "Calls that failed, whether the model was told or the episode ended."),
    Metric("rollout/tool_timeouts", total, lambda b: b.sample.tool_timeouts,
           "Calls that ran out of time, likewise."),
]
# fmt: on
