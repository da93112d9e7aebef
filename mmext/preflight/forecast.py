"""From a step's memory at small sizes to its peak at any size.

The peak itself is no straight line: small inputs peak in the optimizer or the RoI head, and large
ones in the backbone. Each stage of the step does grow in a straight line, so each is fitted alone.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SMALL, MEDIUM, LARGE = (384, 384), (448, 448), (512, 512)


class Load(NamedTuple):
    """The size of a batch, of each image once padded, and of that image before any resizing."""

    batch: int
    shape: tuple[int, int]
    original: tuple[int, int]


class Forecast:
    """Measures ``probes`` at construction. Calling it gives the peak bytes for a load.

    Args:
        measure: Runs a step on a load, and returns the bytes of each stage.
        attention: Memory also grows with the square of the pixels.
        pastes_masks: Memory also grows with the original image.
    """

    def __init__(
        self,
        measure: Callable[[Load], dict[str, int]],
        target: Load,
        attention: bool = False,
        pastes_masks: bool = False,
        least_batch: int = 1,
    ) -> None:
        # An image that is small anyway is run as it is, as models of a fixed input size need.
        scaled = np.prod(target.shape) > np.prod(LARGE)
        shapes = (SMALL, LARGE) if scaled else (target.shape,)
        probes = [
            Load(batch, shape, shape)
            for shape in shapes
            for batch in (least_batch, least_batch + 1)
        ]
        if attention and scaled:
            probes.append(Load(least_batch, MEDIUM, MEDIUM))
        if pastes_masks:
            probes.append(Load(least_batch, shapes[0], (2 * shapes[0][0], 2 * shapes[0][1])))
        self._used = np.array([True, True, scaled, scaled, attention and scaled, pastes_masks])

        measured = [measure(probe) for probe in probes]
        stages = [stage for stage in measured[0] if all(stage in peaks for peaks in measured)]
        table = np.array([[peaks[stage] for stage in stages] for peaks in measured], float)
        self._weights = np.linalg.solve([self._terms(probe) for probe in probes], table)

    def _terms(self, load: Load) -> np.ndarray:
        batch, pixels, original = (
            load.batch,
            np.prod(load.shape) / 1e6,
            np.prod(load.original) / 1e6,
        )
        terms = (1, batch, pixels, batch * pixels, batch * pixels**2, batch * original)
        return np.array(terms)[self._used]

    def __call__(self, load: Load) -> int:
        return round(float((self._terms(load) @ self._weights).max()))


def largest(fits: Callable[[int], bool], most: int) -> int:
    """The largest number from 1 to ``most`` that fits, or 0."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not fits(number))
