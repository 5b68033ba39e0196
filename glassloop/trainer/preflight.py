"""Everything that can be checked before a model loads: settings, data, rewards and prompts."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from glassloop.advantages import custom_estimator
from glassloop.configs.conflicts import doubts
from glassloop.configs.schema import Config, RewardConfig
from glassloop.console import Console, library_output_to
from glassloop.dependencies import mismatches
from glassloop.errors import UserError
from glassloop.metrics.custom import load_measures
from glassloop.metrics.diagnosis.custom import load_rules
from glassloop.metrics.sinks import check_sinks
from glassloop.rollout.curriculum import chosen_curriculum
from glassloop.rollout.data.problems import load_problems
from glassloop.rollout.data.survey import Problems
from glassloop.rollout.engines.base import choose_engine
from glassloop.rollout.envs.loading import (
    TOOL_ENVS,
    is_users_own,
    load_environments,
    may_change_prompt,
)
from glassloop.rollout.rewards.grader import Grader
from glassloop.rollout.task import Task
from glassloop.trainer.checkpoint.checksums import verify_weights
from glassloop.trainer.checkpoint.resume import Start, starting_point
from glassloop.trainer.step_advantage import step_estimator
from glassloop.trajectory import Problem

if TYPE_CHECKING:
    from glassloop.rollout.prompts import Prompts
    from glassloop.rollout.tokenizer import ChatTokenizer
    from glassloop.trainer.teachers.checks import CheckedTeacher

log = logging.getLogger(__name__)

OPENING_ROOM = 1024  # the tokens by which an environment may lengthen a row's prompt
CHECKED_ANSWERS = 20_000  # of a larger set, others that the reward cannot read count as its errors
WHOLE_PROMPTS = "data.train (with options, passages, tools and prefills)"  # a key in checkpoints


@dataclass(frozen=True)
class Preflight:
    """The checked inputs, from which `setup.py` builds a run."""

    config: Config  # with `train.epochs` turned into steps, and `model.adapter`'s own settings
    task: Task
    start: Start
    teachers: dict[str | None, "CheckedTeacher"]
    engine: str  # "vllm" or "transformers"
    console: Console


@contextmanager
def preflight(config: Config, training: bool) -> Iterator[Preflight]:
    """The quick checks come first, since the later ones need seconds of imports."""
    with Console() as console, ExitStack() as stack:
        for mismatch in mismatches():
            log.warning(mismatch)
        config = _with_one_way_to_sample(config, training)
        check_sinks(config)
        _check_hooks(config)
        teacher_names = [own.model for own in config.teacher.each().values() if not own.url]
        for name in filter(None, {config.model.name, config.model.adapter, *teacher_names}):
            verify_weights(Path(name))
        if config.model.adapter:
            with library_output_to(None):
                from glassloop.trainer.model.adapter import with_its_settings

                config = config.model_copy(update={"model": with_its_settings(config.model)})
        start = starting_point(config, training)
        train, held_out = _problems(config, training)
        grader = None
        if config.has_reward or _needs_reward(config, training):
            graded = training and config.on_policy_fraction  # Off-policy steps use no reward.
            reward = config.reward if graded else _for_sources(config, held_out)
            grader = stack.enter_context(Grader(reward, config.sandbox))
            grader.check([*(train.examples(CHECKED_ANSWERS) if graded else ()), *held_out])
        envs = load_environments(config, grader)
        with library_output_to(None):
            from glassloop.rollout.off_policy import completion_source
            from glassloop.rollout.prompts import Prompts
            from glassloop.rollout.tokenizer import ChatTokenizer
            from glassloop.trainer.teachers import checks

            if training:
                checks.check_hints(config, train)
            completions = completion_source(config, train)
            engine = choose_engine(config.rollout)
            _check_library_settings(config, engine)
            chat = ChatTokenizer(config.model, config.data)
            start = _check_template(config, chat, start)
            limit = config.rollout.max_new_tokens
            eval_limit = config.eval.max_new_tokens or limit
            prompts = Prompts(chat, train, limit, "data.train")
            unseen = Prompts(chat, held_out, eval_limit, "data.eval")
            start = _fixing_prompts(start, prompts)
            config = _with_steps(config, len(prompts), start)
            lengths = (
                _lengths(config, chat, prompts, limit),
                _lengths(config, chat, unseen, eval_limit),
            )
            needed, wanted = map(max, *lengths)
            sources = {*prompts.count("source"), *unseen.count("source")}
            teachers = checks.check_teachers(config, chat, needed, sources, training, stack)
        max_len = min([wanted, *(t.context for t in teachers.values() if t.context)])
        task = Task(chat, prompts, list(unseen), grader, envs, max_len, completions)
        if config.rollout.servers:
            with library_output_to(None):
                from glassloop.trainer.sampling import check_rollout_servers

                check_rollout_servers(config, task, resuming=bool(start.checkpoint))
        yield Preflight(config, task, start, teachers, engine, console)


def _with_one_way_to_sample(config: Config, training: bool) -> Config:
    """A config that was written for one way of sampling also runs with the other."""
    rollout, change = config.rollout, dict[str, Any]()
    if rollout.servers and not training:
        log.info("Validation alone samples in this process, and not on rollout.servers.")
        change = {"servers": [], "concurrency": None, "carry_over": False, "max_staleness": 1}
    elif rollout.servers and rollout.sleep:
        log.info("With rollout.servers, no engine shares a device, so rollout.sleep is off.")
        change = {"sleep": False}
    return config.model_copy(update={"rollout": rollout.model_copy(update=change)})


def _check_hooks(config: Config) -> None:
    custom_estimator(config)
    step_estimator(config)
    chosen_curriculum(config)
    load_measures(config.metrics)
    load_rules(config.metrics.rules)
    if config.objective.policy_loss:
        from glassloop.trainer.loss import chosen_policy_loss

        chosen_policy_loss(config.objective)


def _with_steps(config: Config, rows: int, start: Start) -> Config:
    train = config.train
    if train.epochs and rows:
        # Rounding first keeps 0.1 x 30 rows from becoming 3.0000000000000004.
        steps = max(1, math.ceil(round(train.epochs * rows / config.rollout.prompts_per_step, 9)))
        log.info(f"train.epochs={train.epochs:g} of {rows:,} rows is {steps:,} steps.")
        train = train.model_copy(update={"steps": steps})
    if start.state.step > train.steps:
        key = "train.epochs" if train.epochs else "train.steps"
        raise UserError(f"The checkpoint is already at step {start.state.step}: raise {key}.")
    return config.model_copy(update={"train": train})


def _check_template(config: Config, chat: "ChatTokenizer", start: Start) -> Start:
    """A template that writes the date keeps the run's first, on every rank and after a resume."""
    if "strftime_now" in str(chat.tokenizer.chat_template):
        from glassloop.distributed import join_cluster

        date = join_cluster().gather(start.state.fixed.get("date", chat.now.isoformat()))[0]
        chat.now, start = datetime.fromisoformat(date), start.fixing({"date": date})
    if added := sorted(set(chat.stop_ids) - set(chat.eos_ids)):
        log.info(f"A response also stops at {chat.decode(added)}, as the chat template's turns do.")
    if config.rollout.env in TOOL_ENVS:
        chat.template.require_readable_calls()
    return start


def _needs_reward(config: Config, training: bool) -> bool:
    objective = config.objective
    learns = bool(objective.distill_weight or objective.sft_weight or objective.step_advantage)
    if config.has_teacher:
        optional = learns or not (training and objective.policy_weight)
    else:  # Validation would have nothing to measure.
        optional = learns and not config.data.eval
    return not (optional or is_users_own(config.rollout))


def _lengths(
    config: Config, chat: "ChatTokenizer", prompts: "Prompts", per_turn: int
) -> tuple[int, int]:
    """The longest sample that the settings promise, and the longest that an episode may want."""
    if not prompts:
        return 0, 0
    rollout, longest = config.rollout, prompts.longest
    needed = longest + ((rollout.has_turns and rollout.max_episode_tokens) or per_turn)
    if may_change_prompt(rollout):  # its tools and its opening are not yet known
        longest = max(longest + OPENING_ROOM, config.data.max_prompt_tokens or 0)
    wanted = longest + rollout.response_limit(per_turn)
    return min(needed, chat.context or needed), min(wanted, chat.context or wanted)


def _problems(config: Config, training: bool) -> tuple[Problems, Problems]:
    data = config.data
    if not (data.train if training else data.eval):
        key = "data.train" if training else "data.eval"
        raise UserError(f"{key} is not set. Add {key}=FILE, a hub id or the built-in task basics.")
    if training and config.train.keep_best and not data.eval:
        raise UserError("train.keep_best chooses by validation, so set data.eval.")
    need_prompt = not is_users_own(config.rollout)
    train = load_problems(data.train, data, False, need_prompt) if training else Problems()
    held_out = load_problems(data.eval, data, True, need_prompt) if data.eval else Problems()
    held_out = Problems(_first_of_each_source(held_out, config.eval.max_prompts))
    if training:
        for doubt in doubts(config):
            log.warning(doubt)
        prompted = np.array([bool(problem.prompt) for problem in held_out], bool)
        if seen := np.isin(held_out.hashes[prompted], train.hashes).sum():
            log.warning(
                f"{seen} of the {len(held_out)} validation prompts also occur in data.train."
            )
    return train, held_out


def _for_sources(config: Config, held_out: Problems) -> RewardConfig:
    """A training config may name rewards for sources that its validation data lacks."""
    sources = {problem.source for problem in held_out}
    absent = sorted(config.reward.by_source.keys() - sources) if config.data.train else []
    if absent:
        log.warning(f"data.eval has no rows for these of reward.by_source: {', '.join(absent)}.")
    by_source = {key: spec for key, spec in config.reward.by_source.items() if key not in absent}
    return config.reward.model_copy(update={"by_source": by_source})


def _check_library_settings(config: Config, engine: str) -> None:
    if engine == "vllm" and config.rollout.engine_args:
        from glassloop.rollout.engines.vllm_engine import check_engine_args

        check_engine_args(config.rollout.engine_args)
    if config.train.deepspeed:
        from glassloop.trainer.model.zero import check_overrides

        check_overrides(config.train)


def _first_of_each_source(problems: Problems, limit: int | None) -> list[Problem]:
    """Files that share a source take turns to fill its limit, and each gives at least one row."""
    rows = list(problems)
    files = np.repeat(np.arange(len(problems.parts)), [len(part) for part in problems.parts])
    seen: Counter[tuple[int, str]] = Counter()
    turns = []
    for index, (file, problem) in enumerate(zip(files.tolist(), rows, strict=True)):
        turns.append((seen[file, problem.source], index))
        seen[file, problem.source] += 1
    taken: Counter[str] = Counter()
    kept = []
    for turn, index in sorted(turns):
        taken[rows[index].source] += 1
        if limit is None or turn == 0 or taken[rows[index].source] <= limit:
            kept.append(index)
    return [rows[index] for index in sorted(kept)]


def _fixing_prompts(start: Start, prompts: "Prompts") -> Start:
    """Record the prompts. An older checkpoint has no record of what other columns add to them."""
    bare, whole, state = prompts.identity, prompts.full_identity, start.state
    fixed = start.fixing({"data.train": bare, WHOLE_PROMPTS: whole})
    if not start.checkpoint or WHOLE_PROMPTS in state.fixed or whole == bare:
        return fixed
    log.warning(
        "The checkpoint was trained on the prompt column alone. From here on, the prompts also "
        "hold what other columns add, such as options, a passage or tools."
    )
    carried = [row % len(prompts) for row in state.carried]  # fewer prompts may fit the limit now
    return replace(fixed, state=replace(fixed.state, carried=carried))
