"""The order in which training takes its rows."""

import numpy as np


class DataOrder:
    """An endless stream of row indices, the same on every rank."""

    def __init__(self, size: int, shuffle: bool, seed: int) -> None:
        self.position = 0
        self.returned: list[int] = []  # rows that were open at the checkpoint; they come first
        self._size = size
        self._shuffle = shuffle
        self._seed = seed
        self._order = (-1, np.arange(size))

    @property
    def epoch(self) -> int:
        """The epoch of the last row taken, from 0."""
        return max(self.position - 1, 0) // self._size

    def take(self, count: int) -> list[int]:
        """The next rows. A batch runs on into the next epoch, so that no row is left over."""
        count = max(count, 0)
        rows, self.returned = self.returned[:count], self.returned[count:]
        count -= len(rows)
        for position in range(self.position, self.position + count):
            epoch, offset = divmod(position, self._size)
            if self._shuffle and self._order[0] != epoch:
                rng = np.random.default_rng([self._seed, epoch])
                self._order = epoch, rng.permutation(self._size)
            rows.append(int(self._order[1][offset]))
        self.position += count
        return rows
