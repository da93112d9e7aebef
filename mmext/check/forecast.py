"""From a step's memory at small sizes to its peak at any size.

The peak itself is no straight line: small inputs peak in the optimizer or the RoI head, and large
ones in the backbone. Each stage of the step does grow in a straight line, so each is fitted alone.
"""

import math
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


def is_small(shape: tuple[int, int]) -> bool:
    return math.prod(shape) <= math.prod(LARGE)


def _probe_shapes(target: tuple[int, int]) -> list[tuple[int, int]]:
    """Up to three, from the smallest. A target that is small anyway is the last of them."""
    if not is_small(target):
        return [SMALL, MEDIUM, LARGE]
    height, width = target
    # Multiples of 32, which no preprocessor is likely to pad.
    smaller = [(height * part // 128 * 32, width * part // 128 * 32) for part in (2, 3)]
    return list(dict.fromkeys([*filter(min, smaller), target]))


class Forecast:
    """Measures ``probes`` at construction. Calling it gives the peak bytes for a load.

    Args:
        measure: Runs a step on a load, and returns the bytes of each stage.
        attention: Memory also grows with the square of the pixels.
        pastes_masks: Memory also grows with the original image.
        least_batch: The smallest batch that the model can train on.
        fixed_size: The model takes images only of the target's size.
    """

    def __init__(
        self,
        measure: Callable[[Load], dict[str, int]],
        target: Load,
        attention: bool = False,
        pastes_masks: bool = False,
        least_batch: int = 1,
        fixed_size: bool = False,
    ) -> None:
        shapes = [target.shape] if fixed_size else _probe_shapes(target.shape)
        squared = attention and len(shapes) == 3
        self.follows_size = scaled = len(shapes) > 1
        probes = [
            Load(batch, shape, shape)
            for shape in dict.fromkeys((shapes[0], shapes[-1]))
            for batch in (least_batch, 2 * least_batch)
        ]
        if squared:
            probes.append(Load(least_batch, shapes[1], shapes[1]))
        if pastes_masks:
            probes.append(Load(least_batch, shapes[0], (2 * shapes[0][0], 2 * shapes[0][1])))
        self._used = np.array([True, True, scaled, scaled, squared, pastes_masks])

        measured = [measure(probe) for probe in probes]
        stages = [stage for stage in measured[0] if all(stage in peaks for peaks in measured)]
        table = np.array([[peaks[stage] for stage in stages] for peaks in measured], float)
        self._weights = np.linalg.solve([self._terms(probe) for probe in probes], table)

    def _terms(self, load: Load) -> np.ndarray:
        batch = load.batch
        pixels, original = np.prod(load.shape) / 1e6, np.prod(load.original) / 1e6
        terms = (1, batch, pixels, batch * pixels, batch * pixels**2, batch * original)
        return np.array(terms)[self._used]

    def __call__(self, load: Load) -> int:
        return round(float((self._terms(load) @ self._weights).max()))


def largest(fits: Callable[[int], bool], most: int) -> int:
    """The largest number from 1 to ``most`` that fits, or 0."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not fits(number))
