"""Completions that the student did not sample. They have no reward and no engine log-probs."""

import logging
import math
from dataclasses import replace
from functools import cache

import numpy as np

from glassloop.configs.schema import Config
from glassloop.errors import UserError
from glassloop.rollout.data.survey import Problems
from glassloop.rollout.envs.loading import may_change_prompt
from glassloop.rollout.tokenizer import ChatTokenizer, Prompt
from glassloop.trajectory import Grade, Group, Problem, Trajectory

log = logging.getLogger(__name__)

NO_VERSION = -1  # the policy version of tokens that the student did not write


def is_on_policy(step: int, fraction: float) -> bool:
    """On-policy steps are spaced evenly from the first on, so a short run gets its share too."""
    return math.ceil(step * fraction) > math.ceil((step - 1) * fraction)


def completion_source(config: Config, problems: Problems) -> str | None:
    """Who writes the off-policy steps' completions: `data`, `teacher`, or nobody."""
    objective, has_steps = config.objective, config.on_policy_fraction < 1
    if not (problems and (has_steps or objective.sft_weight)):
        return None
    lacking = [row for row, problem in enumerate(problems) if problem.completion is None]
    none = len(lacking) == len(problems)
    if objective.sft_weight and none:
        raise UserError(
            "objective.sft_weight trains on the data's completions, but no row has one. Name "
            "their column with data.completion_key."
        )
    source: str | None = objective.off_policy_source if has_steps else None
    if source == "auto":
        writes = none and not config.data.completion_key and config.teacher.can_write
        source = "teacher" if writes else "data"
    if source == "teacher" and not config.teacher.can_write:
        raise UserError(
            "A moving average cannot write responses. Set objective.off_policy_source=data."
        )
    if (source == "data" or objective.sft_weight) and may_change_prompt(config.rollout):
        fix = "off_policy_source=teacher, or on_policy_fraction=1"
        raise UserError(
            "The data's completions would be trained on without the prompt and the tools of "
            f"rollout.{'agent' if config.rollout.agent else 'env'}. "
            f"Set objective.{'sft_weight=0' if objective.sft_weight else fix}."
        )
    if source == "data" and lacking:
        first = problems[lacking[0]]
        fix = "set objective.off_policy_source=teacher"
        raise UserError(
            f"Row {first.instance_id} of {first.source} has no completion to train on "
            f"({len(lacking)} of {len(problems)} rows have none). Name their column with "
            f"data.completion_key, or {fix if objective.distill_weight else 'remove those rows'}."
        )
    if objective.sft_weight and lacking:
        log.warning(f"{len(lacking)} of {len(problems)} rows have no completion, and get no SFT.")
    if not config.on_policy_fraction and objective.on_policy_fraction:
        log.info("No other term of the loss needs samples, so every step is SFT alone.")
    elif source:
        log.info(f"Off-policy steps take their completions from the {source}.")
    return source


def from_data(group_id: str, prompt: Prompt, chat: ChatTokenizer, limit: int) -> Group:
    """The row's own completion, as a group of one. More copies would teach nothing more."""
    return Group(group_id, prompt.problem, prompt.ids, [completion_of(prompt.problem, chat, limit)])


def add_demonstration(group: Group, chat: ChatTokenizer, limit: int) -> None:
    """Give SFT the row's completion, unless that is what the group already holds."""
    if group.problem.completion is not None and not group.trajectories[0].from_data:
        group.demonstration = completion_of(group.problem, chat, limit)


def completion_of(problem: Problem, chat: ChatTokenizer, limit: int) -> Trajectory:
    whole = chat.template.whole_turn(problem.completion or "", chat.opening(problem).templated)
    ids = whole[:limit]
    if ids != whole:
        _warn_of_cut(limit)
    return Trajectory(
        repetition_id=0,
        response=chat.response_text(ids),
        response_ids=np.array(ids, np.int32),
        rollout_logprobs=None,
        loss_mask=np.ones(len(ids), bool),
        finish_reason="stop" if ids == whole else "length",
        policy_version=NO_VERSION,
        from_data=True,
    )


@cache
def _warn_of_cut(limit: int) -> None:
    log.warning(f"Some of the data's completions are cut at rollout.max_new_tokens={limit}.")


def as_off_policy(group: Group, chat: ChatTokenizer) -> Group:
    """Adapt a teacher's episodes. An id that the student lacks is fed as 0, and not trained on."""
    width = chat.model_config.get_text_config().vocab_size
    group.trajectories = [
        replace(
            t,
            response_ids=np.where(t.response_ids < width, t.response_ids, 0),
            loss_mask=t.loss_mask & (t.response_ids < width),
            rollout_logprobs=None,
            grade=t.grade if t.env_failed else Grade(),
        )
        for t in group.trajectories
    ]
    return group
