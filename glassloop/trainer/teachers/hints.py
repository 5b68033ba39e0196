"""Self-distillation's prompts: the question again, with what the student did not get to see."""

import numpy as np

from glassloop.configs.schema import TeacherConfig
from glassloop.rollout.data.columns import from_cell, is_blank
from glassloop.rollout.thinking import without_thinking
from glassloop.rollout.tokenizer import ChatTokenizer
from glassloop.text import as_text
from glassloop.trajectory import Group, Hint, Opening, Problem

# TRL's column adds to the question; ms-swift's replaces it.
CONTEXT, TEACHER_PROMPT = "privileged_context", "teacher_prompt"


def privileged(problem: Problem, column: str) -> str:
    value = next((v for key, v in problem.row.items() if str(key).lower() == column), None)
    turns = from_cell(value)
    if isinstance(turns, list) and turns and isinstance(turns[-1], dict):
        value = turns[-1].get("content", value)
    return "" if is_blank(value) else as_text(value)


def add_hints(group: Group, chat: ChatTokenizer, config: TeacherConfig) -> None:
    """A sample with nothing to be shown gets no hint, and so no teacher."""
    question, context = (privileged(group.problem, name) for name in (TEACHER_PROMPT, CONTEXT))
    own = chat.opening(group.problem)
    correct = [t for t in group.trajectories if t.grade.correct]
    solutions = [(t, without_thinking(t.last_turn).strip()) for t in correct]
    for trajectory in group.trajectories:
        solution = next((text for t, text in solutions if text and t is not trajectory), "")
        wanted = config.feedback == "always" or (config.feedback != "never" and not solution)
        feedback = (trajectory.grade.feedback or "").strip() if wanted else ""
        parts = [
            context,
            solution and f"{config.solution_label}\n{solution}",
            feedback and f"{config.feedback_label}\n{feedback}",
        ]
        shown = chat.template.defused("\n\n".join(filter(None, parts)))
        if shown or question:
            opening = trajectory.exchange.opening if trajectory.exchange else own
            room = (chat.context or np.inf) - len(trajectory.response_ids)
            limit = min(config.max_prompt_tokens, room)
            ids = _prompt(chat, opening, question, shown, config.instruction, limit)
            if ids is not None:
                trajectory.hint = Hint(ids, bool(solution), bool(feedback))


def _prompt(
    chat: ChatTokenizer, opening: Opening, question: str, shown: str, instruction: str, limit: float
) -> np.ndarray | None:
    """The hint is cut to fit, never the template's end. None if nothing of it fits."""
    messages = list(opening.messages)
    last = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=-1)
    asked = messages[last]
    while shown or question:
        parts = [question or asked["content"], shown, shown and instruction]
        messages[last] = asked | {"content": "\n\n".join(filter(None, parts))}
        ids = chat.template.opening(messages, opening.tools, not opening.templated).ids
        if len(ids) <= limit:
            return ids
        if not shown:
            break
        shown = shown[: int(len(shown) * min(0.9, max(0.5, limit / len(ids))))]
    return None
