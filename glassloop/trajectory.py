"""The shared vocabulary: a Problem is sampled several times, giving a Group of Trajectories."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

Message = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """One row of a data set."""

    instance_id: str
    source: str
    category: str | None
    prompt: str | list[Message]  # plain text, or messages that end where the model speaks
    answer: Any  # as the row has it; None when it has none
    row: dict[str, Any]
    system: str | None = None  # set only when `prompt` holds no system message of its own

    @property
    def messages(self) -> list[Message]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        if isinstance(self.prompt, str):
            return [*system, {"role": "user", "content": self.prompt}]
        return system + self.prompt


@dataclass(frozen=True)
class Grade:
    """A reward function's verdict on one response."""

    score: float | None = None  # finite; None when the reward failed or could not judge
    correct: bool | None = None  # None exactly when `score` is
    pred: str | None = None  # the answer that was found in the response
    feedback: str | None = None
    error: str | None = None  # why the reward failed; None for "cannot judge"
    timed_out: bool = False
    extras: dict[str, float] = field(default_factory=dict)  # finite


@dataclass
class Trajectory:
    """One sampled response. Every array has one entry per token after the prompt."""

    repetition_id: int
    response: str
    response_ids: np.ndarray
    rollout_logprobs: np.ndarray
    loss_mask: np.ndarray  # the tokens that the model wrote, the closing EOS included
    finish_reason: str
    policy_version: int  # the number of steps behind the weights that sampled it
    num_turns: int = 1  # the model's
    seconds: float = 0.0  # from submission to the last token
    grade: Grade = field(default_factory=Grade)
    reward: float | None = None  # the score after penalties
    advantage: float = 0.0
    # The trainer's values by name: old_logprobs, entropy, ...
    tokens: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"


@dataclass
class Group:
    """All the samples of one problem in one step."""

    group_id: str  # unique in the run
    problem: Problem
    prompt_ids: np.ndarray
    trajectories: list[Trajectory]
    discarded: bool = False  # replaced by a refill: saved, but not trained on
