"""Two ways to run calls: one at a time in each of several workers, or many at once in one."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from queue import Queue
from typing import Any

from glassloop.rollout.rewards.forms import Call
from glassloop.rollout.rewards.workers.main import Overlap
from glassloop.rollout.rewards.workers.process import MEMORY_CHECK_S, RewardProcess

Launch = Callable[[], RewardProcess]


class Closed(Exception):
    """The workers have been ended."""


class Pool:
    """Each worker has a thread that feeds it jobs from the shared queue."""

    def __init__(self, launch: Launch, size: int, first: RewardProcess | None = None) -> None:
        """A worker starts when it is first needed, or at `start`."""
        self._launch = launch
        self._processes = [first, *[None] * (size - 1)]
        self._jobs: Queue[tuple[Future[Any], Callable[[Launch], Any]] | None] = Queue()
        self._lock = threading.Lock()  # Nothing is queued or started once `_closed` is set.
        self._closed = False
        self._threads = [_thread(self._serve, slot) for slot in range(size)]

    def start(self) -> None:
        for process in [self._process(slot) for slot in range(len(self._processes))]:
            process.wait_until_loaded()

    def submit(self, job: Callable[[Launch], Any]) -> Future[Any]:
        """The job gets a function that gives its worker, or a new one if that has ended."""
        future: Future[Any] = Future()
        with self._lock:
            if self._closed:
                future.set_exception(Closed())
            else:
                self._jobs.put((future, job))
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in self._processes:
            if process:
                process.worker.kill()  # which wakes the thread that is waiting for its grade
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        for process in filter(None, self._processes):
            process.close()

    def _serve(self, slot: int) -> None:
        while queued := self._jobs.get():
            future, job = queued
            try:
                future.set_result(job(partial(self._process, slot)))
            except Exception as error:  # such as a row that cannot be pickled, or a failed restart
                future.set_exception(error)

    def _process(self, slot: int) -> RewardProcess:
        with self._lock:
            if self._closed:
                raise Closed
            process = self._processes[slot]
            if process is None or process.worker.poll() is not None:
                if process:
                    process.close()
                process = self._processes[slot] = self._launch()
            return process


class SharedWorker:
    """One worker whose event loop runs many async calls, each with its own deadline.

    If it dies, or a call blocks its loop, nobody can tell which call did that. The future of each
    open call then gives None, and the caller runs those calls one at a time.
    """

    def __init__(self, pool: Pool, limits: Overlap, memory_mb: float) -> None:
        """`pool` has one worker. Its thread sends the calls, and another one reads the grades."""
        self._pool, self._limits, self._memory_mb = pool, limits, memory_mb
        self._process: RewardProcess | None = None
        self._reader: threading.Thread | None = None
        self._open: dict[int, Future[Any]] = {}
        self._numbers, self._lock = count(), threading.Lock()

    def submit(self, call: Call) -> Future[Any]:
        future: Future[Any] = Future()
        sending = self._pool.submit(partial(self._send, next(self._numbers), call, future))
        sending.add_done_callback(
            lambda sent: future.set_result(None) if sent.exception() else None
        )
        return future

    def close(self) -> None:
        if self._process:
            self._process.worker.kill()
        self._pool.close()
        if self._reader:
            self._reader.join()

    def _send(self, number: int, call: Call, future: Future[Any], worker: Launch) -> None:
        if self._reader and (self._process is None or self._process.worker.poll() is not None):
            self._reader.join()  # It must be done with the old worker before that is replaced.
        if (process := worker()) is not self._process:
            process.wait_until_loaded()
            process.connection.send(self._limits)
            self._process, self._reader = process, _thread(self._read, process)
        with self._lock:
            if self._process is not process:
                raise Closed
            self._open[number] = future
        try:
            process.connection.send((number, call))
        except Exception:
            with self._lock:
                if self._open.pop(number, None):
                    raise

    def _read(self, process: RewardProcess) -> None:
        heard = checked = time.monotonic()
        with suppress(EOFError, OSError):
            while (now := time.monotonic()) - heard < 1.1 * self._limits.timeout_s:
                if self._open and now - checked > MEMORY_CHECK_S:
                    checked = now
                    if process.has_grown_by(self._memory_mb, children=True):
                        break
                if process.connection.poll(MEMORY_CHECK_S):
                    message, heard = process.connection.recv(), time.monotonic()
                    if message:
                        self._open.pop(message[0]).set_result(message[1])
        process.worker.kill()
        with self._lock:
            lost, self._open, self._process = self._open, {}, None
        for future in lost.values():
            future.set_result(None)


def _thread(target: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread
