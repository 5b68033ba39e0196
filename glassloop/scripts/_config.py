"""The arguments that `train` and `eval` share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from glassloop.configs.loader import load_config
from glassloop.configs.schema import Config


def add_config_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="[CONFIG] key=value",
        help="a YAML file or one of `glassloop recipes` (default: quickstart), "
        "then overrides such as train.lr=1e-6",
    )


def names_config(settings: list[str]) -> bool:
    return bool(settings) and ("=" not in settings[0] or Path(settings[0][:255]).is_file())


def read_config(args: Namespace) -> Config:
    settings = list(args.settings)
    return load_config(settings.pop(0) if names_config(settings) else "quickstart", settings)
