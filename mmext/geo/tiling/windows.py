"""Where a scene's tiles lie, whatever their targets are, and how they fit the usable ground."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import shapely

from mmext.geo.io.geometry import polygonal
from mmext.geo.io.grid import Grid
from mmext.geo.io.scene import Scene

_TOUCH = 0.02  # In pixels. A tile that reaches this far into an area only touches it.
_LEAST_GAIN = 0.05  # A moved tile must add this share of its area to what other tiles cover.
_LEAST_SIDE = 32
_FEW_VERTICES, _REGION = 1000, 24  # The latter is in windows a side.


def tile_count(length: int, size: int, overlap: int) -> int:
    return 1 + max(0, -(-(length - size) // (size - overlap)))


def tile_starts(length: int, size: int, overlap: int) -> np.ndarray:
    """The last tile is shifted back to end at the edge."""
    starts = np.arange(tile_count(length, size, overlap)) * (size - overlap)
    return np.minimum(starts, max(0, length - size))


class Tiling(NamedTuple):
    """Tiles are numbered row by row."""

    cols: np.ndarray  # Where each column of tiles starts.
    rows: np.ndarray
    width: int
    height: int

    @classmethod
    def of(cls, grid: Grid, size: int, overlap: int) -> 'Tiling':
        cols, rows = tile_starts(grid.width, size, overlap), tile_starts(grid.height, size, overlap)
        return cls(cols, rows, min(size, grid.width), min(size, grid.height))

    def windows(self, tiles: np.ndarray | None = None) -> np.ndarray:
        """The column, row, width and height of each of ``tiles``, by default of all tiles."""
        cols, rows, width, height = self
        tiles = np.arange(len(rows) * len(cols), dtype=np.int32) if tiles is None else tiles
        windows = np.empty((len(tiles), 4), np.int32)
        windows[:, 0], windows[:, 1] = cols[tiles % len(cols)], rows[tiles // len(cols)]
        windows[:, 2:] = width, height
        return windows

    def on(self, scene: Scene) -> np.ndarray:
        """The numbers of the tiles that a dataset has of a scene: none lies wholly in a gap."""
        if not scene.pieces:
            return np.arange(len(self.rows) * len(self.cols), dtype=np.int32)
        return np.unique(self.meeting(scene.pieces.frames)[0])

    def sole_part(self, tile: int) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of what no other tile shows. That may be nothing."""
        row, col = divmod(tile, len(self.cols))
        left = self.cols[col - 1] + self.width if col else 0
        top = self.rows[row - 1] + self.height if row else 0
        right = self.cols[col + 1] if col + 1 < len(self.cols) else self.cols[col] + self.width
        bottom = self.rows[row + 1] if row + 1 < len(self.rows) else self.rows[row] + self.height
        return left, top, right, bottom

    def reach(self, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The first column and row of the tiles that each rectangle meets, and how many of each."""
        cols, rows, width, height = self
        x0, y0, x1, y1 = bounds.T
        first_col = np.searchsorted(cols + width, x0, 'right')
        first_row = np.searchsorted(rows + height, y0, 'right')
        across, down = np.searchsorted(cols, x1) - first_col, np.searchsorted(rows, y1) - first_row
        return first_col, first_row, across, down

    def meeting(self, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tile and the row of ``bounds`` for each pair of them that overlap, by tile."""
        first_col, first_row, across, down = self.reach(bounds)
        counts = across * down
        numbers = np.repeat(np.arange(len(counts)), counts)
        nth = np.arange(len(numbers)) - np.repeat(np.cumsum(counts) - counts, counts)
        row, col = np.divmod(nth, across[numbers])
        tiles = (first_row[numbers] + row) * len(self.cols) + first_col[numbers] + col
        order = np.argsort(tiles, kind='stable')
        return tiles[order], numbers[order]


def pairs_meeting(windows: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like ``Tiling.meeting``, for windows that lie anywhere. Pairs that only touch count too."""
    frames = shapely.box(*windows[:, :2].T, *(windows[:, :2] + windows[:, 2:]).T)
    tiles, numbers = shapely.STRtree(shapely.box(*bounds.T)).query(frames)
    order = np.lexsort((numbers, tiles))
    return tiles[order], numbers[order]


def as_boxes(windows: np.ndarray) -> np.ndarray:
    """The windows as boxes, slightly shrunk so that touching an area does not count as overlap."""
    low = windows[:, :2]
    return shapely.box(*(low + _TOUCH).T, *(low + windows[:, 2:] - _TOUCH).T)


def meeting(windows: np.ndarray, area: shapely.Geometry) -> np.ndarray:
    shapely.prepare(area)
    return shapely.intersects(area, as_boxes(windows))


def by_region(
    windows: np.ndarray, area: shapely.Geometry
) -> Iterator[tuple[np.ndarray, shapely.Geometry]]:
    """Groups of rows, each with the part of ``area`` within a window's size of those windows.

    An area over thousands of files has too many vertices to go through for each window.
    """
    if not len(windows) or shapely.get_num_coordinates(area) <= _FEW_VERTICES:
        yield np.arange(len(windows)), area
        return
    side = int(windows[:, 2:].max())
    regions = np.unique(windows[:, :2] // (side * _REGION), axis=0, return_inverse=True)[1].ravel()
    for rows in np.split(np.argsort(regions, kind='stable'), np.bincount(regions).cumsum()[:-1]):
        low, high = windows[rows, :2].min(axis=0) - side, windows[rows, :2].max(axis=0) + 2 * side
        yield rows, polygonal(shapely.clip_by_rect(area, *low, *high))


def clear_of(windows: np.ndarray, grid: Grid, barred: shapely.Geometry) -> np.ndarray:
    """Windows, row by row, that cover what ``windows`` do and have no pixel of ``barred``.

    A window that crosses the edge of ``barred`` moves back, as at a scene's edge. It is cut down
    only if no full window fits, since a pipeline that resizes tiles would enlarge a smaller one.
    """
    touched = meeting(windows, barred)
    kept = windows[~touched]
    near_kept, added = shapely.STRtree(as_boxes(kept)), np.empty((0, 4), windows.dtype)
    for window in windows[touched & ~shapely.covers(barred, as_boxes(windows))]:
        (box,) = as_boxes(window[None])
        near = (abs(added[:, :2] - window[:2]) < window[2:]).all(axis=1)
        others = [*near_kept.geometries[near_kept.query(box)], *as_boxes(added[near])]
        lacking = box - barred - shapely.union_all(others)
        added = np.vstack([added, *_covering(lacking, window, grid, barred)])
    fitted = np.vstack([kept, added]).astype(windows.dtype)
    return fitted[np.lexsort(fitted[:, :2].T)]


def _covering(
    lacking: shapely.Geometry, window: np.ndarray, grid: Grid, barred: shapely.Geometry
) -> Iterator[np.ndarray]:
    """Windows that replace ``window``. Each in turn covers the most of what is still lacking."""
    least = _LEAST_GAIN * window[2:].prod()
    candidates = _shifted(window, grid, barred)
    for is_last_resort in (False, True):
        if lacking.area <= least:
            return
        if is_last_resort:
            candidates = np.vstack([_trimmed(box, barred) for box in as_boxes(candidates)])
        clear = candidates[~meeting(candidates, barred)]
        boxes = as_boxes(clear)
        while (gains := shapely.area(shapely.intersection(boxes, lacking))).max(initial=0) > least:
            # Among windows that add about as much, take the largest.
            best = np.where(gains > 0.99 * gains.max(), clear[:, 2:].prod(axis=1), 0).argmax()
            yield clear[best]
            lacking = lacking - boxes[best]


def _inner(area: shapely.Geometry) -> tuple[int, ...]:
    """The area's bounds, rounded inward to whole pixels."""
    low, high = np.reshape(area.bounds, (2, 2))
    return (*np.ceil(low - 2 * _TOUCH).astype(int), *np.floor(high + 2 * _TOUCH).astype(int))


def _outer(area: shapely.Geometry) -> tuple[int, ...]:
    left, top, right, bottom = area.bounds
    low = math.floor(left + _TOUCH / 2), math.floor(top + _TOUCH / 2)
    return (*low, math.ceil(right - _TOUCH / 2), math.ceil(bottom - _TOUCH / 2))


def _shifted(window: np.ndarray, grid: Grid, barred: shapely.Geometry) -> np.ndarray:
    """The window, shifted to align with each piece of its free ground, or with the obstacle."""
    (box,) = as_boxes(window[None])
    free, obstacle = box - barred, box & barred
    inner, outer = [_inner(part) for part in shapely.get_parts(free)[:4]], _outer(obstacle)
    starts = []
    for axis, length in enumerate((grid.width, grid.height)):
        side = window[axis + 2]
        places = [window[axis], outer[axis] - side, outer[axis + 2]]
        places += [place for part in inner for place in (part[axis], part[axis + 2] - side)]
        starts.append(np.unique(np.clip(places, 0, length - side)))
    return np.array([(col, row, *window[2:]) for col, row in product(*starts)])


def _trimmed(box: shapely.Geometry, barred: shapely.Geometry) -> np.ndarray:
    free, obstacle = box - barred, box & barred
    if free.is_empty or obstacle.is_empty:
        return np.empty((0, 4), int)
    (left, top, right, bottom), (x0, y0, x1, y1) = _inner(box), _outer(obstacle)
    beside = [(left, top, x0, bottom), (x1, top, right, bottom)]
    beside += [(left, top, right, y0), (left, y1, right, bottom)]
    # Ground that lies askew holds only a rectangle somewhat smaller than its bounds.
    margins = np.outer([0, 2, 8, 24], (1, 1, -1, -1))
    within = [_inner(part) + margins for part in shapely.get_parts(free)[:4]]
    windows = np.vstack([beside, *within])
    windows[:, 2:] -= windows[:, :2]
    return windows[(windows[:, 2:] >= _LEAST_SIDE).all(axis=1)]
