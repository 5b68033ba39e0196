"""Tells a file's format from its first bytes, and reads it or says why it cannot."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from glassloop.errors import UserError
from glassloop.rollout.data.disk.data_file import DAMAGE, missing_file, unpacker
from glassloop.rollout.data.readers import unpacked_name
from glassloop.scripts.logs import tensorboard_events, wandb_runs
from glassloop.scripts.logs.console import KAGGLE
from glassloop.scripts.logs.parsed import Parsed, Unreadable
from glassloop.scripts.logs.tables import read_table
from glassloop.scripts.logs.text import TextLog, decoder

_HEAD = 1 << 16  # bytes
_EXPORT = "Name the log that it was made from, or export its numbers as CSV."
_REFUSED = {
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|(<\?xml[^>]*>\s*)?<svg": f"a picture. {_EXPORT}",
    rb"%PDF": f"a PDF. {_EXPORT}",
    rb"(?i:\s*<(!doctype )?html)": "a web page. Download the raw file, or export a CSV.",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the log with `git lfs pull`.",
    rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^/]*/data\.pkl": (
        "a pickle, which is never opened since it can run code. Save its numbers as JSON or CSV."
    ),
    rb"\xd0\xcf\x11\xe0|PK\x03\x04.*(xl/|opendocument)": "a workbook. Save its sheet as CSV.",
    rb"PK\x03\x04|.{257}ustar|7z\xbc\xaf|Rar!": "an archive. Unpack it, and name the log in it.",
    rb"SQLite format 3": "an SQLite database. Export its metrics as CSV.",
    rb"\x93NUMPY|\x89HDF": "a file of arrays. Save them as CSV, with a column for each metric.",
}
_TABLE_SUFFIXES = (".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".ipynb")
# A table with any other suffix is known by a cell of its header.
_HEADER = re.compile(r"""(?im)(^|[,;\t|]) ?"?[\w/]*(step|reward|loss|mean)"?([,;\t|]|\r?$)""")


def read_file(path: Path, text: TextLog, growing: bool) -> Parsed:
    """`text` remembers how far an earlier call has read, if the file is one of lines."""
    try:
        with _opened(path) as file:
            head = file.read(_HEAD)
            if head.startswith(wandb_runs.MAGIC):
                return wandb_runs.read_files([path])
            if b"brain.Event:" in head[:64]:
                return tensorboard_events.read_files([path])
            for mark, what in _REFUSED.items():
                if re.match(mark, head, re.DOTALL):
                    raise Unreadable(f"{path} is {what}")
            start = decoder(head).decode(head).lstrip()
            if _is_table(path, head, start):
                return read_table(path)
            parsed = text.read(file, growing)
    except FileNotFoundError:
        raise missing_file(path) from None
    except DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be read: {cause}. Check it, or copy it again.") from None
    # The first few bytes of a file that is being written may not show its format yet.
    if not parsed.runs and len(head) > 64 and start.count("\ufffd") > len(start) / 10:
        raise Unreadable(f"{path} is a binary file of an unknown format. {_EXPORT}")
    if not parsed.runs and _HEADER.search(start):
        with suppress(UserError):
            return read_table(path)
    return parsed


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        unpack = unpacker(file)
        with unpack(file) if unpack else file as stream:
            yield stream if stream.seekable() else io.BytesIO(stream.read())


def _is_table(path: Path, head: bytes, start: str) -> bool:
    """Whether the file must be read whole, and not line by line."""
    if start.startswith(KAGGLE, 1):
        return False
    if unpacked_name(path).suffix.lower() in _TABLE_SUFFIXES:
        return True
    if not re.match(r'(\[\s*)?\{\s*"', start):
        return head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"))
    with suppress(ValueError):
        return not isinstance(json.loads(start.partition("\n")[0]), dict)
    return True
