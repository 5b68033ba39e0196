"""Print a step's trajectories, or one prompt's at every step, with their rewards."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from glassloop.errors import UserError
from glassloop.metrics import trajectories
from glassloop.metrics.display import format_each_group, format_history
from glassloop.text import printable

Rows = list[dict[str, Any]]
_NAMES = ("instance_id", "source")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--step", type=int, help="default: the newest; with --instance, all")
    parser.add_argument("--instance", metavar="ID", help="only the groups of this row of the data")
    parser.add_argument("--source", metavar="NAME", help="only the groups of this source")
    parser.add_argument("--eval", action="store_true", help="validation's trajectories")


def run(args: Namespace) -> None:
    folder = args.run_dir.expanduser()
    if args.instance is not None and args.step is None:
        _show_instance(folder, args)
    else:
        _show_step(folder, args)


def _show_step(folder: Path, args: Namespace) -> None:
    step = trajectories.find_step(folder, args.step, args.eval)
    names = _names(folder, step, args.eval)
    if not (rows := [row for row in names if args.instance in (None, row["instance_id"])]):
        known = _choices(names, "instance_id")
        raise UserError(f"That step has no instance {args.instance}. {known}")
    _print(_read(folder, step, args.eval, _of_source(rows, args.source)))


def _show_instance(folder: Path, args: Namespace) -> None:
    if not (rows := list(_every_step(folder, args.instance, args.eval))):
        newest = trajectories.find_step(folder, None, args.eval)
        known = _choices(_names(folder, newest, args.eval), "instance_id")
        hint = "" if args.eval else " For a held-out row, add --eval."
        raise UserError(f"No step has the instance {args.instance}.{hint} {known}")
    _print(chosen := _of_source(rows, args.source))
    print(printable(f"\n{format_history(chosen)}"))


def _every_step(folder: Path, instance: str, held_out: bool) -> Iterator[dict[str, Any]]:
    for step in trajectories.saved_steps(folder, held_out):
        try:
            own = [row for row in _names(folder, step, held_out) if row["instance_id"] == instance]
            yield from list(_read(folder, step, held_out, own)) if own else ()
        except UserError as error:
            print(printable(f"Step {step} is left out. {error}"), file=sys.stderr)


def _names(folder: Path, step: int, held_out: bool) -> Rows:
    """Each row's index, instance and source, which cost little to read."""
    rows = trajectories.read_table(folder, step, held_out, _NAMES).to_pylist()
    return [row | {"index": index} for index, row in enumerate(rows)]


def _read(folder: Path, step: int, held_out: bool, names: Rows) -> Iterator[dict[str, Any]]:
    indices = [row["index"] for row in names]
    return trajectories.read_rows(folder, step, held_out, trajectories.SHOWN, indices)


def _of_source(rows: Rows, source: str | None) -> Rows:
    if chosen := [row for row in rows if source in (None, row["source"])]:
        return chosen
    raise UserError(f"Those groups have no source {source}. {_choices(rows, 'source')}")


def _print(rows: Iterable[dict[str, Any]]) -> None:
    for text in format_each_group(rows):
        print(printable(text))


def _choices(rows: Rows, column: str) -> str:
    return f"Choose from: {', '.join(dict.fromkeys(row[column] for row in rows)):.400}"
