"""A curriculum that passes over the rows whose groups keep giving no gradient.

glassloop train quickstart data.curriculum=examples/curriculum.py:skip_solved
"""

from itertools import takewhile


def skip_solved(row: dict, history: list[list[float]]) -> float:
    """The chance falls with each successive group whose scores were all equal, but never to 0."""
    flat = len(list(takewhile(lambda scores: len(set(scores)) == 1, reversed(history))))
    return max(0.25**flat, 0.05)
