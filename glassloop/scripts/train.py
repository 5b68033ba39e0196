"""Train a model with GRPO or distillation. Under torchrun, each process takes one device."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from typing import TYPE_CHECKING, Any, cast

from glassloop.configs.schema import Config
from glassloop.errors import UserError
from glassloop.scripts._config import add_config_arguments, read_config
from glassloop.text import printable
from glassloop.trainer.launch import train
from glassloop.trainer.preflight import Inputs, open_inputs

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
    with open_inputs(config, training=True) as inputs:
        lines = []
        held_out = Counter(prompt.problem.source for prompt in inputs.eval)
        for key, sources in (("data.train", inputs.train.count("source")), ("data.eval", held_out)):
            lines.append(
                f"{key}: {', '.join(f'{n} rows of {s}' for s, n in sources.items()) or None}"
            )
        first = inputs.train[0]
        ids = _opening(config, inputs, first)
        lines += [
            f"engine: {inputs.engine}, for up to {inputs.max_len} tokens of prompt and response",
            f"The first prompt, of {len(ids)} tokens:",
            inputs.chat.decode(ids),
            f"Its answer: {first.problem.answer!r}",
        ]
        print(printable("\n".join(lines)), flush=True)
        if inputs.grader is None:
            return
        for problem in inputs.train.first_of_each_source():
            grade = inputs.grader.submit(problem, str(problem.answer)).result()
            if grade.error:
                raise UserError(
                    f"The reward fails on row {problem.instance_id} of {problem.source}, given its "
                    f"own answer as the response: {grade.error}\nCorrect the reward or the row."
                )
            print(printable(f"{problem.source}: a row's own answer scores {grade.score}"))


def _opening(config: Config, inputs: Inputs, prompt: "Prompt") -> list[int]:
    """An episode that is asked for no tokens: its environment is made, reset and closed."""
    if inputs.envs is None:
        return prompt.ids.tolist()
    from glassloop.rollout.engines.base import Sampling
    from glassloop.rollout.episode import EpisodeContext
    from glassloop.rollout.sampler import Sampler

    rules = EpisodeContext(
        config, inputs.chat, inputs.envs, Sampling(0), inputs.max_len, policy_version=0
    )
    (group,) = Sampler(cast(Any, None), rules, None).sample({"dry": prompt}, 1)
    if error := group.trajectories[0].grade.error:
        raise UserError(f"On the first row, {error}. Correct rollout.env or the row.")
    return group.prompt_of(group.trajectories[0]).tolist()
