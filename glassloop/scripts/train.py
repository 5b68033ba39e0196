"""Train a model with GRPO or distillation. Under torchrun, each process takes one device."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from typing import TYPE_CHECKING, Any, cast

from glassloop.configs.schema import Config
from glassloop.errors import UserError
from glassloop.rollout.rewards.forms import Response
from glassloop.rollout.task import Task
from glassloop.scripts._config import add_config_arguments, read_config
from glassloop.text import printable
from glassloop.trainer.launch import train
from glassloop.trainer.preflight import preflight

if TYPE_CHECKING:
    from glassloop.rollout.tokenizer import Prompt


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check the config, the data and the reward, show one prompt, and stop",
    )


def run(args: Namespace) -> None:
    config = read_config(args)
    if args.dry_run:
        _dry_run(config)
    else:
        train(config)


def _dry_run(config: Config) -> None:
    with preflight(config, training=True) as checked:
        task, lines = checked.task, []
        held_out = Counter(prompt.problem.source for prompt in task.eval)
        for key, sources in (("data.train", task.train.count("source")), ("data.eval", held_out)):
            lines.append(
                f"{key}: {', '.join(f'{n} rows of {s}' for s, n in sources.items()) or None}"
            )
        first = task.train[0]
        ids = _opening(config, task, first)
        lines += [
            f"engine: {checked.engine}, for up to {task.max_len} tokens of prompt and response",
            f"The first prompt, of {len(ids)} tokens:",
            task.chat.decode(ids),
            f"Its answer: {first.problem.answer!r}",
        ]
        print(printable("\n".join(lines)), flush=True)
        if task.grader is None:
            return
        graded = task.train.first_of_each_source()
        if not config.on_policy_fraction:  # Only validation uses the reward.
            graded = list({p.problem.source: p.problem for p in reversed(task.eval)}.values())
        for problem in graded:
            text = task.grader.own_response(problem)
            ids = task.chat.tokenizer.encode(text, add_special_tokens=False)
            response = Response(text, ids=ids, max_steps=checked.config.train.steps)
            whole = any(form.takes_groups for form in task.grader.forms(problem))
            size = config.rollout.samples_per_prompt if whole else 1
            grade = task.grader.submit_group(problem, [response] * size)[0].result()
            if grade.error:
                raise UserError(
                    f"The reward fails on row {problem.instance_id} of {problem.source}, given its "
                    f"own answer as the response: {grade.error}\nCorrect the reward or the row."
                )
            print(printable(f"{problem.source}: a row's own answer scores {grade.score}"))


def _opening(config: Config, task: Task, prompt: "Prompt") -> list[int]:
    """An episode that is asked for no tokens: it ends as soon as its prompt is known."""
    if task.envs is None:
        return prompt.ids.tolist()
    from glassloop.rollout.engines.base import Sampling
    from glassloop.rollout.episode import EpisodeContext
    from glassloop.rollout.sampler import Sampler

    context = EpisodeContext(
        config, task.chat, task.envs, Sampling(0), task.max_len, policy_version=0
    )
    (group,) = Sampler(cast(Any, None), context, None).sample({"dry": prompt}, 1)
    if error := group.trajectories[0].grade.error:
        key = "rollout.agent" if config.rollout.agent else "rollout.env"
        raise UserError(f"On the first row, {error}. Correct {key} or the row.")
    return group.prompt_of(group.trajectories[0]).tolist()
