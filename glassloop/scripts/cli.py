"""The `glassloop` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from glassloop import __version__
from glassloop.credentials import redact
from glassloop.errors import UserError
from glassloop.text import printable

# Each is a module of this package with `add_arguments(parser)` and `run(args)`, which may return
# an exit status.
COMMANDS = {
    "train": "train a model",
    "check": "check that training works on this machine, or that a config fits it",
    "recipes": "list the shipped configs, or print one",
    "eval": "run validation alone",
    "grade": "score a file of responses with a reward",
    "export": "turn a checkpoint into a transformers model",
    "serve": "start a vLLM server, as a teacher or to sample for a run",
    "show": "print a step's trajectories",
    "diagnose": "say what is wrong with a run, from its metrics",
    "report": "write a run's report.html",
    "demo": "train for a few minutes, to show what the metrics say",
}
WITH_SETTINGS = ("train", "check", "eval", "demo")  # These also take a setting as --key=value.


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="glassloop",
        description="A GRPO and distillation trainer for language models, on vLLM and DeepSpeed.",
        epilog="commands:\n" + "\n".join(f"  {name:10}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"glassloop {__version__}")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The deepspeed launcher adds it.
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see glassloop COMMAND --help")
    chosen = parser.parse_args(argv)

    if isinstance(sys.stdout, io.TextIOWrapper):  # Some locales cannot show all that models write.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(chosen.command, chosen.arguments)
    except UserError as error:
        print(f"glassloop: error: {printable(redact(str(error)))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as in `glassloop show RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except KeyboardInterrupt:
        print("glassloop: interrupted", file=sys.stderr)
        return 130


def _run(name: str, arguments: list[str]) -> int:
    try:
        command = import_module(f"glassloop.scripts.{name}")
        parser = argparse.ArgumentParser(f"glassloop {name}", description=command.__doc__)
        command.add_arguments(parser)
        if name in WITH_SETTINGS:
            from glassloop.scripts._config import dashed_to_overrides

            arguments = dashed_to_overrides(arguments, parser)
        return command.run(parser.parse_intermixed_args(arguments)) or 0
    except UserError:
        raise
    except Exception as error:
        from glassloop.dependencies import explain

        if not (message := explain(error)):
            raise
        raise UserError(message) from None
