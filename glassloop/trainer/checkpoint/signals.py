"""SIGTERM and Ctrl-C, put off until the run can be saved."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from glassloop.errors import Halt

log = logging.getLogger(__name__)


class Signalled(Halt):
    def as_exit(self) -> BaseException:
        """What the signal would have done, had there been nothing to save."""
        (number,) = self.args
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class Signals:
    def __init__(self) -> None:
        self._received = 0

    def check(self) -> None:
        """Call this inside `gather_or_raise`, since a signal may reach only one rank."""
        if self._received:
            raise Signalled(self._received)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if main else ()
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, _: Any) -> None:
        if not self._received:
            self._received = number
            note = "Stopping. The last whole step will be saved; Ctrl-C now would quit at once."
            # Another thread logs it, since the signal may have interrupted this one as it printed.
            threading.Thread(target=log.info, args=[note]).start()
        elif number == signal.SIGINT:  # SIGTERM often comes twice, from Slurm and from torchrun.
            raise KeyboardInterrupt
