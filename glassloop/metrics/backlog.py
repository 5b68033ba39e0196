"""Writes to the run's own files, kept in order until the disk takes them."""

import logging
from collections import deque
from collections.abc import Callable

log = logging.getLogger(__name__)


class Backlog:
    def __init__(self) -> None:
        self._writes: deque[Callable[[], None]] = deque()
        self.error: OSError | None = None

    def __len__(self) -> int:
        return len(self._writes)

    def write(self, *writes: Callable[[], None]) -> None:
        self._writes.extend(writes)
        while self._writes:
            write = self._writes.popleft()
            try:
                write()
            except OSError as error:
                self._writes.appendleft(write)
                if not self.error:
                    log.warning(f"Cannot write the results: {error}. They are kept for now.")
                self.error = error
                return
        self.error = None
