"""Prompts in, graded groups out, on one rank. Each episode advances as soon as it can."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from glassloop.rollout.codec import Prompt
from glassloop.rollout.engine import Generator, Request
from glassloop.rollout.envs.calls import Calls
from glassloop.rollout.episode import Episode, Rules
from glassloop.rollout.rewards.grader import Grader
from glassloop.trajectory import Grade, Group, Trajectory


class Sampler:
    """One rollout. Grading starts as each episode ends; `collect_grades` waits for the rest."""

    def __init__(self, engine: Generator, rules: Rules, grader: Grader | None) -> None:
        self._engine, self._rules, self._grader = engine, rules, grader
        self._calls = Calls(rules.envs.timeout_s if rules.envs else None)
        self._playing: dict[str, tuple[Episode, Any]] = {}
        self._generating: dict[str, str] = {}  # the episode of each open request
        self._grading: list[tuple[Trajectory, Future[Grade]]] = []

    def sample(self, prompts: Mapping[str, Prompt], count: int) -> list[Group]:
        """A group of `count` episodes for each prompt, under the group id that is its key."""
        groups = [Group(key, prompt.problem, prompt.ids, []) for key, prompt in prompts.items()]
        try:
            self._play([Episode(self._rules, group, i) for group in groups for i in range(count)])
        finally:  # when interrupted, environments may hold containers or connections
            self._calls.end_all({name: pair[0].close for name, pair in self._playing.items()})
        for group in groups:
            group.trajectories.sort(key=lambda trajectory: trajectory.repetition_id)
        return groups

    def collect_grades(self) -> None:
        for trajectory, grade in self._grading:
            trajectory.grade = grade.result()

    def _play(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            self._playing[episode.name] = episode, episode.play()
            self._advance(episode.name, None)
        while self._playing:
            for name, outcome in self._calls.poll(wait=not self._generating):
                self._advance(name, outcome)
            for completion in self._engine.poll() if self._generating else ():
                self._advance(self._generating.pop(completion.id), completion)

    def _advance(self, name: str, result: Any) -> None:
        episode, play = self._playing[name]
        try:
            wanted = play.send(result)
        except StopIteration:
            self._finish(episode)
            return
        if isinstance(wanted, Request):
            self._engine.submit(wanted)
            self._generating[wanted.id] = name
        else:
            self._calls.start(name, wanted)

    def _finish(self, episode: Episode) -> None:
        del self._playing[episode.name]
        self._calls.end(episode.name, episode.close)
        trajectory = episode.trajectory()
        episode.group.trajectories.append(trajectory)
        if self._grader and episode.verdict is None and trajectory.num_turns:
            grade = self._grader.submit(episode.group.problem, trajectory.last_turn)
            self._grading.append((trajectory, grade))
