"""The arguments that `train` and `eval` share."""

import ast
import json
import re
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from glassloop.configs.loader import load_config
from glassloop.configs.schema import Config


def add_config_arguments(parser: ArgumentParser, also: str = "") -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="[CONFIG] key=value",
        help=f"{also}a YAML file or one of `glassloop recipes` (default: quickstart), "
        "then overrides such as train.lr=1e-6 or --train.lr=1e-6",
    )


def dashed_to_overrides(arguments: list[str], parser: ArgumentParser) -> list[str]:
    """Rewrite a sweep's `--key=value`, and TRL's `--key value ...` and `--key`, as `key=value`."""
    own = ["--help", *re.findall(r"--[\w-]+", parser.format_usage())]
    rest, rewritten = list(arguments), []
    while rest:
        argument = rest.pop(0)
        flag, equals, text = argument.partition("=")
        # argparse also takes the start of a flag, such as --dry.
        if not flag.startswith("--") or any(name.startswith(flag) for name in own):
            rewritten.append(argument)
            continue
        texts = [text] if equals else list(takewhile(_is_value, rest))
        del rest[: 0 if equals else len(texts)]
        values = [_as_yaml(text) for text in texts] or ["true"]
        rewritten.append(f"{flag[2:]}={'[' + ', '.join(values) + ']' if values[1:] else values[0]}")
    return rewritten


def _is_value(argument: str) -> bool:
    return not re.match(r"--|-h$|\+*[\w.]+=", argument)


def _as_yaml(text: str) -> str:
    """`wandb agent` writes a value with Python's `str`: None is `None`, and text has no quotes."""
    if text == "None" or re.fullmatch(r"""\[.*]|\{.*}|".*"|'.*'""", text, re.S):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.dumps(ast.literal_eval(text), ensure_ascii=False)
        return text  # It is YAML, such as [a,b].
    # Quote all but numbers and single words, or YAML would cut "Write #### 4" at the comment sign.
    return text if re.fullmatch(r"[\w.+-]*\w", text) else json.dumps(text, ensure_ascii=False)


def names_config(settings: list[str]) -> bool:
    return bool(settings) and ("=" not in settings[0] or Path(settings[0][:255]).is_file())


def read_config(args: Namespace) -> Config:
    settings = list(args.settings)
    return load_config(settings.pop(0) if names_config(settings) else "quickstart", settings)
