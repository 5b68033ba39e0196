"""Opens a user's data file, and unpacks and decodes it piece by piece."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from glassloop.decoding import decode
from glassloop.errors import UserError, did_you_mean

FORMATS = "JSON Lines, JSON, Parquet, Arrow, CSV or TSV"
ZIP, TAR = b"PK\x03\x04", (b"ustar\0", b"ustar  \0")
PIECE = 2**18  # characters


class DataFile:
    """It can be read several times. `start` holds its first bytes, unpacked."""

    def __init__(self, path: Path, growing: bool = False) -> None:
        self.path, self._growing = path, growing
        self._content: bytes | None = None  # A pipe or a growing file is read only once.
        self._decoded: str | None = None  # the whole text, if it is not UTF-8
        with self._unpacked() as stream:
            self.start = start = stream.read(512)
        if start.startswith((ZIP, b"\xd0\xcf\x11\xe0")) or start.startswith(TAR, 257):
            raise UserError(
                f"{path} is an archive or a workbook. Unpack it, or save it as {FORMATS}."
            )
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer. Fetch the data with `git lfs pull`.")

    def seekable(self) -> IO[bytes]:
        """The open file. If it is compressed, it is unpacked in memory."""
        if not unpacker(file := self._open()):
            return file
        with file, self._unpacked() as stream:
            return io.BytesIO(stream.read())

    def pieces(self, reach: int = -1) -> Iterator[str]:
        """The text, as `decode` gives it. A piece ends with its line, if that is within `reach`."""
        done = 0
        if self._decoded is None and b"\0" not in self.start[:8]:
            with self._unpacked() as stream, suppress(UnicodeDecodeError):
                text = io.TextIOWrapper(stream, "utf-8")
                piece = text.read(PIECE).removeprefix("\ufeff")
                while piece := piece + text.readline(reach):
                    yield piece
                    done += len(piece)
                    piece = text.read(PIECE)
                return
        if self._decoded is None:
            with self._unpacked() as stream:
                data = stream.read()
            self._decoded = decode(self.path, data)
            del data
        yield self._decoded[done:]  # `decode` refuses the file unless all before was ASCII.

    def lines(self) -> Iterator[str]:
        return (line[0] for piece in self.pieces() for line in re.finditer(r".+\n?|\n", piece))

    def _open(self) -> IO[bytes]:
        try:
            if self._content is None:
                if (file := self.path.open("rb")).seekable() and not self._growing:
                    return file
                with file:
                    self._content = file.read()
            return io.BytesIO(self._content)
        except FileNotFoundError:
            raise missing_file(self.path) from None
        except OSError as error:
            raise self._unreadable(error) from None

    @contextmanager
    def _unpacked(self) -> Iterator[IO[bytes]]:
        with self._open() as file:
            unpack = None
            try:
                with unpack(file) if (unpack := unpacker(file)) else file as stream:
                    yield stream
            except DAMAGE as error:
                if not unpack:
                    raise self._unreadable(error) from None
                raise UserError(
                    f"{self.path} cannot be unpacked: {error}. Write or download it again."
                ) from None

    def _unreadable(self, error: Exception) -> UserError:
        cause = getattr(error, "strerror", error)
        return UserError(f"{self.path} cannot be read: {cause}. Name a readable {FORMATS} file.")


def missing_file(path: Path) -> UserError:
    """The error for a file that is not there, with the nearest name in its folder."""
    near = did_you_mean(path.name, (other.name for other in path.parent.glob("*")))
    where = "" if path.is_absolute() else f", which is relative to {Path.cwd()}"
    return UserError(f"{path} does not exist.{near} Check the path{where}.")


def unpacker(file: IO[bytes]) -> Callable[[IO[bytes]], Any] | None:
    """What opens the file's content as a stream, if the file is compressed."""
    start = file.read(8)
    file.seek(0)
    return next((unpack for mark, unpack in _UNPACKERS.items() if start.startswith(mark)), None)


def _unzstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


def _unzip(file: IO[bytes]) -> IO[bytes]:
    """The archive's only file. An archive of several, such as a workbook, stays as it is."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if not re.search("/$|^__MACOSX/", name)]
        if len(names) == 1:
            return archive.open(names[0])
    file.seek(0)
    return file


_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _unzstd,
    ZIP: _unzip,
}
DAMAGE = (
    OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile,
)  # fmt: skip
