"""Ends a rank whose peer has died, since NCCL would wait for minutes and torchrun sees one node.

The same heartbeat passes on a signal that has reached only some ranks.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from glassloop import signals
from glassloop.distributed import Cluster
from glassloop.errors import UserError

BEAT_S = 1.0
GRACE_S = 20.0  # for the main thread to notice by itself, and end in order
MESSAGE = (
    "Another rank has failed, so this one ends too. The cause is in that rank's output or in the "
    "run's logs/. A rank that left no word was probably killed for lack of host memory. "
    "run.resume=true goes on from the newest checkpoint."
)


@contextmanager
def watching_peers(cluster: Cluster) -> Iterator[None]:
    if cluster.size == 1:
        yield
        return
    left, lost = threading.Event(), threading.Event()

    def watch() -> None:
        gone = False
        with suppress(RuntimeError):
            while not gone:
                news = torch.tensor([left.wait(BEAT_S), signals.pending()])
                dist.all_reduce(news, dist.ReduceOp.MAX, cluster.pulse_group)
                gone, number = news.tolist()
                if not gone:
                    signals.stop(number)
        if not left.is_set():
            lost.set()
        if not left.wait(GRACE_S):
            with suppress(OSError):
                print(MESSAGE, file=sys.stderr, flush=True)
            os._exit(2)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
        cluster.gather(None)
    except UserError:
        raise
    except Exception:
        # Whatever a collective raises for a dead peer is a consequence, and no cause.
        if lost.wait(2 * BEAT_S):
            raise UserError(MESSAGE) from None
        raise
    finally:
        left.set()
        thread.join(3 * BEAT_S)
