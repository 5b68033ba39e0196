"""Finds the log in a trainer's output folder, and the settings that are saved beside a log."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from glassloop.configs import yaml_reader
from glassloop.errors import UserError
from glassloop.metrics import logbook
from glassloop.scripts.logs.parsed import Parsed, choose

SUMMARY = "wandb-summary.json"
_OF_WANDB = ("wandb-history.jsonl", "output.log", SUMMARY)
_DEPTHS = ("", "*/", "*/*/", "*/*/*/")


def logs_in(folder: Path, run: str | None) -> Iterator[tuple[list[Path], str]]:
    """The logs to try, best first: the files of each, and its name if it was one of several."""
    states = sorted(folder.glob("checkpoint-*/trainer_state.json"), key=lambda p: (len(str(p)), p))
    files = [folder / name for name in (logbook.NAME, "logging.jsonl", "trainer_state.json")]
    files += [*states[-1:], *sorted(folder.glob("*.wandb"))[-1:]]
    files += [folder / inner / name for name in _OF_WANDB for inner in ("", "files")]
    yield from (([path], "") for path in files if path.is_file())
    for pattern in ("run-*.wandb", "*tfevents*"):
        runs = defaultdict(list)
        found = {path.resolve() for depth in _DEPTHS for path in folder.glob(depth + pattern)}
        for path in sorted(filter(Path.is_file, found), key=_start_order):
            runs[_run_name(path, folder.resolve())].append(path)
        if runs:
            name = choose(folder, sorted(runs), run) if len(runs) > 1 or run in runs else ""
            yield runs[name] if name else next(iter(runs.values())), name


def _start_order(path: Path) -> tuple[str, str]:
    """A resumed wandb run has a folder for each start, named run-TIME-ID or offline-run-TIME-ID."""
    return path.parent.name.removeprefix("offline-"), path.name


def _run_name(path: Path, folder: Path) -> str:
    if path.suffix == ".wandb":
        return path.stem.removeprefix("run-")
    return str(path.parent.relative_to(folder) if path.is_relative_to(folder) else path.parent)


def add_saved_settings(path: Path, parsed: Parsed) -> None:
    """Read ms-swift's args.json or wandb's config.yaml. TRL's training_args.bin is a pickle."""
    if (saved := path.with_name("args.json")).is_file() and parsed.trainer == "ms-swift":
        with suppress(OSError, ValueError, RecursionError):
            parsed.configure(json.loads(saved.read_bytes()))
    elif (saved := path.with_name("config.yaml")).is_file() and path.name in _OF_WANDB:
        with suppress(OSError, UserError, AttributeError, ValueError):
            entries = yaml_reader.parse(saved.read_text("utf-8"), str(saved), "").items()
            parsed.configure({k: v.get("value") for k, v in entries if isinstance(v, dict)})
