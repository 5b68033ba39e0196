"""Shows glassloop's log on the terminal, and sends the libraries' output to a file."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from rich import console, progress

from glassloop.credentials import redact
from glassloop.text import printable


class _Output(io.FileIO):
    """A run outlives its output: a closed terminal or pipe, or a full disk."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


class Console(logging.Handler):
    """Prints the `glassloop` logger's records inside a `with` block, on the first rank only."""

    def __enter__(self) -> Self:
        # This copy of standard output stays on the terminal when `library_output_to` is active.
        self._file = io.TextIOWrapper(
            io.BufferedWriter(_Output(os.dup(1), "w")), errors="backslashreplace"
        )
        self._rich = console.Console(
            file=self._file, quiet=os.environ.get("RANK", "0") != "0", soft_wrap=True
        )
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            console=self._rich,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._rich.is_terminal,
        )
        self._logger = logging.getLogger("glassloop")
        self._before = self._logger.level, self._logger.propagate
        self._logger.setLevel(logging.INFO)
        self._logger.propagate = False
        self._logger.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)
        self._logger.setLevel(self._before[0])
        self._logger.propagate = self._before[1]
        if self._bar.live.is_started:
            self._bar.stop()
        self._file.close()

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        label = getattr(record, "label", "warning: " if warning else "")
        text = label + printable(redact(record.getMessage()))
        self._rich.out(text, style="yellow" if warning else None, highlight=False)

    def progress(self, done: int, total: int, note: str) -> None:
        """Draw a progress bar below the log, if the output is a terminal."""
        if not self._bar.task_ids:
            self._bar.add_task(note, total=total, completed=done)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, description=note, refresh=True)


@contextmanager
def library_output_to(path: Path | None) -> Iterator[None]:
    """Send standard output and error, including native code's, to a file or (None) nowhere."""

    def point(out: int, err: int) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # the streams must be restored even if the disk is full
                stream.flush()
        os.dup2(out, 1)
        os.dup2(err, 2)

    before = os.dup(1), os.dup(2)
    with open(path or os.devnull, "a") as file:
        point(file.fileno(), file.fileno())
    try:
        yield
    finally:
        point(*before)
        for descriptor in before:
            os.close(descriptor)
