"""Blends overlapping tiles into a map of classes, for ``predict`` and for the metric.

A tile's say in a pixel grows with the distance from its edges, where it has seen the least. All
sums are of integers, so the map does not depend on the order of the tiles.
"""

import struct
import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from mmext.geo.io.grid import Window
from mmext.geo.labels.class_values import NO_CLASS

_HEADER = struct.Struct('<5q')  # The window, and the number of classes.
_POINTS = 32  # For a sure class. Finer steps would mostly store noise, which does not compress.
_FULL_SAY = 256  # Pixels from the edge. With this, 2,000 tiles can overlap before a sum overflows.

Slices = tuple[slice, slice]


class Votes(NamedTuple):
    """What one tile says of each of its pixels."""

    window: Window
    classes: np.ndarray  # Those that get any vote, rising.
    shares: np.ndarray  # An H x W plane for each, in points. All are 0 where there is no image.

    @classmethod
    def of(
        cls,
        probabilities: torch.Tensor,
        window: Window,
        valid: np.ndarray | None = None,
        alone: np.ndarray | None = None,
    ) -> 'Votes':
        """``probabilities`` is C x H x W, on any device.

        Args:
            valid: The pixels that are not nodata, if not all are.
            alone: Pixels that no other tile shows. Only their best class is kept, to save space.
        """
        top = probabilities.amax(dim=0)
        if not top.isfinite().all():
            raise ValueError(
                f'the model gives scores that are not finite for the tile at {window[:2]}: check '
                'that its training has not diverged, and that the nodata of the scenes is tagged'
            )
        # The best class gets the last point, so that it still wins after rounding.
        is_best = probabilities == top
        shares = ((probabilities * (_POINTS - 1)).round_().to(torch.uint8) + is_best).cpu().numpy()
        if alone is not None:
            np.copyto(shares, is_best.cpu().numpy().view(np.uint8) * np.uint8(_POINTS), where=alone)
        if valid is not None:
            shares *= valid
        classes = np.flatnonzero(shares.any(axis=(1, 2)))
        return cls(window, classes.astype(np.uint8), shares[classes])

    def to_bytes(self) -> bytes:
        header = _HEADER.pack(*self.window, len(self.classes)) + self.classes.tobytes()
        return header + zlib.compress(np.ascontiguousarray(self.shares).data, 1)

    @classmethod
    def from_bytes(cls, stored: bytes) -> 'Votes':
        col, row, width, height, count = _HEADER.unpack_from(stored)
        classes = np.frombuffer(stored, np.uint8, count, _HEADER.size)
        shares = np.frombuffer(zlib.decompress(stored[_HEADER.size + count :]), np.uint8)
        return cls((col, row, width, height), classes, shares.reshape(count, height, width))


def class_probabilities(logits: torch.Tensor, predicted: torch.Tensor) -> torch.Tensor:
    """C x H x W, from the data of a sample's ``seg_logits`` and ``pred_sem_seg``.

    The predicted class is always the likeliest: a threshold or test-time augmentation may have
    chosen another than the logits.
    """
    # A single channel has been through a sigmoid.
    shares = logits.float().softmax(dim=0) if len(logits) > 1 else torch.cat([1 - logits, logits])
    return shares.scatter_(0, predicted.long(), shares.amax(dim=0, keepdim=True) + 1e-3)


def common_part(one: Window, other: Window) -> tuple[Slices, Slices]:
    """The rows and columns that two windows share, counted within each. They may be empty."""
    left, top = max(one[0], other[0]), max(one[1], other[1])
    right = max(left, min(one[0] + one[2], other[0] + other[2]))
    bottom = max(top, min(one[1] + one[3], other[1] + other[3]))

    def within(col: int, row: int) -> Slices:
        return slice(top - row, bottom - row), slice(left - col, right - col)

    return within(*one[:2]), within(*other[:2])


@lru_cache(maxsize=8)
def _weights(width: int, height: int) -> np.ndarray:
    rising = (np.arange(1, side + 1, dtype=np.uint32) for side in (height, width))
    return np.outer(*(np.minimum(ramp, ramp[::-1]).clip(max=_FULL_SAY) for ramp in rising))


def blend(tiles: Iterable[Votes], area: Window) -> np.ndarray:
    """The class of each pixel of ``area``, or ``NO_CLASS``. Give all tiles that reach into it."""
    shape, sums = (area[3], area[2]), dict[int, np.ndarray]()
    for window, classes, shares in tiles:
        in_tile, in_area = common_part(window, area)
        weights = _weights(*window[2:])[in_tile]
        for label, plane in zip(classes.tolist(), shares, strict=True):
            if label not in sums:
                sums[label] = np.zeros(shape, np.uint32)
            sums[label][in_area] += plane[in_tile] * weights

    best, most = np.full(shape, NO_CLASS, np.uint8), np.zeros(shape, np.uint32)
    for label in sorted(sums):
        np.copyto(best, label, 'unsafe', where=sums[label] > most)
        np.maximum(most, sums[label], out=most)
    return best
