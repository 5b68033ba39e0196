"""Samples and grades groups of episodes on one rank. Each episode advances as soon as it can."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any, cast

from glassloop import signals
from glassloop.rollout.agents.episode import AgentEpisode
from glassloop.rollout.engines.base import Completion, Engine, Generator, Request
from glassloop.rollout.envs.calls import EnvRunner
from glassloop.rollout.episode import Episode, EpisodeContext
from glassloop.rollout.replay_log import LogEntry, ReplayLog
from glassloop.rollout.rewards.forms import Response
from glassloop.rollout.rewards.grader import Grader
from glassloop.rollout.tokenizer import Prompt
from glassloop.trajectory import Grade, Group, Trajectory

log = logging.getLogger(__name__)


class Sampler:
    """Grading starts as each episode ends, or each group if a reward needs it whole."""

    def __init__(
        self,
        engine: Generator,
        context: EpisodeContext,
        grader: Grader | None,
        keep_logs: bool = False,
    ) -> None:
        """A replay log holds every request's prompt, so only groups that may be saved get one."""
        self._engine, self._context, self._grader = engine, context, grader
        self._keep_logs = keep_logs
        self._envs = EnvRunner(context.envs.timeout_s if context.envs else None)
        self._unstarted: deque[tuple[Group, int]] = deque()  # each with its repetition
        self._running: dict[str, tuple[Episode, Any]] = {}
        self._sizes: dict[str, int] = {}  # how many episodes each unfinished group needs
        self._finished: list[Group] = []
        self._waiting: list[tuple[str, Request]] = []  # not yet submitted, with episode names
        self._generating: dict[str, tuple[str, Request, float]] = {}  # episode, request, start
        self.replay_logs: dict[str, ReplayLog] = {}  # by group, until its grades are collected
        self._grading: dict[str, list[tuple[Trajectory, Future[Grade]]]] = {}

    def sample(self, prompts: Mapping[str, Prompt], size: int) -> list[Group]:
        """Sample and grade a whole group for each prompt. The keys become the group ids."""
        with closing(self):
            groups = [self.start(group_id, prompt, size) for group_id, prompt in prompts.items()]
            while self.busy:
                self.work()
        for group in groups:
            self.collect_grades(group)
        return groups

    @property
    def busy(self) -> bool:
        return bool(self._running or self._unstarted)

    @property
    def requests(self) -> int:
        """How many episodes wait for the engine, or for their turn to start."""
        return len(self._generating) + len(self._waiting) + len(self._unstarted)

    def start(
        self, group_id: str, prompt: Prompt, size: int, replay_log: ReplayLog | None = None
    ) -> Group:
        group = Group(group_id, prompt.problem, prompt.ids, [])
        self.replay_logs[group_id] = replay_log or ReplayLog()
        self._sizes[group_id], self._grading[group_id] = size, []
        self._unstarted += ((group, repetition) for repetition in range(size))
        self._start_episodes()
        return group

    def work(self, wait_s: float = 0.02) -> list[Group]:
        """Poll the environments and the engine once, and return the groups that have ended."""
        self._start_episodes()
        idle = not (self._generating or self._waiting)
        for name, result in self._envs.poll(wait_s if idle else 0):
            self._advance(name, result)
        for name, request in self._waiting:
            self._generating[request.id] = name, request, time.perf_counter()
            self._engine.submit(request)
        self._waiting.clear()
        self._deliver(self._engine.poll() if self._generating else [])
        finished, self._finished = self._finished, []
        return finished

    def pause(self) -> list[Group]:
        """Abort the running requests. Episodes keep their tokens, and `work` continues them."""
        if self._generating:
            self._deliver(cast(Engine, self._engine).abort(list(self._generating)))
        # Queue the episodes in starting order, as a resume does: a batch's order affects rounding.
        places = {name: place for place, name in enumerate(self._running)}
        self._waiting.sort(key=lambda waiting: places[waiting[0]])
        finished, self._finished = self._finished, []
        return finished

    def collect_grades(self, group: Group) -> None:
        del self.replay_logs[group.group_id]
        for trajectory, grade in self._grading.pop(group.group_id):
            trajectory.grade = signals.result(grade)

    def close(self) -> None:
        """Close unfinished episodes' environments, which may hold containers or connections."""
        running, self._running = self._running, {}
        self._envs.end_all({name: pair[0].close for name, pair in running.items()})

    def _start_episodes(self) -> None:
        """They start in order, and only as many as the limit allows, which bounds their threads."""
        settings = self._context.config.rollout
        kind = AgentEpisode if settings.agent else Episode
        while self._unstarted and len(self._running) < settings.episode_limit:
            if signals.pending():
                return
            episode = kind(self._context, *self._unstarted.popleft())
            self._running[episode.name] = episode, episode.play()
            self._advance(episode.name, None)
        if self._unstarted and settings.has_turns:
            _tell_of_limit(settings.episode_limit)

    def _deliver(self, completions: list[Completion]) -> None:
        for completion in completions:
            name, request, started = self._generating.pop(completion.id)
            if not isinstance(completion.version, list):
                completion = replace(completion, version=self._context.policy_version)
            self._advance(name, LogEntry(request, completion, time.perf_counter() - started))

    def _advance(self, name: str, result: Any) -> None:
        """Send the episode its result, and run it until it has to wait again or has ended."""
        episode, play = self._running[name]
        replay_log = self.replay_logs[episode.group.group_id]
        while True:
            if isinstance(result, LogEntry):
                if self._keep_logs:
                    replay_log.add(result)
                episode.seconds += result.seconds
                result = result.completion
            try:
                wanted = play.send(result)
            except StopIteration:
                return self._finish(episode)
            if not isinstance(wanted, Request):
                return self._envs.start(name, wanted)
            if (result := replay_log.replay(wanted)) is None:
                return self._waiting.append((name, wanted))

    def _finish(self, episode: Episode) -> None:
        del self._running[episode.name]
        self._envs.end(episode.name, episode.close)
        group, trajectory = episode.group, episode.trajectory()
        group.trajectories.append(trajectory)
        if is_whole := len(group.trajectories) == self._sizes[group.group_id]:
            del self._sizes[group.group_id]
            group.trajectories.sort(key=lambda trajectory: trajectory.repetition_id)
            self._finished.append(group)
        if self._grader:
            if not any(form.takes_groups for form in self._grader.forms(group.problem)):
                self._grade(self._grader, group, [trajectory])
            elif is_whole:
                self._grade(self._grader, group, group.trajectories)

    def _grade(self, grader: Grader, group: Group, ended: list[Trajectory]) -> None:
        """An episode that its environment has scored, or that has no turn, needs no reward."""
        if ungraded := [t for t in ended if t.num_turns and t.grade == Grade()]:
            in_full = any(form.is_foreign for form in grader.forms(group.problem))
            responses = [self._in_full(t) if in_full else t.last_turn for t in ungraded]
            grades = grader.submit_group(group.problem, responses)
            self._grading[group.group_id] += zip(ungraded, grades, strict=True)

    def _in_full(self, trajectory: Trajectory) -> Response:
        context, ids = self._context, trajectory.response_ids.tolist()
        return Response(
            text=trajectory.last_turn,
            plain=context.chat.tokenizer.decode(ids, skip_special_tokens=True),
            ids=ids,
            messages=trajectory.exchange.messages if trajectory.exchange else [],
            num_turns=trajectory.num_turns,
            finish_reason=trajectory.finish_reason,
            step=context.policy_version,
            max_steps=context.config.train.steps,
        )


@cache
def _tell_of_limit(limit: int) -> None:
    log.info(
        f"A rank plays {limit:,} episodes at a time, while the others wait. If they spend most of "
        "their time in tools, raise rollout.max_concurrent_episodes."
    )
