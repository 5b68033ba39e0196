"""A temporary file for pickled rows. It has no name, so even `kill -9` leaves nothing behind."""

import os
import tempfile
import weakref
from contextlib import suppress
from typing import IO

from glassloop.errors import UserError


class Scratch:
    def __init__(self, descriptor: int | None = None) -> None:
        """A new file, or with a `descriptor` one that another rank has filled."""
        try:
            self._file: IO[bytes] = (
                tempfile.TemporaryFile(buffering=2**16)  # noqa: SIM115
                if descriptor is None
                else open(descriptor, "rb")  # noqa: SIM115
            )
        except OSError as error:
            raise _cannot_write(error) from None
        self.descriptor, self.size = self._file.fileno(), 0
        weakref.finalize(self, _close, self._file)

    def append(self, data: bytes) -> int:
        """Write the data, and return the offset of its end. It can be read after `flush`."""
        try:
            self.size += self._file.write(data)
        except OSError as error:
            raise _cannot_write(error) from None
        return self.size

    def flush(self) -> None:
        try:
            self._file.flush()
        except OSError as error:
            raise _cannot_write(error) from None

    def read(self, start: int, end: int) -> bytes:
        """This uses no file position, so any thread of any rank may call it."""
        return os.pread(self.descriptor, end - start, start)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing tries the failed write again.
        file.close()


def _cannot_write(error: OSError) -> UserError:
    return UserError(
        f"Cannot keep the data's rows in {tempfile.tempdir or 'a temporary folder'}: "
        f"{error.strerror}. They need about the size of the unpacked data. Make room, or set "
        "TMPDIR to a folder on another disk."
    )
