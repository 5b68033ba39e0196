"""Finds the columns that look like part of the question but do not reach the prompt."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from glassloop.rollout.data import options
from glassloop.rollout.data.columns import DataRow, from_cell, is_blank
from glassloop.rollout.data.messages import text_of
from glassloop.rollout.data.question import BEFORE, TESTS, revealing_test, shows
from glassloop.trajectory import Problem

MEDIA = {"image", "img", "picture", "figure", "diagram", "audio", "video"}
# A column is judged by the words of its name. With none of these, it is judged by its text.
ASKING = {
    *BEFORE, *MEDIA, "question", "problem", "instruction", "input", "document", "table", "schema",
    "premise", "hypothesis", "sentence", "starter", "signature", "option", "choice", "ending",
    "candidate", "distractor", "incorrect", "function", "history",
}  # fmt: skip
NOT_ASKING = {
    "answer", "solution", "response", "output", "completion", "generation", "explanation", "exp",
    "rationale", "reasoning", "cot", "thinking", "step", "equation", "formula", "truth", "gold",
    "target", "label", "reward", "rubric", "feedback", "correct", "test", "teacher", "privileged",
    "id", "idx", "index", "type", "name", "title", "source", "url", "file", "tag", "topic", "count",
    "length", "license", "kwarg", "meta", "metadata", "info", "other", "system", "role",
}  # fmt: skip
PROSE = re.compile(r"(?:\S+\s+){4}\S|[\u3040-\u9fff]{10}")  # five words, or as much in Chinese


def words_of(column: str) -> set[str]:
    """The lower-case words of a name such as `imageURL_2`, in the singular."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(column))
    return {word.lower().removesuffix("s") for word in words} | {str(column).lower()}


def left_out(problem: Problem, used: Iterable[str]) -> Iterator[str]:
    """The columns of the problem's row that its prompt may need. The `used` ones are skipped."""
    row, shown = problem.row, text_of(problem.messages)
    found, holders = options.find_options(row)
    if found and not options.shows_options(shown, found):
        yield from holders
    skipped = {name.lower() for name in (*used, *holders)}
    if any("test" in words_of(name) for name in row):
        skipped.add("code")  # beside tests, it is the solution
    series = [key for keys in options.option_series(tuple(row)).values() for key in keys]
    for name, cell in _cells(row, skipped):
        words = {"option"} if name in series else words_of(name.rpartition(".")[2])
        if revealing_test(cell, shown) if name in TESTS else _is_missed(words, cell, shown):
            yield name


def _is_missed(words: set[str], cell: Any, shown: str) -> bool:
    if words & MEDIA:
        return bool(cell)
    if words & NOT_ASKING and "incorrect" not in words:
        return False
    texts = (text for text in _texts(cell) if words & ASKING or PROSE.search(text[:500]))
    # A text whose first words are in the prompt is another version of the prompt.
    return any(not shows(shown, text[:40]) for text in texts)


def _cells(row: DataRow, skipped: set[str]) -> Iterator[tuple[str, Any]]:
    """Each cell with its name. Metadata is about the row, so only its telling fields count."""
    for name, cell in row.items():
        if is_blank(cell) or str(name).lower() in skipped:
            continue
        if words_of(name) & {"metadata", "info"} and isinstance(inner := from_cell(cell), dict):
            for field, value in inner.items():
                if words_of(field) & ASKING and f"{name}.{field}".lower() not in skipped:
                    yield f"{name}.{field}", value
        else:
            yield str(name), cell


def _texts(cell: Any) -> Iterator[str]:
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, dict):
        yield from _texts([value for key, value in cell.items() if not words_of(key) & NOT_ASKING])
    elif isinstance(cell, list):
        for item in cell[:20]:
            yield from [str(item)] if isinstance(item, int | float) else _texts(item)
