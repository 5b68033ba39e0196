"""What a run samples: its prompts, and all that turns them into graded episodes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from glassloop.configs.schema import Config
from glassloop.rollout.engines.base import Sampling
from glassloop.rollout.envs.loading import Environments
from glassloop.rollout.rewards.grader import Grader

if TYPE_CHECKING:  # These import transformers, which takes seconds.
    from glassloop.rollout.prompts import Prompts
    from glassloop.rollout.tokenizer import ChatTokenizer, Prompt


@dataclass(frozen=True)
class Task:
    chat: "ChatTokenizer"
    train: "Prompts"
    eval: list["Prompt"]
    grader: Grader | None
    envs: Environments | None
    max_len: int  # of a prompt and its response together
    completions: str | None  # who writes the responses of off-policy steps: "data" or "teacher"

    def training_sampling(self, config: Config) -> Sampling:
        rollout = config.rollout
        return Sampling(
            rollout.max_new_tokens,
            rollout.temperature,
            rollout.top_p,
            max(rollout.top_k or 0, 0),
            tuple(rollout.stop),
            self.chat.stop_ids,
        )

    def validation_sampling(self, config: Config) -> Sampling:
        rollout, settings = config.rollout, config.eval
        default = rollout.temperature if settings.samples_per_prompt > 1 else 0.0
        return Sampling(
            settings.max_new_tokens or rollout.max_new_tokens,
            default if settings.temperature is None else settings.temperature,
            settings.top_p,
            stop=tuple(rollout.stop),
            stop_ids=self.chat.stop_ids,
        )
