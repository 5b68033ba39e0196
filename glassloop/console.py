"""The console: our own lines on the terminal, and the libraries' output in a file."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from rich import console, progress

from glassloop.credentials import redact
from glassloop.text import printable


class Console(logging.Handler):
    """Shows the `glassloop` logger's records while it is open. Only the first rank speaks."""

    def __enter__(self) -> Self:
        # A handle of our own, which `library_output_to` leaves alone.
        self._file = open(os.dup(1), "w", errors="backslashreplace")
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
        with suppress(OSError):  # as when a job's output goes to a full disk
            self._rich.out(text, style="yellow" if warning else None, highlight=False)

    def progress(self, done: int, total: int, note: str) -> None:
        """A bar under the lines, on a terminal only."""
        if not self._bar.task_ids:
            self._bar.add_task(note, total=total, completed=done)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, description=note, refresh=True)


@contextmanager
def library_output_to(path: Path | None) -> Iterator[None]:
    """Send standard output and error to a file, or nowhere. Native code's output goes too."""

    def point(out: int, err: int) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # on a full disk, the terminal must still come back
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
