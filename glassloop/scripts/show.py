"""Print a step's trajectories: each prompt, with its repetitions and their rewards."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from glassloop.errors import UserError
from glassloop.metrics.display import format_groups
from glassloop.metrics.trajectories import read_step
from glassloop.text import printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--step", type=int, help="default: the newest")
    parser.add_argument("--instance", metavar="ID", help="only the groups of this row of the data")
    parser.add_argument("--eval", action="store_true", help="validation's trajectories")


def run(args: Namespace) -> None:
    rows = read_step(args.run_dir, args.step, args.eval)
    chosen = [row for row in rows if args.instance in (None, row["instance_id"])]
    if not chosen:
        known = ", ".join(dict.fromkeys(row["instance_id"] for row in rows))
        raise UserError(f"That step has no instance {args.instance}. Choose from: {known:.400}")
    print(printable(format_groups(chosen)))
