"""Prompts over time: which were never solved, which were learnt, and which were lost again."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from glassloop.errors import UserError
from glassloop.metrics import trajectories
from glassloop.text import printable, shortened

# A prompt is solved at a step if at least one of its samples there is correct.
TRENDS = {
    "never solved": "No sample was correct at any step.",
    "newly solved": "No sample was correct at its first step, and some were at its last.",
    "regressed": "Some sample was correct at an earlier step, and none at its last.",
    "solved from the start": "Some sample was correct at its first step and at its last.",
}
MOST_VISITS = 24  # the steps drawn for one prompt
MOST_TEXT_FILES = 24  # The prompts' texts are slow to read, so they come from this many steps.
FOLLOWED = 3  # The page tries to hold the responses of this many prompts from the top of a list.


class Prompt(NamedTuple):
    source: str
    instance_id: str
    category: str | None


class Visit(NamedTuple):
    """A prompt's samples at one step."""

    step: int
    correct: int
    judged: int


def trend_of(visits: list[Visit]) -> str:
    if visits[-1].correct:
        return "solved from the start" if visits[0].correct else "newly solved"
    return "regressed" if any(visit.correct for visit in visits) else "never solved"


def prompts_over_time(
    folder: Path, held_out: bool, logged: Collection[int], most: int
) -> tuple[dict[str, Any], dict[int, set[str]]]:
    """Each trend's count and its `most` clearest prompts; and, by step, the ids worth showing.

    `logged` has the steps that the run made, whether or not their trajectories are still there.
    """
    saved = trajectories.saved_steps(folder, held_out)
    history, read = _history(folder, held_out, saved)
    ranked: dict[str, list[tuple[float, Prompt]]] = {trend: [] for trend in TRENDS}
    for prompt, numbers in history.items():
        trend = trend_of(visits := _visits(numbers))
        ranked[trend].append((_clarity(trend, visits), prompt))
    listed = {
        trend: {p: _visits(history[p]) for _, p in sorted(found, key=lambda f: -f[0])[:most]}
        for trend, found in ranked.items()
    }
    texts = _texts(folder, held_out, listed.values())
    followed = defaultdict(set)
    for trend in list(TRENDS)[:3]:
        for prompt, visits in list(listed[trend].items())[:FOLLOWED]:
            solved = [visit for visit in visits if visit.correct]
            for visit in (solved[-1] if trend == "regressed" else visits[0], visits[-1]):
                followed[visit.step].add(prompt.instance_id)
    trends = {
        trend: {
            "count": len(ranked[trend]),
            "prompts": [_shown(p, visits, texts.get(p, "")) for p, visits in listed[trend].items()],
        }
        for trend in TRENDS
    }
    once = sum(len(numbers) == len(Visit._fields) for numbers in history.values())
    note = " ".join(_notes(held_out, len(history), once, read, len({*logged, *saved})))
    return {"trends": trends, "count": len(history), "once": once, "note": note}, followed


def _history(folder: Path, held_out: bool, steps: list[int]) -> tuple[dict[Prompt, array], int]:
    """Each prompt's visits, and the number of steps that could be read.

    The visits' numbers lie in one flat array per prompt, since a long run has millions of them.
    """
    history: defaultdict[Prompt, array] = defaultdict(lambda: array("i"))
    read = 0
    for step in steps:
        with suppress(UserError):
            columns = [*Prompt._fields, "correct", "segment"]
            table = trajectories.read_table(folder, step, held_out, columns)
            episodes = table.filter(table["segment"].to_numpy() == 0)
            grouped = episodes.group_by(Prompt._fields, use_threads=False)
            for row in grouped.aggregate([("correct", "sum"), ("correct", "count")]).to_pylist():
                if judged := row["correct_count"]:
                    history[_prompt_of(row)].extend(Visit(step, row["correct_sum"], judged))
            read += 1
    return history, read


def _prompt_of(row: dict[str, Any]) -> Prompt:
    return Prompt(row["source"], row["instance_id"], row["category"])


def _visits(numbers: array) -> list[Visit]:
    return list(map(Visit, numbers[::3], numbers[1::3], numbers[2::3]))


def _clarity(trend: str, visits: list[Visit]) -> float:
    """The number of samples that bear the trend out. Chance is likeliest where they are few."""
    correct = sum(visit.correct for visit in visits)
    return sum(visit.judged for visit in visits) if trend == "never solved" else correct


def _texts(
    folder: Path, held_out: bool, lists: Collection[dict[Prompt, list[Visit]]]
) -> dict[Prompt, str]:
    """The listed prompts' questions, starting from the top of every list."""
    places = [(n, p, visits) for found in lists for n, (p, visits) in enumerate(found.items())]
    wanted = {prompt: visits[-1].step for _, prompt, visits in sorted(places, key=lambda p: p[0])}
    texts: dict[Prompt, str] = {}
    steps: set[int] = set()
    for prompt, step in wanted.items():
        if prompt in texts or step in steps or len(steps) == MOST_TEXT_FILES:
            continue
        steps.add(step)
        with suppress(UserError), trajectories.open_step(folder, step, held_out) as reader:
            first: dict[Prompt, int] = {}
            for index, row in enumerate(reader.table(Prompt._fields).to_pylist()):
                if (own := _prompt_of(row)) in wanted and own not in texts:
                    first.setdefault(own, index)
            rows = reader.rows(["prompt", "messages"], first.values())
            texts |= zip(first, map(_question, rows), strict=True)
    return texts


def _question(row: dict[str, Any]) -> str:
    """The user's last message in the prompt, which spares the reader the chat template."""
    asked = [m["content"] for m in row["messages"] or [] if m["role"] == "user" and m["content"]]
    text = next((text for text in reversed(asked) if text in row["prompt"]), row["prompt"])
    return shortened(" ".join(text.split()), 200)


def _shown(prompt: Prompt, visits: list[Visit], text: str) -> dict[str, Any]:
    spread = np.linspace(0, len(visits) - 1, min(len(visits), MOST_VISITS)).round().astype(int)
    solved = [visit for visit in visits if visit.correct]
    drawn = sorted({*solved[-1:], *(visits[index] for index in spread)})
    names = {name: value and printable(value) for name, value in prompt._asdict().items()}
    return names | {"text": printable(text), "visits": drawn, "seen": len(visits)}


def _notes(held_out: bool, prompts: int, once: int, read: int, made: int) -> Iterator[str]:
    unit = "validation" if held_out else "step"
    steps = f"{made:,} {unit}{'s' * (made != 1)}"
    if read < made:
        yield f"Only {read:,} of {steps} have readable trajectories, and the counts cover those."
    else:
        yield f"The counts cover every judged sample of {steps}."
    if once:
        yield (
            f"{once:,} of {prompts:,} prompts were sampled at only one {unit}, so they cannot be "
            "newly solved or regressed."
        )
    if once < prompts:
        yield "With few samples per prompt, some changes are chance."
