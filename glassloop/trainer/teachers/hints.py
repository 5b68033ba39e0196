"""Builds a self-distilling teacher's prompts: the question, and hints that the student lacked."""

import numpy as np

from glassloop.configs.schema import TeacherConfig
from glassloop.rollout.data.columns import find_field, from_cell, is_blank
from glassloop.rollout.thinking import without_thinking
from glassloop.rollout.tokenizer import ChatTokenizer
from glassloop.text import as_text
from glassloop.trajectory import Group, Hint, Opening, Problem, Trajectory

# The first column is TRL's, and adds to the question. The second is ms-swift's, and replaces it.
CONTEXT, TEACHER_PROMPT = "privileged_context", "teacher_prompt"


def privileged(problem: Problem, column: str) -> str:
    value = find_field(problem.row, column)
    turns = from_cell(value)
    if isinstance(turns, list) and turns and isinstance(turns[-1], dict):
        value = turns[-1].get("content", value)
    return "" if is_blank(value) else as_text(value)


def add_hints(group: Group, chat: ChatTokenizer, config: TeacherConfig) -> None:
    """Give each sample its teacher's prompt. If there is nothing to show, it gets no teacher."""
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
        hint = chat.template.escape_special_tokens("\n\n".join(filter(None, parts)))
        if hint or question:
            prompts = _prompts(chat, trajectory, own, question, hint, config)
            if prompts:
                first, *later = prompts
                trajectory.hint = Hint(first, bool(solution), bool(feedback), tuple(later))


def _prompts(
    chat: ChatTokenizer,
    trajectory: Trajectory,
    own: Opening,
    question: str,
    hint: str,
    config: TeacherConfig,
) -> list[np.ndarray]:
    """The teacher's prompt for each segment, or none if the first has no room for the hint."""
    exchange, prompts = trajectory.exchange, list[np.ndarray]()
    segments = [(s.opening, s.span) for s in exchange.segments] if exchange else []
    for opening, span in segments or [(exchange.opening if exchange else own, slice(None))]:
        room = (chat.context or np.inf) - len(trajectory.response_ids[span])
        limit = min(config.max_prompt_tokens, room)
        # A later segment's last question is the agent's own, and must not be replaced.
        asked, added = (
            ("", "\n\n".join(filter(None, [question, hint]))) if prompts else (question, hint)
        )
        ids = _prompt(chat, opening, asked, added, config.instruction, limit)
        if ids is None and not prompts:
            break
        prompts.append(opening.ids if ids is None else ids)
    return prompts


def _prompt(
    chat: ChatTokenizer, opening: Opening, question: str, hint: str, instruction: str, limit: float
) -> np.ndarray | None:
    """Shorten the hint until the prompt fits `limit`, keeping the template. None if it cannot."""
    messages = list(opening.messages)
    last = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=-1)
    asked = messages[last]
    while hint or question:
        parts = [question or asked["content"], hint, hint and instruction]
        messages[last] = asked | {"content": "\n\n".join(filter(None, parts))}
        plain, args, prefill = not opening.templated, opening.args, opening.prefill
        ids = chat.template.opening(messages, opening.tools, plain, args, prefill).ids
        if len(ids) <= limit:
            return ids
        if not hint:
            break
        hint = hint[: int(len(hint) * min(0.9, max(0.5, limit / len(ids))))]
    return None
