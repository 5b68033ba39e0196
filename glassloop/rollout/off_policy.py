"""Completions that the student did not sample. They have no reward and no engine log-probs."""

import math
from dataclasses import replace

import numpy as np

from glassloop.rollout.tokenizer import ChatTokenizer, Prompt
from glassloop.trajectory import Grade, Group, Trajectory

NO_VERSION = -1  # the policy version of tokens that the student did not write


def is_on_policy(step: int, fraction: float) -> bool:
    """On-policy steps are spaced evenly from the first on, so a short run gets its share too."""
    return math.ceil(step * fraction) > math.ceil((step - 1) * fraction)


def from_data(group_id: str, prompt: Prompt, chat: ChatTokenizer, limit: int) -> Group:
    """The row's own completion, as a group of one. More copies would teach nothing more."""
    problem = prompt.problem
    whole = chat.template.whole_turn(problem.completion or "", chat.opening(problem).templated)
    ids = whole[:limit]
    trajectory = Trajectory(
        repetition_id=0,
        response=chat.response_text(ids),
        response_ids=np.array(ids, np.int32),
        rollout_logprobs=None,
        loss_mask=np.ones(len(ids), bool),
        finish_reason="stop" if ids == whole else "length",
        policy_version=NO_VERSION,
    )
    return Group(group_id, problem, prompt.ids, [trajectory])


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
