"""Fits a scene's tiles to the ground that a dataset may use."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
import shapely

from mmext.geo.io.grid import Grid

_TOUCH = 0.02  # In pixels. A tile that reaches this far into an area only touches it.
_LEAST_GAIN = 0.05  # Of its area, a tile that has been moved must add to the others.
_LEAST_SIDE = 32


def as_boxes(windows: np.ndarray) -> np.ndarray:
    """Slightly shrunk, so that one meets only what it really overlaps."""
    low = windows[:, :2]
    return shapely.box(*(low + _TOUCH).T, *(low + windows[:, 2:] - _TOUCH).T)


def meeting(windows: np.ndarray, area: shapely.Geometry) -> np.ndarray:
    shapely.prepare(area)
    return shapely.intersects(area, as_boxes(windows))


def clear_of(windows: np.ndarray, grid: Grid, barred: shapely.Geometry) -> np.ndarray:
    """Windows, row by row, that cover what ``windows`` do and have no pixel of ``barred``.

    One across its edge moves back, as at a scene's edge. Only where none fits is it cut down, since a
    pipeline that resizes its tiles would enlarge that one.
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
    """Windows that take the place of ``window``, each the one that shows most of what is lacking."""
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
            # Of those that add about as much, the largest.
            best = np.where(gains > 0.99 * gains.max(), clear[:, 2:].prod(axis=1), 0).argmax()
            yield clear[best]
            lacking = lacking - boxes[best]


def _inner(area: shapely.Geometry) -> tuple[int, ...]:
    """Its bounds, in the whole pixels that lie within them."""
    low, high = np.reshape(area.bounds, (2, 2))
    return (*np.ceil(low - 2 * _TOUCH).astype(int), *np.floor(high + 2 * _TOUCH).astype(int))


def _outer(area: shapely.Geometry) -> tuple[int, ...]:
    left, top, right, bottom = area.bounds
    low = math.floor(left + _TOUCH / 2), math.floor(top + _TOUCH / 2)
    return (*low, math.ceil(right - _TOUCH / 2), math.ceil(bottom - _TOUCH / 2))


def _shifted(window: np.ndarray, grid: Grid, barred: shapely.Geometry) -> np.ndarray:
    """The window at each place where it ends with a piece of its free ground, or at the obstacle."""
    (box,) = as_boxes(window[None])
    free, obstacle = box - barred, box & barred
    inner, outer = [_inner(part) for part in shapely.get_parts(free)[:4]], _outer(obstacle)
    starts = []
    for axis, length in enumerate((grid.width, grid.height)):
        side = window[axis + 2]
        places = [window[axis], outer[axis] - side, outer[axis + 2]]
        places += [place for own in inner for place in (own[axis], own[axis + 2] - side)]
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
    own = [_inner(part) + margins for part in shapely.get_parts(free)[:4]]
    windows = np.vstack([beside, *own])
    windows[:, 2:] -= windows[:, :2]
    return windows[(windows[:, 2:] >= _LEAST_SIDE).all(axis=1)]
