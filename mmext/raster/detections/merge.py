"""Joins what overlapping tiles saw of the same object."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import shapely

# A box this close, in pixels, to a tile's edge inside the scene may have been cut by it.
_EDGE = 3
# Two tiles saw the same object if their boxes agree this well where both could see...
_SAME_IOU = 0.5
# ...or if one box is cut and lies this much within the other.
_SAME_COVER = 0.7


@dataclass
class Detections:
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


def area(boxes: np.ndarray) -> np.ndarray:
    return np.prod(np.maximum(boxes[:, 2:] - boxes[:, :2], 0), axis=1)


def intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    low, high = np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])
    return np.hstack([low, high])


def touching(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The indices, as two rows, of all pairs of boxes that meet."""
    return shapely.STRtree(shapely.box(*second.T)).query(shapely.box(*first.T))


def merge_tiles(
    tiles: list[tuple[tuple, Detections]], scene_size: tuple[int, int]
) -> tuple[Detections, list[list[int]]]:
    """Detections in the scene's pixels, from each tile's window and detections in its own.

    An object's box is its best box that no tile's edge cuts, or else the union of its parts. Two
    detections of one tile are never merged, since the detector's NMS has kept both.

    Also returns each object's parts, as indices into all tiles' detections laid end to end.
    """
    counts = [len(found.scores) for _, found in tiles]
    windows = np.array([window for window, _ in tiles], float)
    windows[:, 2:] += windows[:, :2]
    tile_of = np.repeat(np.arange(len(tiles)), counts)
    frames = windows[tile_of]
    boxes = np.concatenate([found.boxes for _, found in tiles]) + np.tile(frames[:, :2], 2)
    scores = np.concatenate([found.scores for _, found in tiles])
    labels = np.concatenate([found.labels for _, found in tiles])
    inner_edges = frames != (0, 0, *scene_size)
    cut = (inner_edges & ((frames - boxes) * (-1, -1, 1, 1) <= _EDGE)).any(axis=1)

    reach = boxes + np.array([-1, -1, 1, 1]) * _EDGE
    pairs = touching(reach, reach)
    first, second = pairs
    pairs = pairs[:, (tile_of[first] < tile_of[second]) & (labels[first] == labels[second])]
    likeness = _likeness(boxes[pairs], frames[pairs], cut[pairs])
    strongest = np.argsort(-likeness, kind='stable')[: np.count_nonzero(likeness)]

    sizes = area(boxes)
    members = []
    for group in _groups(pairs[:, strongest], tile_of):
        whole = [i for i in group if not cut[i]]
        members.append([max(whole, key=lambda i: (scores[i], sizes[i]))] if whole else group)
    flat = np.array([i for group in members for i in group], int)
    starts = np.cumsum([0, *map(len, members)])[:-1]
    low = np.minimum.reduceat(boxes[flat, :2], starts)
    high = np.maximum.reduceat(boxes[flat, 2:], starts)
    best = np.maximum.reduceat(scores[flat], starts)
    return Detections(np.hstack([low, high]), best, labels[flat[starts]]), members


def _likeness(boxes: np.ndarray, frames: np.ndarray, cut: np.ndarray) -> np.ndarray:
    """For pairs along the first axis: 0 for two objects, and more the surer that they are one."""
    common = intersection(*frames)
    seen = np.clip(boxes, np.tile(common[:, :2], 2), np.tile(common[:, 2:], 2))
    for axis in (0, 1):
        # Tiles without overlap share only a line, so compare along it the boxes that reach it.
        seam = common[:, axis] == common[:, axis + 2]
        line = common[seam, axis]
        reaches = (boxes[:, seam, axis] <= line + _EDGE) & (
            boxes[:, seam, axis + 2] >= line - _EDGE
        )
        seen[:, seam, axis], seen[:, seam, axis + 2] = 0, reaches
    shared, areas = area(intersection(*seen)), np.array([area(part) for part in seen])
    iou = shared / np.maximum(areas.sum(axis=0) - shared, 1e-9)
    whole_areas = np.array([area(part) for part in boxes])
    cover = (cut * area(intersection(*boxes)) / np.maximum(whole_areas, 1e-9)).max(axis=0)
    return np.where(iou >= _SAME_IOU, 1 + iou, np.where(cover >= _SAME_COVER, cover, 0))


def _groups(links: np.ndarray, tile_of: np.ndarray) -> list[list[int]]:
    """Follow the links in order, but never put two detections of one tile in a group."""
    leader, tiles = list(range(len(tile_of))), tile_of.tolist()
    joined: dict[int, list[int]] = {}
    for first, second in links.T.tolist():
        a, b = leader[first], leader[second]
        ours, theirs = joined.get(a, [a]), joined.get(b, [b])
        if {tiles[i] for i in ours}.isdisjoint(tiles[i] for i in theirs):
            joined[a] = ours + theirs
            joined.pop(b, None)
            for member in theirs:
                leader[member] = a
    groups = defaultdict(list)
    for member, head in enumerate(leader):
        groups[head].append(member)
    return list(groups.values())
