"""Time and load: each phase lasts as long as its slowest rank takes."""

from collections.abc import Callable

import numpy as np

from glassloop.metrics.batch import Batch, Unmeasured
from glassloop.metrics.metric import Metric, mmm
from glassloop.metrics.reducers import highest, lowest, smp, total, value
from glassloop.metrics.splits import Split

_PHASES = {
    "step": "The whole step: every phase from `gen` to `sync_weights`.",
    "gen": "Sampling. Grading runs beside it.",
    "reward": "The wait for the grades that were still open after sampling.",
    "adv": "Penalties, advantages and self-distillation's hints.",
    "teacher": "The wait for a server after sampling, moving a teacher, its entropy pass and its "
    "average. A local teacher's scoring counts in `old_log_prob` and `update_actor`.",
    "ref": "The reference model's pass.",
    "old_log_prob": "Forward-only passes of the policy. Absent from a step that needs none.",
    "update_actor": "Forward and backward passes, and the optimizer.",
    "update_kl": "The pass behind `policy_shift/update_kl`.",
    "rounding_noise": "In 16 bits, the pass behind `train_inference_mismatch/rounding_noise`.",
    "sync_weights": "Copying the weights into the engine.",
    "testing": "Validation.",
    "save_checkpoint": "Writing a checkpoint.",
    "start_profile": "Starting the profiler, on `train.profile_steps`.",
    "stop_profile": "Stopping it and writing the trace.",
}


def _seconds(phase: str) -> Callable[[Batch], float]:
    return lambda b: getattr(b.seconds, phase)


def _tokens(b: Batch) -> np.ndarray:
    return b.sample.prompt_length + b.sample.response_length


def _slowest(name: str) -> Callable[[Batch], float]:
    def of_slowest(b: Batch) -> float:
        seconds = b.sample.seconds + b.sample.get("tool_seconds", 0)
        return getattr(b.sample, name)[seconds.argmax()]

    return of_slowest


def _in_order(b: Batch) -> np.ndarray:
    return np.array([part.sum() for part in np.array_split(_tokens(b), b.step.world_size)])


def _balanced(b: Batch) -> np.ndarray:
    return np.bincount(b.step.ranks, _tokens(b), b.step.world_size)


def _utilisation(b: Batch, flops: list[str], phases: list[str]) -> float:
    if flops[0] not in b.step:
        raise Unmeasured
    seconds = sum(b.seconds.get(phase, 0) for phase in phases)
    work = sum(b.step.get(name, 0) for name in flops)
    return work / (seconds * b.step.world_size * b.step.peak_flops)


# fmt: off
METRICS = [
    *(Metric(f"timing_s/{phase}", value, _seconds(phase), meaning,
             ("perf/time_per_step",) if phase == "step" else ())
      for phase, meaning in _PHASES.items()),
    Metric("timing_per_token_ms/gen", value,
           lambda b: 1000 * b.seconds.gen / b.step.sampled_tokens,
           "Per response token, those of discarded groups included."),
    Metric("timing_per_token_ms/adv", value, lambda b: 1000 * b.seconds.adv / _tokens(b).sum(),
           "Per token of prompt or response."),
    Metric("timing_per_token_ms/update_actor", value,
           lambda b: 1000 * b.seconds.update_actor / _tokens(b).sum(), "The same."),
    *mmm("timing_s/agent_loop/generate_sequences", lambda b: b.sample.seconds,
         "Each sample's seconds, from submission to its last token, over all its turns."),
    Metric("timing_s/agent_loop/tool_calls/mean", smp, lambda b: b.sample.tool_seconds,
           "Each episode's seconds in its environment.", (), Split.OUTCOME),
    Metric("timing_s/agent_loop/tool_calls/max", highest, lambda b: b.sample.tool_seconds,
           "The same."),
    Metric("timing_s/agent_loop/tool_calls/min", lowest, lambda b: b.sample.tool_seconds,
           "The same."),
    Metric("timing_s/agent_loop/slowest/generate_sequences", value, _slowest("seconds"),
           "The generation seconds of the sample with the largest sum of both times.",
           healthy="Within a few times the mean. Far above, one response holds up every rank: "
           "set `rollout.carry_over`, or lower `rollout.max_new_tokens`."),
    Metric("timing_s/agent_loop/slowest/tool_calls", value, _slowest("tool_seconds"),
           "Its seconds in the environment."),
    Metric("timing_s/agent_loop/slowest/prompt_length", value, _slowest("prompt_length"),
           "Its prompt's tokens."),
    Metric("timing_s/agent_loop/slowest/response_length", value, _slowest("response_length"),
           "Its response's tokens."),

    Metric("perf/total_num_tokens", total, _tokens, "Prompt and response tokens of every sample."),
    Metric("perf/throughput", value,
           lambda b: _tokens(b).sum() / (b.seconds.step * b.step.world_size),
           "Those tokens, per second and device."),
    Metric("perf/mfu/actor", value,
           lambda b: _utilisation(b, ["training_flops", "scoring_flops"],
                                  ["update_actor", "old_log_prob"]),
           "The share of the devices' peak that the policy's passes reached. It counts the "
           "work really done: 6 FLOPs for each weight that a trained token meets, and 6 layers "
           "width len^2; 4 for a frozen weight, and a third without a backward pass. A shared "
           "prompt counts once, the head on response tokens alone, and embeddings not at all, so "
           "it reads lower than verl's. "
           "A local teacher's pass counts too. An unknown peak is measured with a matrix product."),
    Metric("perf/mfu/actor_infer", value,
           lambda b: _utilisation(b, ["scoring_flops"], ["old_log_prob"]),
           "The same for the forward-only passes alone."),
    Metric("perf/shared_prompt_saved_frac", value,
           lambda b: 1 - b.step.fed_tokens / b.step.unshared_tokens,
           "The share of the update's tokens that were not computed, as a sibling had the prompt."),
    Metric("perf/skipped_backward_frac", value, lambda b: b.step.skipped_tokens / b.step.fed_tokens,
           "The share of the remaining tokens that had no gradient, and so no backward pass."),
    Metric("perf/max_memory_allocated_gb", value, lambda b: b.step.allocated_memory,
           "torch's peak GiB on the fullest GPU."),
    Metric("perf/max_memory_reserved_gb", value, lambda b: b.step.reserved_memory,
           "The same, with what its allocator holds in reserve."),
    Metric("perf/cpu_memory_used_gb", value, lambda b: b.step.host_memory,
           "GiB in use on the fullest host, by all its processes."),
    *mmm("global_seqlen", _in_order, "Tokens per rank, if each took an equal run of samples."),
    Metric("global_seqlen/minmax_diff", value, lambda b: np.ptp(_in_order(b)), "Their range."),
    Metric("global_seqlen/balanced_max", highest, _balanced,
           "Tokens of the samples that each rank did take."),
    Metric("global_seqlen/balanced_min", lowest, _balanced, "The same."),
]
# fmt: on
