"""Grades responses in worker processes, so that no reward can hang or crash the trainer."""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from glassloop.configs.schema import RewardConfig, SandboxConfig
from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.rewards.forms import Call, Form, Response
from glassloop.rollout.rewards.gold import (
    UnreadableGold,
    check_gold,
    choice_readings,
    doubts,
    own_response,
    read_gold,
)
from glassloop.rollout.rewards.grades import binary_result, to_grade
from glassloop.rollout.rewards.mix import Mix, check_mixes, mixes
from glassloop.rollout.rewards.workers.main import BUILT_IN, Overlap, Setup
from glassloop.rollout.rewards.workers.pool import Closed, Launch, Pool, SharedWorker
from glassloop.rollout.rewards.workers.process import RewardProcess
from glassloop.rollout.sandbox.runner import START_LIMIT_S, Sandbox, SandboxError, share_of_cores
from glassloop.trajectory import Grade, Problem
from glassloop.user_code import pickled

log = logging.getLogger(__name__)

CLOSED = Grade(error="the grader was closed")
SANDBOX_FAULT = f"raised {SandboxError.__name__}:"
Grades = dict[str, list[Grade]]  # for each reward, a grade for each response of a call


class Grader(AbstractContextManager["Grader"]):
    """Plain rewards run in several workers, those of groups in one, and async ones in another."""

    def __init__(self, config: RewardConfig, sandbox: SandboxConfig | None = None) -> None:
        self._config, self._sandbox = config, sandbox or SandboxConfig()
        self._mixes = mixes(config)
        check_mixes(config)
        self._readings: dict[str, str] = {}  # how each source's gold answers name an option
        self._warned: set[str] = set()
        self._pools: dict[str, Pool] = {}  # by reward
        self._closed = False
        with ExitStack() as stack:
            self._start_workers(stack)
            self._workers = stack.pop_all()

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
            names = self._mix(problem).weights
            try:
                for name in names:
                    check_gold(name, problem, self._readings.get(problem.source))
            except UserError as error:
                unreadable.append(error)
            if len(unreadable) > self._config.max_unreadable_answers:
                advice = "To let a few such rows pass, raise reward.max_unreadable_answers."
                raise UserError(f"{unreadable[0]} {advice}")
        if unreadable:
            log.warning(f"{len(unreadable)} rows will count as reward errors. {unreadable[0]}")

    def survey(self, problems: Sequence[Problem]) -> None:
        """Learn how each source writes its gold answers, and look for the rewards' columns."""
        graded = {
            name: [p for p in problems if name in self._mix(p).weights] for name in self._forms
        }
        self._readings |= choice_readings(graded.get("choice", []))
        for name, theirs in graded.items():
            for doubt in doubts(name, theirs):
                log.warning(doubt)
            columns = sorted({str(column) for problem in theirs for column in problem.row})
            for needed in self._forms[name].columns if theirs else ():
                if needed not in columns:
                    raise UserError(
                        f"{name} needs {needed}, but no row has that column."
                        f"{did_you_mean(needed, columns)} Add it, or set reward.args.{needed}."
                    )

    def own_response(self, problem: Problem) -> str:
        """A row's gold answer, written as a response would give it."""
        weights = self._mix(problem).weights
        name = max(weights, key=lambda name: (name in BUILT_IN, weights[name]))
        return own_response(name, problem, self._readings.get(problem.source))

    def forms(self, problem: Problem) -> list[Form]:
        return [self._forms[name] for name in self._mix(problem).weights]

    @property
    def comparing(self) -> list[str]:
        """The rewards that compare the responses of a group with each other."""
        return [name for name, form in self._forms.items() if form.kind == "group"]

    def submit(self, problem: Problem, response: str | Response) -> Future[Grade]:
        """Queue a response, from any thread. A failure arrives as a Grade with an error."""
        return self.submit_group(problem, [response])[0]

    def submit_group(
        self, problem: Problem, group: Sequence[str | Response]
    ) -> list[Future[Grade]]:
        """Queue the responses to one problem. A reward of groups gets them in one call."""
        responses = [Response(given) if isinstance(given, str) else given for given in group]
        mix, jobs = self._mix(problem), dict[Any, list[str]]()
        for name in mix.weights:  # The parts that share a pool run in turn in one worker.
            form = self._forms[name]
            jobs.setdefault(name if form.is_async else form.takes_groups, []).append(name)
        needs: list[list[tuple[list[str], Future[Grades], int]]] = [[] for _ in responses]
        for names in jobs.values():
            if self._forms[names[0]].takes_groups:
                job = self._submit(names, problem, responses)
                for place, own in enumerate(needs):
                    own.append((names, job, place))
            else:
                for response, own in zip(responses, needs, strict=True):
                    own.append((names, self._submit(names, problem, [response]), 0))
        return [_after([job for _, job, _ in own], partial(self._sum, mix, own)) for own in needs]

    def close(self) -> None:
        self._closed = True
        self._workers.close()

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def _start_workers(self, stack: ExitStack) -> None:
        config = self._config
        names = list(dict.fromkeys(name for mix in self._mixes.values() for name in mix.weights))
        # These are recorded now, since vLLM changes the environment before a worker may restart.
        folder, env = os.getcwd(), {"OMP_NUM_THREADS": "1", **os.environ}
        box = Sandbox(self._sandbox) if "code" in names else None
        setup = Setup(names, config.args, box, [*sys.path, folder], pickled(names))
        self._forms, first = dict.fromkeys(names, Form()), None
        if set(names) - BUILT_IN.keys():  # Only a worker that has loaded a reward knows its form.
            first = stack.enter_context(closing(RewardProcess(setup, cwd=folder, env=env)))
            self._forms = first.wait_until_loaded()
        taken = {
            key for name in names if name not in BUILT_IN for key in self._forms[name].arguments
        }
        for key in config.args.keys() - taken:
            raise UserError(f"No reward takes reward.args.{key}. Correct its name, or remove it.")

        def pool(own: list[str], size: int, start: bool = True) -> Pool:
            nonlocal first
            launch = partial(RewardProcess, replace(setup, names=own), cwd=folder, env=env)
            made, first = stack.enter_context(closing(Pool(launch, size, first))), None
            self._pools |= dict.fromkeys(own, made)
            if start:
                made.start()
            return made

        waiting = [name for name in names if self._forms[name].is_async]
        groups = [name for name in names if self._forms[name].takes_groups and name not in waiting]
        workers = config.workers or min(8, share_of_cores())
        if groups:  # This pool gets the first worker, so that a reward model is loaded only once.
            pool(groups, config.workers or 1)
        if waiting:
            limits, memory_mb = Overlap(config.concurrency, config.timeout_s), self._memory_mb
            self._shared = SharedWorker(pool(waiting, 1), limits, memory_mb)
            stack.callback(self._shared.close)
            pool(waiting, workers, start=False)  # for the calls that the shared worker loses
        if plain := [name for name in names if name not in groups + waiting]:
            pool(plain, workers)

    @property
    def _memory_mb(self) -> float:
        return self._config.memory_mb or math.inf

    def _mix(self, problem: Problem) -> Mix:
        if mix := self._mixes.get(problem.source) or self._mixes.get(None):
            return mix
        raise UserError(
            f"The source {problem.source!r} has no reward. Set reward.name to math, choice, exact, "
            "code or path.py:callable, or add the source to reward.by_source."
        )

    def _submit(self, names: list[str], problem: Problem, given: list[Response]) -> Future[Grades]:
        calls = [Call(name, problem, given) for name in names]
        alone = partial(self._pools[names[0]].submit, partial(self._grade, calls))
        if not self._forms[names[0]].is_async:
            return alone()
        future: Future[Grades] = Future()

        def settle(shared: Future[list[Grade] | None]) -> None:
            if grades := shared.result():
                future.set_result({names[0]: grades})
                return
            self._warn_once(
                "shared",
                "An async reward crashed, outgrew reward.memory_mb or blocked its event loop. The "
                "calls that were open are made again one at a time, which is slow.",
            )
            job = alone()
            job.add_done_callback(lambda _: future.set_result(_outcome(job, names, len(given))))

        self._shared.submit(calls[0]).add_done_callback(settle)
        return future

    def _sum(self, mix: Mix, jobs: list[tuple[list[str], Future[Grades], int]]) -> Grade:
        parts = {
            name: grades[place]
            for names, job, place in jobs
            for name, grades in _outcome(job, names, place + 1).items()
        }
        grade = mix.combine(parts)
        return CLOSED if self._closed and grade.error else grade

    def _grade(self, calls: list[Call], worker: Launch) -> Grades:
        parts: Grades = {}
        spent_s = 0.0  # Users' rewards share one deadline, which the built-ins cannot use up.
        for call in calls:
            (process := worker()).wait_until_loaded()
            if call.name in BUILT_IN:
                parts[call.name] = [self._built_in(process, call)]
            else:
                start, timeout_s = time.monotonic(), self._config.timeout_s * len(call.responses)
                parts[call.name] = process.grade(call, timeout_s, self._memory_mb, spent_s)
                spent_s += time.monotonic() - start
            if parts[call.name][0].error and process.worker.poll() is not None:
                break
        return parts

    def _built_in(self, process: RewardProcess, call: Call) -> Grade:
        """A response that makes a built-in reward fail is wrong, or it would escape its penalty."""
        name, problem, box = call.name, call.problem, self._sandbox
        reading = self._readings.get(problem.source)
        timeout_s, memory_mb = self._config.timeout_s, self._memory_mb
        if name == "code":  # The sandbox stops a program first, since it knows which test ran.
            timeout_s += START_LIMIT_S + box.timeout_s
            memory_mb += 2 * box.memory_mb
        try:
            if name == "choice":  # The worker sees one row, which may not tell how it counts.
                letter = read_gold(name, problem, reading)
                call = call._replace(problem=replace(problem, answer=letter, row={}))
            (grade,) = process.grade(call, timeout_s, memory_mb)
            if not grade.error or self._closed or grade.error.startswith(SANDBOX_FAULT):
                return grade
            read_gold(name, problem, reading)
        except UnreadableGold as error:
            return Grade(error=f"cannot use the row's answer or tests: {error}")
        feedback = f"The answer could not be checked: the reward {name} {grade.error}."
        self._warn_once(name, f"{feedback} Such responses count as wrong.")
        wrong = to_grade(binary_result(False, None))
        return replace(wrong, feedback=feedback, timed_out=grade.timed_out)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned and not self._closed:
            self._warned.add(topic)
            log.warning(message)


def _outcome(job: Future[Grades], names: list[str], count: int) -> Grades:
    if (error := job.exception()) is None:
        return job.result()
    failure = Grade(error=f"could not be called: {type(error).__name__}: {error}")
    return {names[0]: [CLOSED if isinstance(error, Closed) else failure] * count}


def _after(jobs: list[Future[Any]], result: Callable[[], Grade]) -> Future[Grade]:
    """A future that gets `result()` once all the jobs have ended."""
    future: Future[Grade] = Future()
    once = threading.Lock()

    def settle(_: object) -> None:
        if all(job.done() for job in jobs) and once.acquire(blocking=False):
            future.set_result(result())

    future.set_running_or_notify_cancel()
    for job in jobs:
        job.add_done_callback(settle)
    return future
