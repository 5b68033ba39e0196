"""Time and load: each phase lasts as long as its slowest rank takes."""

from operator import attrgetter
from typing import Any

import numpy as np

from glassloop.metrics.batch import Batch, Unmeasured
from glassloop.metrics.metric import Metric, statistics, step_stat
from glassloop.metrics.reducers import sample_mean, scalar, total
from glassloop.metrics.splits import Split

PHASES = {
    "step": "the whole step, which holds every phase from `gen` to `sync_weights`.",
    "gen": "sampling, or with `rollout.servers` waiting for it. Grading runs at the same time.",
    "reward": "waiting for the grades that were unfinished when sampling ended.",
    "adv": "computing penalties and advantages.",
    "teacher": "waiting for a served teacher, or moving a local one, making its hints, computing "
    "its entropy and updating its EMA. "
    "A local teacher's scoring counts in `old_log_prob` and `update_actor`.",
    "ref": "the reference model's forward pass.",
    "old_log_prob": "the policy's forward-only passes. Absent from a step that needs none.",
    "update_actor": "the forward and backward passes and the optimizer.",
    "update_kl": "the forward pass that measures `policy_shift/update_kl`.",
    "rounding_noise": "measuring `train_inference_mismatch/rounding_noise`, in 16 bits only.",
    "sync_weights": "copying the weights into the sampling engine or the rollout servers.",
    "testing": "validation.",
    "save_checkpoint": "writing a checkpoint.",
    "start_profile": "starting the profiler, on `train.profile_steps`.",
    "stop_profile": "stopping the profiler and writing its trace.",
}


def _tokens(b: Batch) -> np.ndarray:
    return b.segment.tokens if b.segment else b.sample.prompt_length + b.sample.response_length


def _slowest(name: str, column: str, what: str, **more: Any) -> Metric:
    def of_slowest(b: Batch) -> float:
        seconds = b.sample.seconds + b.sample.get("tool_seconds", 0)
        return getattr(b.sample, column)[seconds.argmax()]

    meaning = f"The {what} of the slowest sample, by its generation and environment time together."
    return Metric(f"timing_s/agent_loop/slowest/{name}", scalar, of_slowest, meaning, **more)


def _in_order(b: Batch) -> np.ndarray:
    return np.array([part.sum() for part in np.array_split(_tokens(b), b.step.world_size)])


def _trainer_wait(b: Batch) -> float:
    if "live_servers" not in b.step:
        raise Unmeasured
    return float((b.seconds.gen + b.seconds.reward) / b.seconds.step)


def _utilisation(b: Batch, flops: list[str], phases: list[str]) -> float:
    if flops[0] not in b.step:
        raise Unmeasured
    seconds = sum(b.seconds.get(phase, 0) for phase in phases)
    work = sum(b.step.get(name, 0) for name in flops)
    return work / (seconds * b.step.world_size * b.step.peak_flops)


# fmt: off
METRICS = [
    *(Metric(f"timing_s/{phase}", scalar, attrgetter(f"seconds.{phase}"),
             f"Seconds spent on {what}", ("perf/time_per_step",) if phase == "step" else ())
      for phase, what in PHASES.items()),
    Metric("timing_per_token_ms/gen", scalar,
           lambda b: 1000 * b.seconds.gen / b.step.sampled_tokens,
           "Milliseconds of sampling per response token, including those of discarded groups."),
    Metric("timing_per_token_ms/adv", scalar, lambda b: 1000 * b.seconds.adv / _tokens(b).sum(),
           "Milliseconds of computing advantages per token of prompt or response."),
    Metric("timing_per_token_ms/update_actor", scalar,
           lambda b: 1000 * b.seconds.update_actor / _tokens(b).sum(),
           "Milliseconds of the update per token of prompt or response."),
    *statistics("timing_s/agent_loop/generate_sequences/{}", lambda b: b.sample.seconds,
                "a sample's seconds from submission to its last token, summed over its turns."),
    Metric("timing_s/agent_loop/tool_calls/mean", sample_mean, lambda b: b.sample.tool_seconds,
           "The mean of an episode's seconds in its environment.", (), Split.OUTCOME),
    *statistics("timing_s/agent_loop/tool_calls/{}", lambda b: b.sample.tool_seconds,
                "an episode's seconds in its environment.", "max min"),
    _slowest("generate_sequences", "seconds", "generation time",
             healthy="Within a few times the mean. Far above that, one response holds up every "
             "rank: set `rollout.carry_over`, or lower `rollout.max_new_tokens`."),
    _slowest("tool_calls", "tool_seconds", "environment time"),
    _slowest("prompt_length", "prompt_length", "prompt length"),
    _slowest("response_length", "response_length", "response length"),

    Metric("perf/total_num_tokens", total, _tokens,
           "The number of prompt and response tokens in the step."),
    Metric("perf/throughput", scalar,
           lambda b: _tokens(b).sum() / (b.seconds.step * b.step.world_size),
           "Prompt and response tokens per second and device, over the whole step.", chart="whole"),
    Metric("perf/trainer_wait_frac", scalar, _trainer_wait,
           "With `rollout.servers`: the share of the step in which the trainer waited for samples "
           "and their grades.", healthy="Under 0.3. Above that, see `perf/server_wait_frac`."),
    step_stat("perf/server_wait_frac", "With `rollout.servers`: the share of the time since the "
              "last sync in which a server had nothing to sample, averaged over the servers.",
              stat="server_wait"),
    step_stat("perf/live_servers", "The rollout servers that were sampling at the step's end."),
    Metric("perf/mfu/actor", scalar,
           lambda b: _utilisation(b, ["training_flops", "scoring_flops"],
                                  ["update_actor", "old_log_prob"]),
           "Model FLOPs utilisation: the share of the devices' peak that the passes of the policy "
           "and of a local teacher reached. A trained token costs 6 FLOPs per weight (4 if it is "
           "frozen), and attention 6 x layers x width x length^2; a forward-only pass costs a "
           "third. A shared prompt counts once, the head only on responses, and embeddings never, "
           "so it reads lower than verl's. An unknown peak is measured with a matrix product."),
    Metric("perf/mfu/actor_infer", scalar,
           lambda b: _utilisation(b, ["scoring_flops"], ["old_log_prob"]),
           "The share of the devices' peak FLOPs that the forward-only passes reached."),
    Metric("perf/shared_prompt_saved_frac", scalar,
           lambda b: 1 - b.step.fed_tokens / b.step.unshared_tokens,
           "The share of the update's tokens saved by computing a group's prompt only once."),
    Metric("perf/skipped_backward_frac", scalar,
           lambda b: b.step.skipped_tokens / b.step.fed_tokens,
           "The share of the computed tokens that had no gradient, and so no backward pass."),
    step_stat("perf/max_memory_allocated_gb",
              "The peak GiB that torch allocated on the fullest GPU.", stat="allocated_memory"),
    step_stat("perf/max_memory_reserved_gb", "The peak GiB that torch reserved on the fullest GPU.",
              stat="reserved_memory"),
    step_stat("perf/cpu_memory_used_gb", "The GiB that all processes use on the fullest host.",
              stat="host_memory"),
    *statistics("global_seqlen/{}", _in_order,
                "a rank's tokens, if the samples were dealt out in order and in equal numbers."),
    Metric("global_seqlen/minmax_diff", scalar, lambda b: np.ptp(_in_order(b)),
           "The tokens of the fullest rank minus those of the emptiest, before balancing."),
    *statistics("global_seqlen/balanced_{}",
                lambda b: np.bincount(b.step.ranks, _tokens(b), b.step.world_size),
                "the tokens that a rank really trained on, after balancing.", "max min"),
]
# fmt: on
