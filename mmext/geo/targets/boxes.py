"""Arrays of upright bounds, each as left, top, right and bottom."""

from collections.abc import Iterator

import numpy as np
import shapely

_AT_A_TIME = 50_000  # shapely takes some 500 bytes a box.
_CANDIDATES_AT_A_TIME = 200_000


def area(boxes: np.ndarray) -> np.ndarray:
    sides = np.maximum(boxes[:, 2:] - boxes[:, :2], 0)
    return sides[:, 0] * sides[:, 1]


def centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    low, high = np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])
    return np.hstack([low, high])


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = area(intersection(first, second))
    return shared / np.maximum(area(first) + area(second) - shared, 1e-9)


def touching(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The indices, as two rows, of all pairs of boxes that meet."""
    tree, pairs = shapely.STRtree(shapely.box(*second.T)), [np.empty((2, 0), int)]
    for start in range(0, len(first), _AT_A_TIME):
        pairs.append(tree.query(shapely.box(*first[start : start + _AT_A_TIME].T)))
        pairs[-1][0] += start
    return np.hstack(pairs)


def containing(
    boxes: np.ndarray, box_groups: np.ndarray, points: np.ndarray, point_groups: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields in chunks the indices of each box and each point of its group that lies in it.

    It sweeps along x, which should be the long side of a group.
    """
    if not len(boxes) or not len(points):
        return
    # The groups are laid side by side. The slack makes up for rounding, far from the origin.
    left, right, slack = points[:, 0].min() - 1, points[:, 0].max() + 1, 0.05
    keys = point_groups * (right - left) + points[:, 0]
    order = np.argsort(keys)
    keys, ys = keys[order], points[order, 1]
    ends = box_groups[:, None] * (right - left) + np.clip(boxes[:, ::2], left, right)
    firsts = keys.searchsorted(ends[:, 0] - slack)
    counts = np.maximum(keys.searchsorted(ends[:, 1] + slack) - firsts, 0)
    cuts = np.flatnonzero(np.diff(np.cumsum(counts) // _CANDIDATES_AT_A_TIME)) + 1
    for part in np.split(np.arange(len(boxes)), cuts):
        sizes = counts[part]
        box = np.repeat(part, sizes)
        point = np.arange(len(box)) + np.repeat(firsts[part] - np.cumsum(sizes) + sizes, sizes)
        inside = (boxes[box, 1] - slack <= ys[point]) & (ys[point] <= boxes[box, 3] + slack)
        yield box[inside], order[point[inside]]
