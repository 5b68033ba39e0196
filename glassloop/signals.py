"""The signals that stop a run. They are put off until it can be saved, and they end its waits."""

import logging
import signal
import threading
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any, TypeVar

from glassloop.errors import Halt

log = logging.getLogger(__name__)
T = TypeVar("T")

CHECK_S = 0.1  # A wait looks for a signal this often.

_pending = 0  # the first signal that reached any rank
_received = False  # whether one has reached this process itself


class Signalled(Halt):
    def as_exit(self) -> BaseException:
        """What the signal would have done, had there been nothing to save."""
        (number,) = self.args
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def pending() -> int:
    """The number of the signal that is stopping the run, or 0."""
    return _pending


def check() -> None:
    """Call this inside `gather_or_raise`, since another rank may not know of the signal yet."""
    if _pending:
        raise Signalled(_pending)


def result(future: futures.Future[T]) -> T:
    """Wait for a future, but raise as `check` does."""
    while not future.done():
        check()
        futures.wait([future], CHECK_S)
    return future.result()


def stop(number: int) -> None:
    """Stop the run for this signal, which may have reached only another rank."""
    global _pending
    if number and not _pending:
        _pending = number
        note = "Stopping. The last whole step will be saved; Ctrl-C now would quit at once."
        # Another thread logs it, since the signal may have interrupted this one as it printed.
        threading.Thread(target=log.info, args=[note]).start()


@contextmanager
def deferred() -> Iterator[None]:
    global _pending, _received
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, the run must go on.
        numbers.append(signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, _receive) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _pending, _received = 0, False


def _receive(number: int, _: Any) -> None:
    global _received
    # Only Ctrl-C counts twice, since SIGTERM often comes from both Slurm and torchrun.
    if _received and number == signal.SIGINT:
        raise KeyboardInterrupt
    _received = True
    stop(number)
