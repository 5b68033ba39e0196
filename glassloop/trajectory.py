"""The shared vocabulary: a Problem is sampled several times, giving a Group of Trajectories."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

Message = dict[str, Any]

MAX_LOG_RATIO = 20.0  # keeps exp() finite, in the loss and in the metrics alike
ENV_FAILURES = ("error", "timeout")  # the finish reasons of an episode whose environment failed
# What a teacher adds to a trajectory's `tokens`.
TEACHER_COLUMNS = (
    "divergence", "teacher_logprobs", "teacher_gap", "topk_overlap", "teacher_topk_mass",
    "forward_kl", "reverse_kl", "teacher_entropy", "student_entropy",
)  # fmt: skip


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
    completion: str | None = None  # the data's own response, for off-policy distillation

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


@dataclass(frozen=True)
class Opening:
    """What the model sees before its first turn."""

    messages: list[Message]
    tools: list[Any]
    templated: bool  # in the chat template, or as plain text
    ids: np.ndarray


@dataclass
class Exchange:
    """What passed between the model and an environment."""

    opening: Opening
    messages: list[Message] = field(default_factory=list)  # after the opening
    turns: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # of each token
    seconds: float = 0.0  # spent in the environment
    errors: int = 0
    timeouts: int = 0
    out_of_turns: bool = False


@dataclass(frozen=True)
class Hint:
    """What a self-distilling teacher sees in place of the prompt, and what went into it."""

    prompt_ids: np.ndarray
    has_solution: bool
    has_feedback: bool


@dataclass
class Trajectory:
    """One episode. Every array has one entry per token after the prompt."""

    repetition_id: int
    response: str
    response_ids: np.ndarray
    rollout_logprobs: np.ndarray | None  # None if the student did not sample it; 0 on replies
    loss_mask: np.ndarray  # the tokens that the model wrote, the closing EOS included
    finish_reason: str  # stop, length or loop; with an environment also max_turns, error or timeout
    policy_version: int | np.ndarray  # the number of steps behind the weights that sampled it
    num_turns: int = 1  # the model's
    seconds: float = 0.0  # from submission to the last token, summed over the turns
    exchange: Exchange | None = None
    hint: Hint | None = None
    teacher_name: str | None = None  # set only in a run with several teachers
    opinion: Any = None  # a served teacher's, where it was asked during sampling
    grade: Grade = field(default_factory=Grade)
    reward: float | None = None  # the score after penalties
    advantage: float = 0.0
    # The trainer's values by name: old_logprobs, entropy, ...
    tokens: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def unfinished(self) -> bool:
        """A loop that was ended early would have run to the limit, and must not fare better."""
        return self.finish_reason in ("length", "loop")

    @property
    def on_policy(self) -> bool:
        return self.rollout_logprobs is not None

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """Every per-token measurement that it has, by name."""
        own = {"rollout_logprobs": self.rollout_logprobs}
        own["turn"] = self.exchange.turns if self.exchange else None
        own["policy_version"] = np.full(len(self.response_ids), self.policy_version, np.int32)
        return {name: values for name, values in own.items() if values is not None} | self.tokens

    @property
    def env_failed(self) -> bool:
        """Whether its environment failed."""
        return self.finish_reason in ENV_FAILURES

    @property
    def last_turn(self) -> str:
        if self.exchange is None:
            return self.response
        said = [m["content"] for m in self.exchange.messages if m["role"] == "assistant"]
        return said[-1] if said else ""


@dataclass
class Group:
    """All the samples of one problem in one step."""

    group_id: str  # unique in the run
    problem: Problem
    prompt_ids: np.ndarray
    trajectories: list[Trajectory]
    discarded: bool = False  # replaced by a refill: saved, but not trained on

    def prompt_of(self, trajectory: Trajectory) -> np.ndarray:
        """An environment may open each episode differently."""
        return trajectory.exchange.opening.ids if trajectory.exchange else self.prompt_ids
