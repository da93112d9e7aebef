"""Joins what overlapping tiles saw of the same object."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mmext.geo.targets.boxes import area

from .links import EDGE, leaders


@dataclass
class Detections:
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    masks: np.ndarray | None = None  # A ``Mask`` for each, in the scene's pixels.

    @classmethod
    def joined(cls, parts: list['Detections']) -> 'Detections':
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(own) for own in columns if own[0] is not None))

    def take(self, rows: np.ndarray) -> 'Detections':
        masks = None if self.masks is None else self.masks[rows]
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows], masks)


class Merged(NamedTuple):
    """The indices are into all tiles' detections laid end to end."""

    found: Detections
    parts: list[list[int]]  # For each object, the detections that make up its shape.
    owners: np.ndarray  # For each detection, its object.


def merge_tiles(
    tiles: list[tuple[tuple, Detections]], scene_size: tuple[int, int]
) -> tuple[Detections, list[list[int]]]:
    """Detections in the scene's pixels, from each tile's window and detections in its own.

    An object's box is its best box that no tile's edge cuts, or else the union of its parts. Two
    detections of one tile are never merged, since the detector's NMS has kept both.

    Also returns each object's parts, as indices into all tiles' detections laid end to end.
    """
    return merged(tiles, scene_size)[:2]


def merged(tiles: list[tuple[tuple, Detections]], scene_size: tuple[int, int]) -> Merged:
    counts = [len(found.scores) for _, found in tiles]
    frames = np.array([window for window, _ in tiles], float)
    frames[:, 2:] += frames[:, :2]
    tile_of = np.repeat(np.arange(len(tiles)), counts)
    boxes = np.concatenate([found.boxes for _, found in tiles]) + np.tile(frames[tile_of, :2], 2)
    scores = np.concatenate([found.scores for _, found in tiles])
    labels = np.concatenate([found.labels for _, found in tiles])
    inner_edges = (frames != (0, 0, *scene_size))[tile_of]
    cut = (inner_edges & ((frames[tile_of] - boxes) * (-1, -1, 1, 1) <= EDGE)).any(axis=1)

    leader = leaders(boxes, labels, cut, tile_of, frames)
    # Each object's best box comes first. If that is cut, all its boxes are, and all are kept.
    order = np.lexsort((-area(boxes), -scores, cut, leader))
    is_best = np.diff(leader[order], prepend=-1) > 0
    kept = is_best | cut[order[is_best]][np.cumsum(is_best) - 1]
    parts, starts = order[kept], np.flatnonzero(is_best[kept])
    low = np.minimum.reduceat(boxes[parts, :2], starts)
    high = np.maximum.reduceat(boxes[parts, 2:], starts)
    found = Detections(np.hstack([low, high]), scores[parts[starts]], labels[parts[starts]])
    listed = parts.tolist()
    members = [listed[start:end] for start, end in pairwise([*starts.tolist(), len(parts)])]
    return Merged(found, members, np.unique(leader, return_inverse=True)[1])
