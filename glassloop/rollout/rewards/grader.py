"""Grades responses in worker processes, so that no reward can hang or crash the trainer."""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from glassloop.configs.schema import RewardConfig, SandboxConfig
from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.rewards.gold import (
    UnreadableGold,
    check_gold,
    choice_readings,
    doubts,
    own_response,
    read_gold,
)
from glassloop.rollout.rewards.grades import binary_result, combine, to_grade, with_threshold
from glassloop.rollout.rewards.process import RewardProcess
from glassloop.rollout.rewards.worker import BUILT_IN
from glassloop.rollout.sandbox.runner import START_LIMIT_S, Sandbox, SandboxError, share_of_cores
from glassloop.trajectory import Grade, Problem

log = logging.getLogger(__name__)

CLOSED = Grade(error="the grader was closed")
SANDBOX_FAULT = f"raised {SandboxError.__name__}:"


class Grader(AbstractContextManager["Grader"]):
    """A pool of reward workers. Each has a thread that feeds it from the shared queue."""

    def __init__(self, config: RewardConfig, sandbox: SandboxConfig | None = None) -> None:
        self._config = config
        self._sandbox = sandbox or SandboxConfig()
        specs = [config.name, *config.by_source.values()]
        names = list(dict.fromkeys(name for spec in specs for name in _weights(spec)))
        # These are recorded now, since vLLM changes the environment before a worker may restart.
        folder, env = os.getcwd(), {"OMP_NUM_THREADS": "1", **os.environ}
        box = Sandbox(self._sandbox) if "code" in names else None
        self._launch = partial(RewardProcess, names, box, [*sys.path, folder], cwd=folder, env=env)
        self._jobs: SimpleQueue[tuple[Future[Grade], Problem, str] | None] = SimpleQueue()
        self._lock = threading.Lock()  # nothing is queued or started once `_closed` is set
        self._closed = False
        self._readings: dict[str, str] = {}  # how each source's gold answers name an option
        self._warned: set[str] = set()
        self._processes: list[RewardProcess] = []
        self._threads: list[threading.Thread] = []
        try:
            for _ in range(config.workers or min(8, share_of_cores())):
                self._processes.append(self._launch())
            for slot, process in enumerate(self._processes):
                process.wait_until_loaded()
                thread = threading.Thread(target=self._serve, args=[slot], daemon=True)
                thread.start()
                self._threads.append(thread)
        except BaseException:
            self.close()
            raise

    def check(self, problems: Sequence[Problem]) -> None:
        """Raise UserError unless all rows can be graded. Pass training and validation together."""
        sources = sorted({problem.source for problem in problems})
        for key in self._config.by_source:
            if key not in sources:
                raise UserError(
                    f"reward.by_source names {key!r}, but no row has that source."
                    f"{did_you_mean(key, sources)} Use one of: {', '.join(sources)}."
                )
        self.survey(problems)
        unreadable: list[UserError] = []
        for problem in problems:
            weights = self._weights_for(problem)
            try:
                for name in weights:
                    check_gold(name, problem, self._readings.get(problem.source))
            except UserError as error:
                unreadable.append(error)
            if len(unreadable) > self._config.max_unreadable_answers:
                advice = "To let a few such rows pass, raise reward.max_unreadable_answers."
                raise UserError(f"{unreadable[0]} {advice}")
        if unreadable:
            log.warning(f"{len(unreadable)} rows will count as reward errors. {unreadable[0]}")

    def survey(self, problems: Sequence[Problem]) -> None:
        """Learn from all of a source's gold answers how they are written. `check` calls this."""
        graded = {name: [p for p in problems if name in self._weights_for(p)] for name in BUILT_IN}
        self._readings |= choice_readings(graded["choice"])
        for name, theirs in graded.items():
            for doubt in doubts(name, theirs):
                log.warning(doubt)

    def own_response(self, problem: Problem) -> str:
        """A row's gold answer, written as a response would give it."""
        weights = self._weights_for(problem)
        name = max(weights, key=lambda name: (name in BUILT_IN, weights[name]))
        return own_response(name, problem, self._readings.get(problem.source))

    def submit(self, problem: Problem, response: str) -> Future[Grade]:
        """Queue a response, from any thread. A failure arrives as a Grade with an error."""
        future: Future[Grade] = Future()
        with self._lock:
            if self._closed:
                future.set_result(CLOSED)
            else:
                self._jobs.put((future, problem, response))
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in self._processes:
            process.worker.kill()  # which wakes the thread that is waiting for its grade
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        for process in self._processes:
            process.close()

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def _weights_for(self, problem: Problem) -> dict[str, float]:
        if weights := _weights(self._config.by_source.get(problem.source, self._config.name)):
            return weights
        raise UserError(
            f"The source {problem.source!r} has no reward. Set reward.name to math, choice, exact, "
            "code or path.py:callable, or add the source to reward.by_source."
        )

    def _serve(self, slot: int) -> None:
        while job := self._jobs.get():
            future, problem, response = job
            if not future.set_running_or_notify_cancel():
                continue
            try:
                grade = self._grade(slot, problem, response)
            except Exception as error:  # such as a row that cannot be pickled, or a failed restart
                grade = Grade(error=f"{type(error).__name__}: {error}")
            future.set_result(CLOSED if self._closed and grade.error else grade)

    def _grade(self, slot: int, problem: Problem, response: str) -> Grade:
        weights, parts = self._weights_for(problem), {}
        arguments = {"response": response, "answer": problem.answer, "row": problem.row}
        spent_s = 0.0  # users' rewards share one deadline, which the built-ins cannot use up
        for name in weights:
            if not (process := self._running(slot)):
                return CLOSED
            if name in BUILT_IN:
                parts[name] = self._built_in(process, name, problem, arguments)
            else:
                start, limits = time.monotonic(), self._limits(name)
                plain = arguments | {"response": str(response)}  # without a TurnText's marks
                parts[name] = process.grade((name, plain), *limits, spent_s)
                spent_s += time.monotonic() - start
            if parts[name].error and process.worker.poll() is not None:
                return parts[name]
        return with_threshold(combine(parts, weights), self._config.correct_threshold)

    def _running(self, slot: int) -> RewardProcess | None:
        """The slot's worker, replaced if it has ended. None once the grader is closed."""
        if self._processes[slot].worker.poll() is not None:
            with self._lock:
                if self._closed:
                    return None
                self._processes[slot].close()
                self._processes[slot] = self._launch()
        self._processes[slot].wait_until_loaded()
        return self._processes[slot]

    def _limits(self, name: str) -> tuple[float, float]:
        """The seconds and the MiB that a reward may take."""
        timeout_s, memory_mb = self._config.timeout_s, self._config.memory_mb or math.inf
        if name != "code":
            return timeout_s, memory_mb
        # The sandbox must stop a slow program first, since it can tell which test was running.
        box = self._sandbox
        return timeout_s + START_LIMIT_S + box.timeout_s, memory_mb + 2 * box.memory_mb

    def _built_in(
        self, process: RewardProcess, name: str, problem: Problem, arguments: dict[str, Any]
    ) -> Grade:
        """A response that makes a built-in reward fail is wrong, or it would escape its penalty."""
        reading = self._readings.get(problem.source)
        try:
            if name == "choice":  # the worker sees one row, which may not tell how it counts
                letter = read_gold(name, problem, reading)
                arguments = arguments | {"answer": letter, "row": {}}
            grade = process.grade((name, arguments), *self._limits(name))
            if not grade.error or self._closed or grade.error.startswith(SANDBOX_FAULT):
                return grade
            read_gold(name, problem, reading)
        except UnreadableGold as error:
            return Grade(error=f"cannot use the row's answer or tests: {error}")
        feedback = f"The answer could not be checked: the reward {name} {grade.error}."
        if name not in self._warned:
            self._warned.add(name)
            log.warning(f"{feedback} Such responses count as wrong.")
        wrong = to_grade(binary_result(False, None))
        return replace(wrong, feedback=feedback, timed_out=grade.timed_out)


def _weights(spec: str | dict[str, float] | None) -> dict[str, float]:
    return {spec: 1.0} if isinstance(spec, str) else spec or {}
