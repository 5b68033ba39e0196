"""A sink that fails must not end days of training, so its errors become one warning."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class Guard:
    def __init__(self) -> None:
        self._warned: set[str] = set()

    @contextmanager
    def __call__(self, sink: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warn_once(sink, f"Cannot write to {sink}: {error}. Training goes on.")

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning(message)
