"""Responses: their lengths in tokens, and how they end."""

import numpy as np

from glassloop.metrics.batch import Batch
from glassloop.metrics.metric import Metric, statistics
from glassloop.metrics.reducers import sample_mean, scalar, total
from glassloop.metrics.splits import Split


def _nonempty(b: Batch, values: np.ndarray) -> np.ndarray:
    return np.where(b.sample.response_length > 0, values, np.nan)


# fmt: off
METRICS = [
    Metric("response_stats/response_len", sample_mean, lambda b: 1.0 * b.counts,
           "The number of tokens that the model wrote in a response.",
           ("rollout/response_len/mean",), Split.OUTCOME, chart="correctness"),
    *statistics("rollout/response_len/{}", lambda b: 1.0 * b.counts,
                "the number of tokens that the model wrote in a response.", "median max min"),
    Metric("response_stats/truncated_frac", sample_mean, lambda b: b.sample.truncated,
           "The share of responses that were cut off at the length limit.",
           ("rollout/truncated_ratio", "response_length/clip_ratio"), Split.OUTCOME, chart="whole",
           healthy="Under 0.1. Above that, raise `rollout.max_new_tokens`, or set "
           "`reward.overlong_buffer` or `objective.mask_truncated`."),
    Metric("response_stats/repetition_frac", sample_mean, lambda b: b.sample.repeats,
           "The share of responses that end in repetition: zlib shrinks their last "
           "`metrics.repetition_window` characters more than tenfold. Shorter ones never count.",
           ("rollout/repetition_frac",), Split.OUTCOME,
           healthy="0. If it rises, the policy is degenerating: lower `train.lr`."),
    Metric("response_stats/loop_frac", sample_mean, lambda b: b.sample.looped,
           "The share of responses that `rollout.loop_tokens` stopped for looping. They are "
           "penalised like truncated responses, but not counted as truncated.", (), Split.OUTCOME,
           healthy="Near 0. If it rises, lower `train.lr`."),

    *statistics("response_length/{}", lambda b: b.sample.response_length,
                "the number of tokens after the prompt, including the environment's replies."),
    *statistics("response_length_non_aborted/{}", lambda b: _nonempty(b, b.sample.response_length),
                "the number of tokens after the prompt, leaving out empty responses."),
    Metric("response_length_non_aborted/clip_ratio", sample_mean,
           lambda b: _nonempty(b, b.sample.truncated),
           "The share of non-empty responses that were cut off at the length limit."),
    Metric("response/aborted_ratio", sample_mean, lambda b: 1.0 * (b.sample.response_length == 0),
           "The share of responses that are empty."),
    *statistics("prompt_length/{}", lambda b: b.sample.prompt_length,
                "the number of tokens in a prompt."),
    Metric("prompt_length/clip_ratio", sample_mean,
           lambda b: 1.0 * (b.sample.prompt_length == b.step.prompt_limit),
           "The share of prompts exactly at the length limit. Longer ones are dropped, never cut."),
    *statistics("num_turns/{}", lambda b: 2 * b.sample.turns,
                "an episode's turns, counting the user's too, so that a single exchange is 2."),
    Metric("response_stats/num_turns", sample_mean,
           lambda b: np.where(b.step.get("on_policy") is False, np.nan, b.sample.turns),
           "The number of the model's turns, in episodes that the student sampled.", ("num_turns",),
           Split.OUTCOME),
    Metric("response_stats/out_of_turns_frac", sample_mean, lambda b: b.sample.out_of_turns,
           "The share of episodes that `rollout.max_turns` cut short.", (), Split.OUTCOME),
    Metric("response_stats/env_failed_frac", sample_mean, lambda b: b.sample.env_failed,
           "The share of episodes that ended because their environment or agent raised or timed "
           "out.", (), Split.OUTCOME,
           healthy="0. Otherwise read the trajectories' `error` column."),
    Metric("response_stats/num_segments", sample_mean, lambda b: b.sample.segments,
           "With `rollout.agent`: the number of [segments](agents.md#segments) in an episode.", (),
           Split.OUTCOME),
    Metric("rollout/new_segment_frac", scalar,
           lambda b: b.sample.segments.sum() / b.sample.turns.sum(),
           "With `rollout.agent`: the share of requests that began a segment, each episode's first "
           "included. The update reads each segment's prompt anew.",
           healthy="1 divided by `response_stats/num_turns`, if the agent only appends messages."),
    Metric("rollout/tool_errors", total, lambda b: b.sample.tool_errors,
           "The number of tool calls that failed, whether or not the episode went on."),
    Metric("rollout/tool_timeouts", total, lambda b: b.sample.tool_timeouts,
           "The number of tool calls that timed out, whether or not the episode went on."),
]
# fmt: on
