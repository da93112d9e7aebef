"""Tells steady growth from warm-up and from a sawtooth, in bounded memory."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_KEPT = 32


class Growth(NamedTuple):
    amount: float
    span: float


class Trend:
    """Keeps the latest points, and an even sample of all of them."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float]] = deque(maxlen=_KEPT)
        self._whole: list[tuple[float, float]] = []
        self._seen, self._stride = 0, 1

    def add(self, when: float, value: float) -> None:
        self._recent.append((when, value))
        if self._seen % self._stride == 0:
            self._whole.append((when, value))
            if len(self._whole) == 2 * _KEPT:
                self._whole, self._stride = self._whole[::2], 2 * self._stride
        self._seen += 1

    def growth(self, least: float) -> Growth | None:
        """Growth of ``least`` or more that has kept up its pace."""
        return _steady(self._whole, least) or _steady(list(self._recent), least)


def _steady(points: Sequence[tuple[float, float]], least: float) -> Growth | None:
    if len(points) < 10:
        return None
    # Compare the lowest point of each fifth, which spikes do not move. The first fifth is warm-up.
    cuts = np.linspace(0, len(points), 6).astype(int)[1:]
    floors = [min(points[start:end], key=lambda point: point[1]) for start, end in pairwise(cuts)]
    rises = [after[1] - before[1] for before, after in pairwise(floors)]
    if sum(rises) < least or min(rises) < sum(rises) / 8:
        return None
    return Growth(sum(rises), floors[-1][0] - floors[0][0])
