"""Best, worst and majority of k draws with replacement from a prompt's n samples, and pass@k.

Each is exact: the limit of the bootstrap that verl runs.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache, lru_cache

import numpy as np

_quadrature = cache(np.polynomial.legendre.leggauss)


def moments(values: np.ndarray, chances: np.ndarray) -> tuple[float, float]:
    """The mean and the standard deviation of a value that is picked with these chances."""
    mean = float((chances * values).sum())
    return mean, math.sqrt((chances * (values - mean) ** 2).sum())


def best_chances(n: int, k: int) -> np.ndarray:
    """The chance that each of n ascending values is the best of k. Reversed, the worst."""
    return np.diff((np.arange(n + 1) / n) ** k)


def pass_at(n: int, correct: int, k: int) -> float:
    """The chance that k of the n samples, drawn without replacement, hold a correct one."""
    return 1 - math.comb(n - correct, k) / math.comb(n, k)


def majority_chances(answers: Sequence[Hashable], k: int) -> np.ndarray:
    """The chance that each sample is the majority vote of k draws. Ties are broken evenly."""
    counts = Counter(answers)
    wins = _win_chances(tuple(sorted(counts.values())), k)
    return np.array([wins[counts[answer]] / counts[answer] for answer in answers])


@lru_cache(maxsize=65536)
def _win_chances(counts: tuple[int, ...], k: int) -> dict[int, float]:
    """For each count, the chance that one answer with that count wins.

    Let each answer's votes be Poisson with mean k p; given that they sum to k, they are the
    multinomial. An answer wins with c votes if every rival has fewer, or ties. With t ties its
    share is 1 / (1 + t), the integral of y^t over [0, 1]. So the chance is the coefficient of x^k
    in the integral of: P(c) x^c times, for each rival, sum_{j<c} P(j) x^j + y P(c) x^c.
    """
    sizes, repeats = np.unique(counts, return_counts=True)
    votes = np.arange(k + 1)
    log_factorial = np.cumsum(np.log(np.maximum(votes, 1)))
    rates = k * sizes[:, None] / sum(counts)
    poisson = np.exp(votes * np.log(rates) - rates - log_factorial)
    # The coefficient is read off at roots of unity, enough of them that the degrees which
    # wrap around have a Poisson weight under 1e-15.
    points = k + 10 * math.isqrt(k) + 30
    x = np.exp(2j * np.pi * np.arange(points) / points)
    terms = poisson[:, :, None] * x ** votes[:, None]  # [size, votes, point]
    fewer = terms.cumsum(axis=1) - terms

    wins = np.zeros(len(sizes))
    for c in range(math.ceil(k / len(counts)), k + 1):
        nodes, weights = _quadrature(min(len(counts), k // c) // 2 + 1)  # exact for this many ties
        rival = fewer[:, c, None] + (nodes[:, None] + 1) / 2 * terms[:, c, None]  # [size, y, point]
        common = np.prod(rival ** (repeats - 1)[:, None, None], axis=0)
        for own in range(len(sizes)):
            product = common * np.delete(rival, own, axis=0).prod(axis=0) * terms[own, c] / x**k
            wins[own] += (weights / 2 * product.mean(axis=1).real).sum()
    wins = wins.clip(min=0) / math.exp(k * math.log(k) - k - log_factorial[k])
    return dict(zip(sizes.tolist(), wins.tolist(), strict=True))
