"""Checks, before any weights load, that each teacher can teach this student."""

import logging
from collections.abc import Set
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from glassloop.configs.schema import Config, TeacherConfig
from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.data.survey import Problems
from glassloop.rollout.engines.vllm_client import KEY_VARIABLE, ServerError, VllmClient
from glassloop.rollout.envs.loading import is_users_own
from glassloop.rollout.tokenizer import ChatTokenizer, context_length, open_tokenizer
from glassloop.trainer.teachers.hints import CONTEXT, TEACHER_PROMPT, privileged

log = logging.getLogger(__name__)

_SAME_FAMILY = "Token ids pass from one to the other: choose a teacher of the student's family."
_SHORTER = "lower rollout.max_new_tokens, rollout.max_episode_tokens or data.max_prompt_tokens."


@dataclass(frozen=True, eq=False)
class CheckedTeacher:
    config: TeacherConfig
    context: int | None = None  # the longest sample that it can score
    client: VllmClient | None = None  # This and the next two are set only for a server.
    top_k: int = 0  # how many of the likeliest tokens to ask for
    width: int = 0  # The server accepts the ids below this.


def check_teachers(
    config: Config,
    chat: ChatTokenizer,
    needed: int,
    sources: Set[str],
    training: bool,
    stack: ExitStack,
) -> dict[str | None, CheckedTeacher]:
    """Each source's teacher, which can score `needed` tokens. The key None is the default one."""
    settings = config.teacher.each()
    if training:  # Validation alone may lack some of training's sources.
        for source in sorted(config.teacher.by_source.keys() - sources):
            raise UserError(
                f"teacher.by_source names {source!r}, but no row has that source."
                + (
                    did_you_mean(source, sources)
                    or f" The sources are {', '.join(sorted(sources))}."
                )
            )
    if settings and None not in settings and (untaught := sources - settings.keys()):
        raise UserError(
            f"The rows of {min(untaught)!r} have no teacher. Add that source to teacher.by_source, "
            "or set teacher.model or teacher.url for all other sources."
        )
    if config.teacher.self_distill:  # Held-out prompts have no hints, so validation needs none.
        return {None: CheckedTeacher(config.teacher)} if training else {}

    checked: dict[tuple[str | None, str | None], CheckedTeacher] = {}  # Sources can share one.
    for key, own in settings.items():
        try:
            if (own.model, own.url) not in checked:
                check = partial(_check_served, stack) if own.url else _check_local
                checked[own.model, own.url] = check(own, config, chat, needed)
        except UserError as error:
            raise (UserError(f"For teacher.by_source.{key}: {error}") if key else error) from None
    return {key: checked[own.model, own.url] for key, own in settings.items()}


def _check_served(
    stack: ExitStack, own: TeacherConfig, config: Config, chat: ChatTokenizer, needed: int
) -> CheckedTeacher:
    server = stack.enter_context(closing(VllmClient(own)))
    context = _check_model(server, needed)
    _check_served_tokens(server, chat)
    k = min(max(config.objective.top_k or 0, config.overlap_k), len(chat.tokenizer))
    _check_top_k(server, k)
    width = _served_width(server, chat)
    server.look_for_arrays()
    server.retry_for_s = own.retry_for_s
    return CheckedTeacher(own, context, server, k, width)


def check_hints(config: Config, problems: Problems) -> None:
    """Self-distillation needs something to show its teacher."""
    if not config.teacher.self_distill:
        return
    rewarded = config.has_reward or is_users_own(config.rollout)
    if rewarded and config.objective.on_policy_fraction == 1:
        return
    if any(privileged(p, column) for p in problems for column in (CONTEXT, TEACHER_PROMPT)):
        return
    if not rewarded:
        raise UserError(
            "teacher.self_distill has nothing to show its teacher. Set reward.name, which finds "
            f"successful siblings and gives feedback, or add a {CONTEXT} column."
        )
    raise UserError(
        "Off-policy steps have no rewards, so teacher.self_distill would have nothing to show "
        f"in them. Set objective.on_policy_fraction=1, or add a {CONTEXT} column."
    )


def _check_local(
    own: TeacherConfig, config: Config, chat: ChatTokenizer, needed: int
) -> CheckedTeacher:
    name = str(own.model)
    shape, tokenizer = open_tokenizer(name, config.model.trust_remote_code, "teacher.model")
    theirs = tokenizer.get_vocab()
    if differing := [(i, t) for t, i in chat.tokenizer.get_vocab().items() if theirs.get(t) != i]:
        number, token = min(differing)
        raise UserError(
            f"teacher.model has another tokenizer than model.name: {len(differing)} tokens differ, "
            f"such as the student's {token!r} with id {number}. {_SAME_FAMILY}"
        )
    if (context := context_length(shape)) and context < needed:
        raise UserError(
            f"The teacher's context of {context} tokens cannot hold {needed}: {_SHORTER}"
        )
    return CheckedTeacher(own, context)


def _check_model(server: VllmClient, needed: int) -> int | None:
    try:
        models = server.ask(
            "/v1/models", None, lambda a: {m["id"]: m.get("max_model_len") for m in a["data"]}
        )
    except ServerError as error:
        fix = "Start one with `glassloop serve MODEL` and wait for it, or correct teacher.url."
        if error.status in (401, 403):
            fix = f"Put its key in the variable {KEY_VARIABLE}."
        raise UserError(f"{error}\n{fix}") from None
    server.model = server.model or next(iter(models), "")
    if server.model not in models:
        raise UserError(
            f"{server.url} serves {', '.join(models) or 'nothing'}, not {server.model}. "
            "Set teacher.model to what it serves, or to null."
        )
    if (
        context := models[server.model]
    ) and context <= needed:  # A request generates one token too.
        raise UserError(
            f"The server's context of {context} tokens is too short. Start it with "
            f"--max-model-len {needed + 1} or more, or {_SHORTER}"
        )
    return context and context - 1


def _check_served_tokens(server: VllmClient, chat: ChatTokenizer) -> None:
    """A server does not list its vocabulary, but it decodes any ids that it is given."""
    ids = sorted(chat.tokenizer.get_vocab().values())
    for start in range(0, len(ids), 8192):
        part = ids[start : start + 8192]
        body = {"model": server.model, "tokens": part}
        spelt = server.ask("/detokenize", body, lambda answer: answer["prompt"])
        if spelt not in (chat.decode(part), chat.tokenizer.decode(part)):
            raise UserError(
                f"The server's model, {server.model}, has another tokenizer than model.name. "
                + _SAME_FAMILY
            )


def _check_top_k(server: VllmClient, k: int) -> None:
    try:
        server.score([([0, 0], 1)], k)()
    except ServerError as error:
        if error.status != 400:
            raise
        raise UserError(
            f"{error}\nLower objective.top_k and metrics.overlap_k to the server's limit, or start "
            f"it with `glassloop serve MODEL --top-k {k}` (vLLM's --max-logprobs)."
        ) from None


def _served_width(server: VllmClient, chat: ChatTokenizer) -> int:
    """The student's head may be padded further than the teacher's, and sample such an id."""
    width = chat.model_config.get_text_config().vocab_size
    try:
        server.score([([width - 1, 0], 1)], 1)()
    except ServerError as error:
        if error.status != 400:
            raise
        return len(chat.tokenizer)
    return int(width)
