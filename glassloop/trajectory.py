"""The types that travel through a step. Sampling a Problem several times gives a Group."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

Message = dict[str, Any]

MAX_LOG_RATIO = 20.0  # Log-ratios are clamped to this, so that exp() stays finite.
ENV_FAILURES = ("error", "timeout")  # The finish reasons of an episode whose environment failed.
# The per-token values that a comparison with a teacher adds to `Trajectory.tokens`.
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
    prompt: str | list[Message]  # plain text, or the messages before the model's first turn
    answer: Any  # as the row has it, or None
    row: dict[str, Any]
    system: str | None = None  # set only when `prompt` holds no system message of its own
    completion: str | None = None  # the data's own response, for off-policy distillation
    tools: list[Any] = field(default_factory=list)  # the schemas that the row offers the model
    template_args: dict[str, Any] = field(default_factory=dict)  # the row's own
    prefill: str = ""  # text that opens the model's turn, and counts as part of the prompt

    @property
    def messages(self) -> list[Message]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        if isinstance(self.prompt, str):
            return [*system, {"role": "user", "content": self.prompt}]
        return system + self.prompt


@dataclass(frozen=True)
class Grade:
    """A reward function's result for one response."""

    score: float | None = None  # None when the reward function failed or could not judge
    correct: bool | None = None  # None without a score, or if a mix's deciding part gave none
    pred: str | None = None  # the answer that was found in the response
    feedback: str | None = None
    error: str | None = None  # why the reward function failed, if it did
    timed_out: bool = False
    extras: dict[str, float] = field(default_factory=dict)  # further numbers, for the metrics
    parts: dict[str, float] = field(default_factory=dict)  # in a mix, each reward's own score


@dataclass(frozen=True)
class Opening:
    """What the model sees before its first turn."""

    messages: list[Message]
    tools: list[Any]
    templated: bool  # whether `ids` come from the chat template or from plain text
    ids: np.ndarray
    args: dict[str, Any] = field(default_factory=dict)  # the row's own, for the template
    prefill: str = ""  # the start of the model's first turn, with which `ids` end


@dataclass(frozen=True)
class Segment:
    """One growing sequence of tokens. An agent that rewrites its history begins another."""

    opening: Opening
    messages: list[Message]  # those after the opening
    response: str
    span: slice  # its part of the episode's arrays, which hold one segment after another


@dataclass
class Exchange:
    """The conversation between the model and an environment or an agent."""

    opening: Opening
    messages: list[Message] = field(default_factory=list)  # those after the opening
    turns: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # each token's turn
    seconds: float = 0.0  # the time spent in the environment
    errors: int = 0
    timeouts: int = 0
    out_of_turns: bool = False
    segments: list[Segment] = field(default_factory=list)  # only an agent's episode has these


@dataclass(frozen=True)
class Hint:
    """The prompt that the teacher sees in self-distillation, with a solution or feedback in it."""

    prompt_ids: np.ndarray
    has_solution: bool
    has_feedback: bool
    later_prompts: tuple[np.ndarray, ...] = ()  # for the segments after the first

    def prompt_of(self, segment: int) -> np.ndarray:
        return (self.prompt_ids, *self.later_prompts)[segment]


@dataclass
class Trajectory:
    """One episode, of one or many turns. Each array has an entry per token after the prompt."""

    repetition_id: int  # its number within its group
    response: str
    response_ids: np.ndarray
    rollout_logprobs: np.ndarray | None  # the engine's; None if the student did not sample it
    loss_mask: np.ndarray  # True where the model wrote the token, False on an environment's reply
    finish_reason: str  # stop, length or loop; with an environment also max_turns, error or timeout
    policy_version: int | np.ndarray  # the training steps completed when each token was sampled
    num_turns: int = 1  # the model's own turns
    seconds: float = 0.0  # the time spent in the engine, over all turns
    exchange: Exchange | None = None
    hint: Hint | None = None
    from_data: bool = False  # whether it is the row's own completion
    teacher_name: str | None = None  # set only in a run with several teachers
    grade: Grade = field(default_factory=Grade)
    reward: float | None = None  # the grade's score after penalties
    advantage: float = 0.0  # If its tokens each have their own, this is their mean.
    # The update stores its per-token values here: old_logprobs, ref_logprobs, entropy and so on.
    tokens: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def advantages(self) -> np.ndarray:
        """Each token's advantage."""
        own = self.tokens.get("advantages")
        return np.full(len(self.response_ids), self.advantage) if own is None else own

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def unfinished(self) -> bool:
        """A repetition loop that was ended early counts too, since it would have hit the limit."""
        return self.finish_reason in ("length", "loop")

    @property
    def on_policy(self) -> bool:
        return self.rollout_logprobs is not None

    @property
    def env_failed(self) -> bool:
        return self.finish_reason in ENV_FAILURES

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """Every per-token value that the trajectory has, by name."""
        own = {"rollout_logprobs": self.rollout_logprobs}
        own["turn"] = self.exchange.turns if self.exchange else None
        own["policy_version"] = np.full(len(self.response_ids), self.policy_version, np.int32)
        return {name: values for name, values in own.items() if values is not None} | self.tokens

    @property
    def last_turn(self) -> str:
        if self.exchange is None:
            return self.response
        said = [m["content"] for m in self.exchange.messages if m["role"] == "assistant"]
        return said[-1] if said else ""


@dataclass
class Group:
    """All the trajectories of one problem in one step."""

    group_id: str  # unique in the run
    problem: Problem
    prompt_ids: np.ndarray
    trajectories: list[Trajectory]
    discarded: bool = False  # Dynamic sampling replaced it, so it is saved but not trained on.
    index: int = 0  # the problem's position in its data
    demonstration: Trajectory | None = None  # the row's completion, for SFT beside these samples

    def prompt_of(self, trajectory: Trajectory) -> np.ndarray:
        """An environment may open each episode with another prompt."""
        return trajectory.exchange.opening.ids if trajectory.exchange else self.prompt_ids

    def segments_of(self, trajectory: Trajectory) -> list[tuple[np.ndarray, slice]]:
        """Each segment's prompt and span. Most episodes are a single segment."""
        own = trajectory.exchange.segments if trajectory.exchange else []
        return [(s.opening.ids, s.span) for s in own] or [(self.prompt_of(trajectory), slice(None))]

    @property
    def num_segments(self) -> int:
        return sum(len(self.segments_of(trajectory)) for trajectory in self.trajectories)


@dataclass(frozen=True, eq=False)
class Sample:
    """A segment of a trajectory with its prompt, which is what a model is run on."""

    index: int  # its position among the step's segments
    group_id: str
    prompt_ids: np.ndarray
    response_ids: np.ndarray
    trajectory: Trajectory
    sft_only: bool = False  # whether it is a group's demonstration, which no other term sees
    segment: int = 0
    span: slice = field(default_factory=lambda: slice(None))

    @property
    def loss_mask(self) -> np.ndarray:
        return self.trajectory.loss_mask[self.span]
