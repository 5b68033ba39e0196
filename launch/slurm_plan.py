"""Prints run.dir and run.resume for slurm.sh, a line each. It takes the arguments of `train`."""

import json
import os
import sys
from argparse import ArgumentParser
from pathlib import Path

from glassloop.credentials import redact
from glassloop.errors import UserError
from glassloop.scripts import train
from glassloop.scripts._config import dashed_to_overrides, read_config


def plan(arguments: list[str]) -> tuple[Path, bool | str]:
    parser = ArgumentParser("glassloop train")
    train.add_arguments(parser)
    run = read_config(parser.parse_intermixed_args(dashed_to_overrides(arguments, parser))).run
    if not run.dir:
        raise UserError("A requeued job needs a folder to go on in: set run.dir.")
    folder = Path(run.dir).expanduser()
    # A checkpoint that the user names is the start only until the job has saved one of its own.
    has_own = any(folder.glob("checkpoints/step_*"))
    if Path(str(run.resume)).expanduser().resolve().is_relative_to(folder.resolve()):
        has_own = has_own and "SLURM_RESTART_COUNT" in os.environ
    return folder, True if has_own else run.resume or True


if __name__ == "__main__":
    try:
        folder, resume = plan(sys.argv[1:])
    except UserError as error:
        print(f"glassloop: error: {redact(str(error))}", file=sys.stderr)
        sys.exit(2)
    print(folder, json.dumps(resume, ensure_ascii=False), sep="\n")
