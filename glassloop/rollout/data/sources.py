"""Loads a name in `data.train` or `data.eval`: a built-in task, a file, a folder or a hub id."""

import os
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.data.columns import DataRow
from glassloop.rollout.data.readers import JSON_SUFFIXES, missing_file, read_rows
from glassloop.rollout.data.tasks import TASKS

DATA_SET = re.compile(r"(?P<path>.+?)(?::(?P<subset>[^:@/]+))?(?:@(?P<split>[^@/]+))?", re.DOTALL)
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
FILE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".txt", ".gz", ".xlsx", ".arrow")


def load_source(name: str, held_out: bool) -> tuple[str, Iterable[DataRow]]:
    """Return the source's short name and its rows. A source without rows is an error."""
    if name in TASKS:
        return name, TASKS[name](held_out)
    path = Path(os.path.expanduser(name))
    # os.path returns False where pathlib would raise, for example if the name is too long.
    if os.path.exists(path) and not path.is_dir():
        return path.stem, read_rows(path)

    parts = DATA_SET.fullmatch(name)
    assert parts, "the config allows no empty name"
    location, subset, split = parts.groups()
    folder = Path(os.path.expanduser(location))
    if os.path.isdir(folder):
        folder = folder.resolve()
        return folder.name, _data_set_rows(name, str(folder), subset, split, held_out)
    if HUB_ID.fullmatch(location) and not _looks_like_file(folder):
        return location, _data_set_rows(name, location, subset, split, held_out)
    if os.path.exists(folder):
        raise UserError(f"{name}: a file has no subsets or splits. Name it as {location}.")
    if "/" in name or path.suffix:
        raise missing_file(path)
    near = did_you_mean(name, [*TASKS, *os.listdir()])
    raise UserError(
        f"{name} is not a file, a folder or a built-in task ({', '.join(TASKS)}).{near} "
        "A hub id is written owner/name."
    )


def _looks_like_file(path: Path) -> bool:
    """Tell a path, even a misspelt one, from a hub id like owner/name-v1.5 without the network."""
    has_suffix = get_close_matches(path.suffix.lower(), FILE_SUFFIXES, cutoff=0.75)
    return bool(has_suffix) or os.path.isdir(path.parent)


def _data_set_rows(
    name: str, location: str, subset: str | None, split: str | None, held_out: bool
) -> Iterable[DataRow]:
    import datasets

    datasets.disable_progress_bars()
    try:
        if any(Path(location, mark).exists() for mark in ("dataset_dict.json", "state.json")):
            loaded = datasets.load_from_disk(location)
        else:
            loaded = datasets.load_dataset(location, subset, split=split)
    except Exception as error:  # the library passes on its parsers' and its HTTP client's errors
        cause = f"{error} {error.__cause__ or ''}".strip().rstrip(".")
        raise UserError(
            f"The data set {name} cannot be loaded: {cause}. Check the name "
            "(owner/name:subset@split) and the connection, or name a local file."
        ) from None

    if isinstance(loaded, dict):
        wanted = [split] if split else ["validation", "test"] if held_out else ["train"]
        found = [choice for choice in wanted if choice in loaded]
        if not found:
            raise UserError(
                f"The data set {name} has no {' or '.join(wanted)} split, only "
                f"{', '.join(loaded)}. Choose one by ending the name with @SPLIT."
            )
        loaded = loaded[found[0]]
    if not len(loaded):
        raise UserError(f"The data set {name} has no rows. Name another split or data set.")
    return (row for part in loaded.with_format("arrow").iter(1024) for row in part.to_pylist())
