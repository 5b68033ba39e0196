"""Finds the damage to a checkpoint that leaves its files at their full size."""

import json
import os
import re
import zipfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from hashlib import file_digest
from pathlib import Path
from typing import Any, TypeVar, cast

import xxhash

from glassloop.errors import UserError
from glassloop.trainer.checkpoint.state import NAME as STATE
from glassloop.trainer.checkpoint.state import DamagedCheckpoint, State, read_state, read_whole

T = TypeVar("T")

NAME = "checksums.json"
READERS = 8  # the files that a rank reads at one time
_OLD_TORCH = b"\x80\x02\x8a"  # DeepSpeed can be set to write this format, which has no checksums.
_WEIGHTS = re.compile(r"[^/]*\.safetensors")


def in_order(sizes: Mapping[str, int]) -> list[str]:
    """The files that have a checksum. Ranks that take them in turn get about the same work."""
    return [STATE, *sorted(sizes, key=sizes.__getitem__)]


def compute(checkpoint: Path, names: list[str]) -> dict[str, str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return str(file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest())

    return _for_each(digest, checkpoint, names)


def verify(checkpoint: Path, names: list[str]) -> None:
    try:
        if (checkpoint / NAME).exists():
            stored = json.loads((checkpoint / NAME).read_text())
            sound = {name: stored[name] == own for name, own in compute(checkpoint, names).items()}
        else:  # An older checkpoint has none, but DeepSpeed's files are zip archives, which do.
            sound = _for_each(_is_sound_zip, checkpoint, [n for n in names if n.endswith(".pt")])
    except OSError as error:  # The disk's fault may pass, so the run must not fall back.
        raise UserError(
            f"Cannot read {checkpoint}: {error}. Correct that, or move it away."
        ) from None
    except (ValueError, LookupError, TypeError):
        sound = {NAME: False}
    for name in (name for name in sound if not sound[name]):
        raise DamagedCheckpoint.because(checkpoint, f"{name} has changed since it was written")


def read_checked(checkpoint: Path) -> State:
    """The state, if it is unchanged and every file has its full size. This is quick."""
    state = read_whole(checkpoint)
    verify(checkpoint, [STATE])
    return state


def verify_weights(folder: Path) -> None:
    """For a use of a checkpoint's model alone. Any other model's folder passes."""
    if os.path.isfile(folder / STATE) and os.path.isfile(folder / NAME):
        verify(folder, [name for name in read_state(folder).files if _WEIGHTS.fullmatch(name)])


def _is_sound_zip(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(len(_OLD_TORCH)) == _OLD_TORCH:
            return True
        try:
            return zipfile.ZipFile(file).testzip() is None
        except Exception:  # A damaged header can raise any type of error.
            return False


def _for_each(read: Callable[[Path], T], checkpoint: Path, names: list[str]) -> dict[str, T]:
    with ThreadPoolExecutor(READERS) as pool:
        return dict(zip(names, pool.map(read, [checkpoint / name for name in names]), strict=True))
