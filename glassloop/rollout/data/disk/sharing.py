"""Lets one rank of a node read the data, and hand its scratch file to the others.

The ranks have not joined yet, so they meet at an abstract Unix socket. Its name is no file, and
vanishes with its owner. The first rank to take the name does the work. If that rank fails or dies,
the next one takes over, and so meets any error in the data for itself.
"""

import logging
import os
import pickle
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from hashlib import blake2b
from itertools import count
from logging.handlers import BufferingHandler
from typing import TypeVar

from glassloop.rollout.data.disk.scratch import Scratch

T = TypeVar("T")

ATTEMPTS = 100  # After so many, a rank reads the data by itself.
SPAN = struct.Struct("qq")  # where the pickled result starts and ends in the scratch file
_loads = count()


def once_per_node(version: object, fill: Callable[[Scratch], T]) -> tuple[Scratch, T]:
    """A file that `fill` has written, and its result. Ranks share them if their `version` is equal.

    With None for a version, nothing is shared.
    """
    if version is not None and os.environ.get("WORLD_SIZE", "1") != "1":
        # Only the same load of the same launch has this name, so no older copy is ever taken.
        launch = os.getuid(), os.getppid(), os.environ.get("MASTER_PORT"), next(_loads)
        name = f"\0glassloop-{blake2b(ascii((launch, version)).encode()).hexdigest()[:32]}"
        for _ in range(ATTEMPTS):
            if listener := _listen(name):
                return _fill_and_offer(listener, fill)
            with suppress(OSError):
                return _receive(name)
            time.sleep(0.01)
    return (scratch := Scratch()), fill(scratch)


def _listen(name: str) -> socket.socket | None:
    with suppress(OSError), ExitStack() as unless_bound:
        listener = unless_bound.enter_context(socket.socket(socket.AF_UNIX))
        listener.settimeout(None)  # A library may have set a default timeout.
        listener.bind(name)
        listener.listen()
        unless_bound.pop_all()
        return listener
    return None


def _fill_and_offer(listener: socket.socket, fill: Callable[[Scratch], T]) -> tuple[Scratch, T]:
    # Only the first rank prints its log, and that may be another one than this.
    logger, heard = logging.getLogger("glassloop"), BufferingHandler(capacity=2**62)
    logger.addHandler(heard)
    try:
        result = fill(scratch := Scratch())
        said = [(record.levelno, record.getMessage()) for record in heard.buffer]
        span = SPAN.pack(scratch.size, scratch.append(pickle.dumps((result, said))))
        scratch.flush()
    except BaseException:
        listener.close()
        raise
    finally:
        logger.removeHandler(heard)
    weakref.finalize(scratch, listener.shutdown, socket.SHUT_RDWR)  # This ends the thread.
    arguments = listener, weakref.ref(scratch), span
    threading.Thread(target=_offer, args=arguments, name="data rows", daemon=True).start()
    return scratch, result


def _offer(listener: socket.socket, held: Callable[[], Scratch | None], span: bytes) -> None:
    with listener, suppress(OSError):
        while True:
            with listener.accept()[0] as peer, suppress(OSError):
                _require_same_user(peer)
                if scratch := held():
                    socket.send_fds(peer, [span], [scratch.descriptor])
            scratch = None  # The file must close when the run is done with it.


def _receive(name: str) -> tuple[Scratch, T]:
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(None)
        peer.connect(name)
        _require_same_user(peer)
        span, descriptors, _, _ = socket.recv_fds(peer, SPAN.size, 1)
    if not descriptors:
        raise ConnectionResetError
    os.set_inheritable(descriptors[0], False)
    scratch = Scratch(descriptors[0])
    result, said = pickle.loads(scratch.read(*SPAN.unpack(span)))
    for level, message in said:
        logging.getLogger(__name__).log(level, message)
    return scratch, result


def _require_same_user(peer: socket.socket) -> None:
    """Any user can reach an abstract socket. The data may be private, and pickles can run code."""
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.getuid():
        raise PermissionError
