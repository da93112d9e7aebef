"""Tells from the tile that is being read which tiles will follow it."""

import os
from collections import deque

import numpy as np

from mmext.core.memory_file import MemoryFile

_SCALE = 1 << 20  # A share is stored as a whole number of these.


class Foresight:
    """A rank's sampler states its order, and the rank and its workers each find their place in it.

    A read is believed to be at a place only if the draw before that was read lately too. So a
    resume is followed from its second tile, and the tiles that Mosaic picks at random are not.

    Args:
        world_size: Without a stated order, tiles are expected 1 or this many apart, as in validation.
    """

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        # Its length, its share, the draws, the draws sorted, and the place of each of those.
        self._file = MemoryFile.create('mmext-order')
        os.ftruncate(self._file.fd, 16)
        self._lately: deque[int] = deque(maxlen=8)

    def __reduce__(self) -> tuple:
        """A worker follows its rank's order, and any other copy starts without one."""
        return Foresight, (self._world_size,), vars(self) if MemoryFile.can_be_sent() else None

    def expect(self, draws: np.ndarray, share: float) -> None:
        """``share`` is the part that these are of all the rank's draws."""
        places = np.argsort(draws, kind='stable')
        # A worker that reads while this is written at worst fetches some tiles in vain.
        self._file.write(
            np.concatenate([draws, draws[places], places], dtype=np.int64).tobytes(), 16
        )
        self._file.write(np.array([len(draws), share * _SCALE], np.int64).tobytes(), 0)

    def following(self, index: int, most: int, workers: int) -> list[int]:
        """Up to ``most`` indices, which may lie outside the dataset."""
        try:
            # In batches of one, each worker reads every `workers`-th draw.
            gaps = {1, workers}
            return self._in_order(index, most, gaps) or self._in_steps(index, most, gaps)
        finally:
            self._lately.append(index)

    def _in_order(self, index: int, most: int, gaps: set[int]) -> list[int]:
        length, share = np.frombuffer(os.pread(self._file.fd, 16, 0), np.int64).tolist()
        numbers = np.frombuffer(self._file.view(), np.int64)[2 : 2 + 3 * length]
        draws, ranked, places = numbers.reshape(3, length)
        most = -(-most * share // _SCALE)
        for place in places[slice(*ranked.searchsorted([index, index + 1]))].tolist():
            earlier = [n for gap in gaps for n in draws[place - gap :][:1].tolist()]
            if place < max(gaps) or any(draw in self._lately for draw in earlier):
                return draws[place + 1 :][:most].tolist()
        return []

    def _in_steps(self, index: int, most: int, gaps: set[int]) -> list[int]:
        for step in (1, self._world_size):
            # Two steps, since in a small dataset one often comes about by chance.
            if any(
                {index - gap * step, index - 2 * gap * step} <= set(self._lately) for gap in gaps
            ):
                return list(range(index + step, index + step * (most + 1), step))
        return []
