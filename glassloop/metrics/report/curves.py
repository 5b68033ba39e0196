"""Every key's values over the steps, packed to fit a page."""

from array import array
from base64 import b64encode
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

_BYTES = 16 / 3  # The size of one float32 in base64.
_KEY_BYTES = 300  # The room for a key's name, in all the places where the page repeats it.


def packed(values: Any, dtype: str) -> str:
    with np.errstate(over="ignore"):
        return b64encode(np.asarray(values).astype(dtype).tobytes()).decode()


class Curves:
    def __init__(self) -> None:
        # Steps and values alternate in one array per key, which takes far less memory than lists.
        self._points: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, step: int, row: Mapping[str, float]) -> None:
        for key, value in row.items():
            if key not in ("step", "format_version"):
                self._points[key].extend((step, value))

    @property
    def names(self) -> list[str]:
        return list(self._points)

    def series(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which a key has a finite value, and those values."""
        steps, values = np.array(self._points.get(key, [])).reshape(-1, 2).T
        return steps[np.isfinite(values)].astype(int), values[np.isfinite(values)]

    def rename(self, names: Mapping[str, str]) -> None:
        """A curve whose new name is taken is dropped, as a copy of the one that has the name."""
        for old, new in names.items():
            self._points.setdefault(new, self._points.pop(old))

    def pack(self, budget: int) -> dict[str, Any]:
        """In the result, `curves` maps a key to the index of its steps in `axes`, and its values.

        To fit `budget` bytes, several steps are averaged into one point, first in the splits only.
        """
        points = {key: np.frombuffer(found).reshape(-1, 2) for key, found in self._points.items()}
        steps = np.unique(np.concatenate([np.zeros(0), *(p[:, 0] for p in points.values())]))
        # Frequent keys share one axis, with gaps. Rare ones, such as validation's, keep their own.
        dense = {key for key, found in points.items() if 4 * len(found) > len(steps)}
        whole = {key for key in dense if key.count("/") < 2}
        # Validation's many minor keys may take half of the budget.
        minor = {key for key in points.keys() - dense if key.startswith("val-aux/")}
        merged = int(-(-sum(len(points[key]) for key in minor) * _BYTES // (budget / 2))) or 1
        points |= {key: _merged(points[key], merged) for key in minor if merged > 1}
        rest = sum(2 * len(points[key]) for key in points.keys() - dense)
        room = max((budget - _KEY_BYTES * len(points)) / _BYTES - rest, budget / _BYTES / 4)
        wide = int(-(-len(whole) * len(steps) // (room / 2))) or 1
        left = room - len(whole) * len(steps) / wide
        narrow = max(wide, int(-(-len(dense - whole) * len(steps) // left)))

        axes: dict[str, int] = {}
        curves = {}
        for key, found in points.items():
            at, values = found.T
            if key in dense:
                size = wide if key in whole else narrow
                bucket, count = np.searchsorted(steps, at) // size, -(-len(steps) // size)
                with np.errstate(invalid="ignore"):
                    values = np.bincount(bucket, values, count) / np.bincount(bucket, None, count)
                at = steps[::size]
            curves[key] = axes.setdefault(packed(at, "<f4"), len(axes)), packed(values, "<f4")
        note = ""
        if narrow > 1:
            note = f"To fit the page, a split's point is the mean of {narrow} steps"
            note += f", and any other the mean of {wide}." if wide > 1 else "."
        if merged > 1:
            note += f" A point of a val-aux key is the mean of {merged} validations."
        return {"axes": list(axes), "curves": curves, "thinned": note.strip()}


def _merged(points: np.ndarray, size: int) -> np.ndarray:
    """The mean of every `size` points, at the first one's step."""
    bucket = np.arange(len(points)) // size
    means = np.bincount(bucket, points[:, 1]) / np.bincount(bucket)
    return np.column_stack([points[::size, 0], means])
