"""The worst step that a config allows, and the memory that each of its phases takes."""

import threading
import time
from collections.abc import Callable

import numpy as np
import psutil
import torch

from glassloop.rollout.engine import Completion
from glassloop.trainer.check.trial import Trial
from glassloop.trainer.check.verdict import Verdict
from glassloop.trainer.cluster import Cluster
from glassloop.trajectory import Group, Hint

LOOK_EVERY_S = 0.005


def measure(cluster: Cluster, work: Callable[[], str]) -> Verdict:
    """What the work says, with the most memory that any rank's device held meanwhile.

    torch's own count misses CUDA graphs and NCCL, and includes what a sleeping engine gave back.
    """
    if cluster.device.type == "cuda":
        torch.cuda.empty_cache()
    looks, done, started = [_memory(cluster.device)], threading.Event(), time.perf_counter()

    def watch() -> None:
        while not done.wait(LOOK_EVERY_S):
            looks.append(max(looks.pop(), _memory(cluster.device)))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        said = work()
    finally:
        done.set()
        watcher.join()
    used, total = max(cluster.gather(max(*looks, _memory(cluster.device))))
    seconds = time.perf_counter() - started
    return Verdict(
        True, f"Peak {used / 2**30:.2f} of {total / 2**30:.0f} GiB, {seconds:.0f} s. {said}"
    )


def _memory(device: torch.device) -> tuple[int, int]:
    """The bytes in use, and all that there are."""
    if device.type != "cuda":
        return psutil.Process().memory_info().rss, psutil.virtual_memory().total
    free, total = torch.cuda.mem_get_info(device)
    return total - free, total


class WorstStep:
    """Every prompt is as long as the longest, and every response runs to its limit.

    Take it after an update, since AdamW allocates its moments in the first one.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial, self._config, inputs = trial, trial.run.config, trial.run.inputs
        rollout = self._config.rollout
        self._response = min(rollout.response_limit(), inputs.max_len - inputs.train.longest)
        # An environment may lengthen the prompt, as far as the engine's context goes.
        self._prompt = inputs.max_len - self._response if rollout.env else inputs.train.longest
        self._groups: list[Group] = []

    def sample(self) -> str:
        rollout = self._config.rollout
        self._groups = self._trial.sample(self._prompts(), self._lengths())
        return (
            f"It sampled {rollout.prompts_per_step} x {rollout.samples_per_prompt} responses of "
            f"{self._response:,} tokens, to prompts of {self._prompt:,}."
        )

    def sample_from_teacher(self) -> str:
        assert self._trial.policy.teacher
        self._trial.sleep()
        with self._trial.policy.teacher.writing() as writer:
            self._trial.sample(self._prompts(), self._lengths(), writer)
        return "The teacher wrote as many, for an off-policy step."

    def update(self) -> str:
        groups = [*self._groups, *self._full_micro_batches()]
        if self._config.teacher.self_distill:
            room = (self._trial.run.inputs.codec.context or np.inf) - self._response
            hint = self._trial.prompt(int(min(self._config.teacher.max_prompt_tokens, room)))
            for trajectory in self._groups[0].trajectories:
                trajectory.hint = Hint(hint, True, False)
        self._trial.sleep()
        self._trial.update(groups)
        return "It trained on all of them."

    def sync(self) -> str:
        self._trial.sync()
        return "The engine took the new weights."

    def _prompts(self) -> list[np.ndarray]:
        """Each starts with other tokens, so that the engine can share no keys between groups."""
        prompt, count = self._trial.prompt(self._prompt), self._config.rollout.prompts_per_step
        rng, width = np.random.default_rng(0), len(self._trial.run.inputs.codec.tokenizer)
        return [np.append(rng.integers(width), prompt[1:]) for _ in range(count)]

    def _lengths(self) -> list[int]:
        return [self._response] * self._config.rollout.samples_per_prompt

    def _full_micro_batches(self) -> list[Group]:
        """Shorter samples can fill a micro-batch better than the longest, so each rank gets one."""
        rollout, ranks = self._config.rollout, self._trial.run.cluster.size
        samples = -(-rollout.prompts_per_step // ranks) * rollout.samples_per_prompt
        room = min(self._config.train.micro_batch_tokens, samples * self._response)
        count = -(-room // self._response)
        ids = self._groups[0].trajectories[0].response_ids[: room // count].tolist()
        completions = [Completion("", ids, [0.0] * len(ids), "stop")] * count
        return [self._trial.group(self._trial.prompt(1), completions) for _ in range(ranks)]
