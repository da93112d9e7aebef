"""Tells from the tile that is being read which tiles will follow it."""

import os
from collections import deque
from itertools import pairwise

import numpy as np

from mmext.core.memory_file import MemoryFile

_SCALE = 1 << 20  # A share is stored as a whole number of these.
_LARGEST_BATCH = 64


class Foresight:
    """A rank's sampler states its order, and the rank and its workers each find their place in it.

    A read is a sign of a place only if the draw before that was read lately too, and it takes two
    signs in a row to believe one. So a resume is followed from its third tile, and the tiles that
    Mosaic picks at random are not.

    Args:
        world_size: Without a stated order, tiles are expected 1 or this many apart, as in validation.
    """

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        # Its length, its share, the draws, the draws sorted, and the place of each of those.
        self._file = MemoryFile.create('mmext-order')
        os.ftruncate(self._file.fd, 16)
        self._lately: deque[int] = deque(maxlen=8)
        self._place = 0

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
            return self._in_order(index, most, workers) or self._in_steps(index, most, workers)
        finally:
            self._lately.append(index)

    def _in_order(self, index: int, most: int, workers: int) -> list[int]:
        gaps = {1, workers}  # In batches of one, a worker reads every `workers`-th draw.
        length, share = np.frombuffer(os.pread(self._file.fd, 16, 0), np.int64).tolist()
        numbers = np.frombuffer(self._file.view(), np.int64)[2 : 2 + 3 * length]
        draws, ranked, places = numbers.reshape(3, length)
        most = -(-most * share // _SCALE)
        for place in places[slice(*ranked.searchsorted([index, index + 1]))].tolist():
            earlier = [n for gap in gaps for n in draws[place - gap :][:1].tolist()]
            if place < workers or any(draw in self._lately for draw in earlier):
                last, self._place = self._place, place
                if place < workers or 0 < place - last <= workers * _LARGEST_BATCH:
                    return draws[place + 1 :][:most].tolist()
        return []

    def _in_steps(self, index: int, most: int, workers: int) -> list[int]:
        """A worker's indices rise by one step within a batch, and by many from batch to batch."""
        rises = [after - before for before, after in pairwise([*self._lately, index])]
        step = 1 if any(rise % self._world_size for rise in rises) else self._world_size
        largest = step * (1 + (workers - 1) * _LARGEST_BATCH)
        if len(rises) < 2 or not all(0 < rise <= largest for rise in rises):
            return []
        return list(range(index + step, index + step * (most + 1), step))
