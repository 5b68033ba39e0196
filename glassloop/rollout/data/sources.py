"""Loads a name in `data.train` or `data.eval`: a task, a file, a pattern, a folder or a hub id."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.data.columns import DataRow
from glassloop.rollout.data.data_sets import data_set_rows
from glassloop.rollout.data.disk.data_file import missing_file
from glassloop.rollout.data.readers import (
    COMPRESSED,
    DATA_SUFFIXES,
    batch_rows,
    read_rows,
    unpacked_name,
)
from glassloop.rollout.data.tasks import TASKS
from glassloop.user_code import GIVEN, given

DATA_SET = re.compile(r"(?P<path>.+?)(?::(?P<subset>[^:@/]+))?(?:@(?P<split>[^@/]+))?", re.DOTALL)
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
FILE_SUFFIXES = (*DATA_SUFFIXES, *COMPRESSED, ".txt", ".xlsx")
WILDCARD = re.compile(r"[*?]|\[.+\]")
SHARD_NUMBER = re.compile(r"[-_.]?(?:\d+-of-\d+.*|\d+)$")
LONGEST_NAME = 4096  # Linux allows no longer path.


class Source(NamedTuple):
    name: str  # for messages
    stem: str  # the short name, for metrics and reward.by_source
    rows: Iterable[DataRow]
    version: object = None  # It changes with the rows. None: each rank may have other rows.


def load_sources(name: str, held_out: bool) -> list[Source]:
    """One source, or one for each file that a pattern matches. Having no rows is an error."""
    if name in TASKS:
        return [Source(name, name, TASKS[name](held_out), name)]
    if name.startswith(GIVEN):
        return [Source(name.removeprefix(GIVEN), "data", _given_rows(given(name)))]
    if len(name) > LONGEST_NAME:
        raise UserError(f"{name[:60]}... is too long for a name. Put the data in a file.")
    path = Path(os.path.expanduser(name))
    # os.path returns False where pathlib would raise, for example if the name is too long.
    if os.path.exists(path) and not path.is_dir():
        return [_file(name, unpacked_name(path).stem, path)]

    parts = DATA_SET.fullmatch(name)
    assert parts, "the config allows no empty name"
    location, subset, split = parts.groups()
    folder = Path(os.path.expanduser(location))
    if os.path.isdir(folder):
        folder = folder.resolve()
        return [
            Source(name, folder.name, *data_set_rows(name, str(folder), subset, split, held_out))
        ]
    if HUB_ID.fullmatch(location) and not _looks_like_file(folder):
        return [Source(name, location, *data_set_rows(name, location, subset, split, held_out))]
    if os.path.exists(folder) or (split and WILDCARD.search(location)):
        raise UserError(f"{name}: a file has no subsets or splits. Name it as {location}.")
    if not split and WILDCARD.search(name):
        return _matching(name)
    if "/" in name or path.suffix:
        raise missing_file(path)
    near = did_you_mean(name, [*TASKS, *os.listdir()])
    raise UserError(
        f"{name} is not a file, a folder or a built-in task ({', '.join(TASKS)}).{near} "
        "A hub id is written owner/name."
    )


def _file(name: str, stem: str, path: Path) -> Source:
    version = None
    with suppress(OSError):  # Reading the file explains what is wrong with it.
        now = path.stat()
        version = now.st_dev, now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns
    return Source(name, stem, read_rows(path), version)


def _given_rows(rows: Any) -> Iterable[DataRow]:
    """A Dataset's own format, such as torch's, is set aside. A transform is applied."""
    if isinstance(rows, list | tuple) or rows.format["type"] == "custom":
        return map(dict, rows)
    return batch_rows(rows.with_format("arrow").iter(1024))


def _matching(pattern: str) -> list[Source]:
    """Files whose names differ only in a final number are shards, and share a short name."""
    matches = map(Path, sorted(glob.glob(os.path.expanduser(pattern), recursive=True)))
    # `**` also matches the folders on its way. Any other folder is refused when it is read.
    paths = [path for path in matches if not ("**" in pattern and path.is_dir())]
    if not paths:
        raise UserError(
            f"No file matches {pattern}, seen from {Path.cwd()}. Check the pattern. A slice of a "
            "folder or a hub data set follows its split, as in NAME@train[:500]."
        )
    stems = [unpacked_name(path).stem for path in paths]
    shared = [SHARD_NUMBER.sub("", stem) for stem in stems]
    return [
        _file(str(path), short or path.resolve().parent.name, path)
        for path, short in zip(paths, shared if len(set(shared)) == 1 else stems, strict=True)
    ]


def _looks_like_file(path: Path) -> bool:
    """Tell a path, even a misspelt one, from a hub id like owner/name-v1.5 without the network."""
    has_suffix = get_close_matches(path.suffix.lower(), FILE_SUFFIXES, cutoff=0.75)
    return bool(has_suffix) or os.path.isdir(path.parent)
