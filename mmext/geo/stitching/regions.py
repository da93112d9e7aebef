"""Turns a map of classes into polygons, block by block, each whole across the blocks.

A region is a set of pixels of one class that are joined by their sides. Only regions that reach the
edge of a block are held, and only until a row of blocks adds nothing to them.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from rasterio import Affine, features
from scipy.cluster.hierarchy import DisjointSet

from .tile_votes import Block

# In pixels. A longer edge would cut across its neighbours once it is in another CRS.
_LONGEST_EDGE = 256


class Regions(NamedTuple):
    shapes: np.ndarray  # Valid polygons, in the map's pixels.
    labels: np.ndarray


class _Edge(NamedTuple):
    """The pixels along one side of a block."""

    classes: np.ndarray
    parts: np.ndarray  # The number of each one's polygon, or 0 if its class is not wanted.


def regions(blocks: Iterable[Block], wanted: Sequence[int]) -> Iterator[Regions]:
    """``blocks`` come row by row. Those without any class may be left out."""
    held: dict[int, tuple[shapely.Geometry, int]] = {}  # By number, each part and its class.
    joined, count = DisjointSet(), 0
    bottoms: dict[tuple[int, int], _Edge] = {}  # By the corner of the block that would lie below.
    for _, row_of_blocks in groupby(blocks, lambda block: block[0][1]):
        above, bottoms, rights = bottoms, {}, dict[tuple[int, int], _Edge]()
        for (col, row, width, height), classes in row_of_blocks:
            numbers, shapes, labels = _outlined(classes, wanted, col, row)
            sides = np.s_[0], np.s_[:, 0], np.s_[-1], np.s_[:, -1]
            top, left, bottom, right = edges = [
                _Edge(classes[at].copy(), (numbers[at].astype(int) + count) * (numbers[at] > 0))
                for at in sides
            ]
            is_inner = np.ones(len(shapes), bool)
            for part in np.setdiff1d(np.hstack([edge.parts for edge in edges]), 0).tolist():
                is_inner[own := part - count - 1] = False
                held[part] = shapes[own], labels[own]
                joined.add(part)
            for ours, theirs in ((top, above.get((col, row))), (left, rights.get((col, row)))):
                for pair in _touching(ours, theirs) if theirs else ():
                    joined.merge(*pair)
            bottoms[col, row + height], rights = bottom, {(col + width, row): right}
            count += len(shapes)
            if is_inner.any():
                yield _finished(shapes[is_inner], labels[is_inner])
        growing = np.setdiff1d(np.hstack([edge.parts for edge in bottoms.values()]), 0)
        joined = yield from _settled(held, joined, growing.tolist())
    yield from _settled(held, joined, [])


def _outlined(
    classes: np.ndarray, wanted: Sequence[int], col: int, row: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pixel's region, counted from 1, and each region's polygon and class."""
    numbers, labels = np.zeros(classes.shape, np.int32), list[int]()
    for label in np.intersect1d(np.flatnonzero(np.bincount(classes.ravel())), wanted).tolist():
        is_own = classes == label
        count, own = cv2.connectedComponents(is_own.view(np.uint8), connectivity=4)
        np.add(own, len(labels), out=numbers, where=is_own)
        labels += [label] * (count - 1)
    shapes, place = np.full(len(labels), None), Affine.translation(col, row)
    for shape, number in features.shapes(numbers, numbers > 0, transform=place) if labels else ():
        shell, *holes = shape['coordinates']
        shapes[int(number) - 1] = shapely.Polygon(shell, holes)
    # GDAL may lead one ring twice through a corner.
    is_invalid = ~shapely.is_valid(shapes)
    shapes[is_invalid] = shapely.buffer(shapely.make_valid(shapes[is_invalid]), 0)
    return numbers, shapes, np.array(labels, int)


def _touching(one: _Edge, other: _Edge) -> list[list[int]]:
    is_one_region = (one.classes == other.classes) & (one.parts > 0)
    return np.unique(np.column_stack([one.parts, other.parts])[is_one_region], axis=0).tolist()


def _settled(
    held: dict[int, tuple[shapely.Geometry, int]], joined: DisjointSet, growing: list[int]
) -> Generator[Regions, None, DisjointSet]:
    """Takes the regions without a ``growing`` part out of ``held``. Returns how the rest join."""
    members, rest = defaultdict(list), DisjointSet()
    for part in held:
        members[joined[part]].append(part)
    for first, *others in map(members.pop, {joined[part] for part in growing}):
        rest.add(first)
        for part in others:
            rest.add(part)
            rest.merge(first, part)
    if members:
        labels = np.array([held[parts[0]][1] for parts in members.values()])
        shapes = [shapely.union_all([held.pop(p)[0] for p in parts]) for parts in members.values()]
        yield _finished(np.array(shapes, object), labels)
    return rest


def _finished(shapes: np.ndarray, labels: np.ndarray) -> Regions:
    is_long = shapely.length(shapes) > 2 * _LONGEST_EDGE
    shapes[is_long] = shapely.segmentize(shapes[is_long], _LONGEST_EDGE)
    return Regions(shapes, labels)
