"""Joins what overlapping tiles saw of the same object.

Detections are linked in the order of their similarity. Comparing all that touch would be quadratic
in their density. So the surest links come first, since they lie close by and are quick to find.
Each later round looks only at the detections that still have no partner in the other tile.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import shapely

from mmext.geo.targets.boxes import area, centres, containing, intersection, touching
from mmext.geo.targets.rotation import rotated_shapes
from mmext.geo.targets.shapes import (
    ShapeKind,
    bounds_of,
    or_boxes,
    seam_agreement,
    shape_iou,
    shared_area,
    traced_masks,
    union,
)

# A box this close, in pixels, to a tile's edge inside the scene may have been cut by it.
EDGE = 3
# Two tiles saw the same object if their boxes agree this well where both could see...
_SAME_IOU = 0.5
# ...or if one box is cut and lies this much within the other.
_SAME_COVER = 0.7
_ROUNDS = (0.85, 0.7, _SAME_IOU)  # The least IoU of each round. A last round links cut boxes.
_LEAST_VALID = 0.2  # Models see objects in the black just beyond a scene's edge.
_LEAST_AREA = 1e-3
_OUTWARD = np.array([-1, -1, 1, 1])


@dataclass
class Detections:
    boxes: np.ndarray  # The upright bounds of each, whatever its shape.
    scores: np.ndarray
    labels: np.ndarray
    outlines: np.ndarray | None = None  # Of masks or rotated boxes, always in the scene's pixels.

    @classmethod
    def joined(cls, parts: list['Detections']) -> 'Detections':
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(arrays) for arrays in columns if arrays[0] is not None))

    def take(self, rows: np.ndarray) -> 'Detections':
        outlines = None if self.outlines is None else self.outlines[rows]
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows], outlines)


class Merged(NamedTuple):
    """The indices are into all tiles' detections laid end to end."""

    found: Detections
    parts: list[list[int]]  # For each object, the detections that make up its shape.
    owners: np.ndarray  # For each detection, its object.


def merge_tiles(tiles: list[tuple[tuple, Detections]], scene_size: tuple[int, int]) -> Merged:
    """Merges each tile's window and detections, in tile pixels, into objects in scene pixels.

    An object is its best detection that no tile's edge cuts, or else the union of its parts. Two
    detections of one tile are never merged, since the detector's NMS has kept both.
    """
    counts = [len(found.scores) for _, found in tiles]
    frames = np.array([window for window, _ in tiles], float)
    frames[:, 2:] += frames[:, :2]
    tile_of = np.repeat(np.arange(len(tiles)), counts)
    boxes, scores, labels, outlines = vars(
        Detections.joined([found for _, found in tiles])
    ).values()
    boxes = boxes + np.tile(frames[tile_of, :2], 2)
    inner_edges = (frames != (0, 0, *scene_size))[tile_of]
    cut = (inner_edges & ((frames[tile_of] - boxes) * _OUTWARD <= EDGE)).any(axis=1)

    if outlines is None:
        leader = leaders(boxes, labels, cut, tile_of, frames)
    else:
        leader = _leaders_by_shape(or_boxes(outlines, boxes), labels, cut, tile_of, frames)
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
    if outlines is not None:
        found.outlines = outlines[parts[starts]]
        for row, group in ((row, group) for row, group in enumerate(members) if len(group) > 1):
            found.outlines[row] = _pieced(outlines[group], frames[tile_of[group]])
    return Merged(found, members, np.unique(leader, return_inverse=True)[1])


def _pieced(outlines: np.ndarray, frames: np.ndarray) -> shapely.Geometry:
    """A smaller part adds only what the tiles of the larger did not show. A tip's shape is vague."""
    order = np.argsort(-np.nan_to_num(shapely.area(outlines)), kind='stable')
    parts, shown = outlines[order], shapely.box(*(frames[order] - _OUTWARD * 2 * EDGE).T)
    for number, frame in enumerate(shown[:-1], 1):
        parts[number:] = shapely.difference(parts[number:], frame)
    return union(parts)


@dataclass
class _Candidates:
    """A row for each detection and each other tile that may have seen its object."""

    detection: np.ndarray
    other_tile: np.ndarray
    group: np.ndarray  # The same for one pair of tiles and one class.
    is_first: np.ndarray  # The detection's tile comes before the other tile.
    # In these two, x is the long side of the area that both tiles cover.
    box: np.ndarray
    clipped: np.ndarray  # The box within that area.

    def where(self, keep: np.ndarray) -> '_Candidates':
        return _Candidates(*(column[keep] for column in vars(self).values()))


def leaders(
    boxes: np.ndarray, labels: np.ndarray, cut: np.ndarray, tile_of: np.ndarray, frames: np.ndarray
) -> np.ndarray:
    """Each detection's object, as its first detection. ``tile_of`` rises and indexes ``frames``."""
    candidates = _candidates(boxes, labels, tile_of, frames)
    # Most detections are far from other tiles. The rounds number only the others.
    near, candidates.detection = np.unique(candidates.detection, return_inverse=True)
    leader, cut, tile_of = np.arange(len(boxes)), cut[near], tile_of[near]
    objects = _Objects(tile_of)
    for least_iou in (*_ROUNDS, None):
        if least_iou is None:
            links = _covering(candidates, cut[candidates.detection])
        else:
            links = _agreeing(candidates, least_iou)
        parts = [(np.empty(0, int), np.empty(0, int), np.empty(0)), *links]
        one, other, similarity = map(np.concatenate, zip(*parts, strict=True))
        first, second = np.sort(candidates.detection[[one, other]], axis=0)
        order = np.lexsort((second, first, -similarity))
        objects.join(first[order], second[order])
        keys = objects.leader * len(frames)
        seen, wanted = np.sort(keys + tile_of), keys[candidates.detection] + candidates.other_tile
        # np.isin takes five times as long.
        candidates = candidates.where(seen.take(seen.searchsorted(wanted), mode='clip') != wanted)
    leader[near] = near[objects.leader]
    return leader


def _leaders_by_shape(
    shapes: np.ndarray, labels: np.ndarray, cut: np.ndarray, tile_of: np.ndarray, frames: np.ndarray
) -> np.ndarray:
    """Like ``leaders``. Two slanted ships at a quay have much the same upright bounds."""
    boxes, areas = bounds_of(shapes), shapely.area(shapes)
    one, other = pairs = touching(boxes + _OUTWARD * 2 * EDGE, boxes)
    is_cut = cut[one] | cut[other]
    most_shared = area(intersection(boxes[one], boxes[other]))
    may_agree = is_cut | (most_shared >= _SAME_IOU * areas[pairs].max(axis=0))
    pairs = pairs[:, may_agree & (tile_of[one] < tile_of[other]) & (labels[one] == labels[other])]
    pairs = pairs[:, areas[pairs].min(axis=0) > 0]

    common, both, cuts = intersection(*frames[tile_of[pairs]]), shapes[pairs], cut[pairs]
    sides = np.sort(common[:, 2:] - common[:, :2], axis=1)
    at_seam = (sides[:, 0] < 2 * EDGE) & (sides[:, 1] >= 2 * EDGE) & cuts.all(axis=0)
    meet, similarity = shapely.intersects(*both), np.zeros(len(common))
    whole = meet & ~cuts.any(axis=0)
    similarity[whole] = shape_iou(*both[:, whole])
    similarity[at_seam] = seam_agreement(*both[:, at_seam])[0]
    partly = meet & ~whole & ~at_seam & (sides[:, 0] > 0)
    in_common = shapely.intersection(both[:, partly], shapely.box(*common[partly].T))
    shared = shared_area(*in_common)
    similarity[partly] = shared / np.maximum(shapely.area(in_common).sum(axis=0) - shared, 1e-9)
    cover = np.zeros(len(common))
    cover[partly] = (cuts[:, partly] * shared / areas[pairs[:, partly]]).max(axis=0, initial=0)

    rank = np.select([similarity >= _SAME_IOU, cover >= _SAME_COVER], [1 + similarity, cover], 0)
    order = np.lexsort((*pairs[::-1], -rank))
    objects = _Objects(tile_of)
    objects.join(*pairs[:, order[rank[order] > 0]])
    return objects.leader


def _candidates(
    boxes: np.ndarray, labels: np.ndarray, tile_of: np.ndarray, frames: np.ndarray
) -> _Candidates:
    finite = np.flatnonzero(np.isfinite(boxes).all(axis=1))
    extents = frames.copy()  # Some detectors' boxes reach beyond their tile.
    beyond = finite[((frames[tile_of[finite]] - boxes[finite]) * (1, 1, -1, -1) > 0).any(axis=1)]
    np.minimum.at(extents[:, :2], tile_of[beyond], boxes[beyond, :2])
    np.maximum.at(extents[:, 2:], tile_of[beyond], boxes[beyond, 2:])
    extents += _OUTWARD * EDGE
    finite = finite[~_is_alone(boxes[finite], tile_of[finite], extents)]
    near, other = touching(boxes[finite], extents)
    detection = finite[near]
    detection, other = (column[tile_of[detection] != other] for column in (detection, other))
    tile, box = tile_of[detection], boxes[detection]

    common = intersection(frames[tile], frames[other])
    clipped = np.clip(box, np.tile(common[:, :2], 2), np.tile(common[:, 2:], 2))
    for axis in (0, 1):
        # Tiles without overlap share only a line, so compare along it the boxes that reach it.
        seam = common[:, axis] == common[:, axis + 2]
        line = common[seam, axis]
        reaches = (box[seam, axis] <= line + EDGE) & (box[seam, axis + 2] >= line - EDGE)
        clipped[seam, axis], clipped[seam, axis + 2] = 0, reaches
    tall = common[:, 3] - common[:, 1] > common[:, 2] - common[:, 0]
    box[tall], clipped[tall] = (array[tall][:, [1, 0, 3, 2]] for array in (box, clipped))
    pair = np.minimum(tile, other) * len(frames) + np.maximum(tile, other)
    key = pair * (labels.max(initial=0) + 1) + labels[detection]
    group = np.unique(key, return_inverse=True)[1]
    return _Candidates(detection, other, group, tile < other, box, clipped)


def _is_alone(boxes: np.ndarray, tile_of: np.ndarray, extents: np.ndarray) -> np.ndarray:
    """A quick test for most of the boxes that no other tile's extent touches."""
    tile, other = (pairs := touching(extents, extents))[:, pairs[0] != pairs[1]]
    # Each other tile moves in the one side of this tile's core that costs the least room.
    edges = extents[other][:, [2, 3, 0, 1]]
    side = ((extents[tile] - edges) * _OUTWARD).argmin(axis=1)
    cores = extents * _OUTWARD
    np.minimum.at(cores, (tile, side), (edges * _OUTWARD)[np.arange(len(side)), side])
    return (boxes * _OUTWARD < cores[tile_of]).all(axis=1) & (area(boxes) > 0)


def _agreeing(candidates: _Candidates, least_iou: float) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields in chunks two rows of ``candidates``, and their IoU."""
    boxes, group, areas = candidates.clipped, candidates.group, area(candidates.clipped)
    is_first, has_area = candidates.is_first, areas > 0
    firsts, seconds = np.flatnonzero(is_first & has_area), np.flatnonzero(~is_first & has_area)
    # No box with that IoU has its centre further from this box's.
    reach = (boxes[firsts, 2:] - boxes[firsts, :2]) * (1 - least_iou) / (2 * least_iou)
    around = np.tile(centres(boxes[firsts]), 2) + np.hstack([-reach, reach])
    for box, point in containing(around, group[firsts], centres(boxes[seconds]), group[seconds]):
        one, other = firsts[box], seconds[point]
        shared = area(intersection(boxes[one], boxes[other]))
        iou = shared / np.maximum(areas[one] + areas[other] - shared, 1e-9)
        yield tuple(column[iou >= least_iou] for column in (one, other, iou))


def _covering(candidates: _Candidates, cut: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields two rows of ``candidates``, and the share of the second, cut box within the first."""
    boxes, parts = candidates.box, np.flatnonzero(cut)
    side = 2 * candidates.group + candidates.is_first
    for whole, point in containing(boxes, side, centres(boxes[parts]), side[parts] ^ 1):
        part = parts[point]
        cover = area(intersection(boxes[whole], boxes[part])) / np.maximum(area(boxes[part]), 1e-9)
        yield tuple(column[cover >= _SAME_COVER] for column in (whole, part, cover))


class _Objects:
    """Groups of detections, none of which has two from one tile."""

    def __init__(self, tile_of: np.ndarray) -> None:
        self.leader, self._tile_of = np.arange(len(tile_of)), tile_of.tolist()

    def join(self, firsts: np.ndarray, seconds: np.ndarray) -> None:
        """Each link, in order, joins its two groups if they have no tile in common."""
        count, ends = len(self.leader), self.leader[[firsts, seconds]]
        # Most links are the only one of two single detections, and so depend on no other.
        uses = np.bincount(ends.ravel(), minlength=count) + np.bincount(self.leader, None, count)
        is_simple = (uses[ends] == 2).all(axis=0)
        self.leader[seconds[is_simple]] = firsts[is_simple]

        ends = ends[:, ~is_simple]
        is_linked = np.zeros(count, bool)
        is_linked[ends] = True
        involved = np.flatnonzero(is_linked[self.leader])
        leader = dict(zip(involved.tolist(), self.leader[involved].tolist(), strict=True))
        groups = defaultdict[int, dict[int, int]](dict)  # Each has its detections by tile.
        for member, first in leader.items():
            groups[first][self._tile_of[member]] = member
        for first, second in ends.T.tolist():
            a, b = sorted((leader[first], leader[second]))
            if groups[a].keys().isdisjoint(groups[b]):
                leader.update(dict.fromkeys(groups[b].values(), a))
                groups[a] |= groups.pop(b)
        self.leader[involved] = list(leader.values())


def kind_of(instances: Mapping) -> ShapeKind:
    """Of mmdet's ``pred_instances``."""
    if instances['bboxes'].shape[-1] != 4:
        return 'rotated'
    return 'outlines' if 'masks' in instances else 'boxes'


def as_detections(instances: Mapping, window: Sequence[int], traces: bool = True) -> Detections:
    """From the ``pred_instances`` of a tile. Its masks become outlines if ``traces`` is set."""
    tensor = getattr(instances['bboxes'], 'tensor', instances['bboxes'])
    # Copy them: small tensors kept among a model's large ones stop the heap from shrinking.
    boxes = np.reshape(tensor.tolist(), tuple(tensor.shape))
    scores, labels = (instances[key].tolist() for key in ('scores', 'labels'))
    kind, origin, outlines = kind_of(instances), np.array(window[:2]), None
    lacks_boxes = kind == 'outlines' and not boxes.any()  # SOLO's are all 0.
    if kind == 'rotated':
        outlines = shapely.transform(rotated_shapes(boxes), lambda xy: xy + origin)
    elif lacks_boxes or (kind == 'outlines' and traces):
        outlines = traced_masks(instances['masks'], *window[:2])
    if outlines is not None and (lacks_boxes or kind == 'rotated'):
        boxes = np.nan_to_num(shapely.bounds(outlines).reshape(-1, 4) - np.tile(origin, 2))
    is_wanted = traces or kind == 'rotated'
    found = Detections(
        boxes, np.array(scores), np.array(labels, int), outlines if is_wanted else None
    )
    # A rotated box without an area has no direction either.
    return found.take(shapely.area(outlines) > _LEAST_AREA) if kind == 'rotated' else found


def on_valid_pixels(found: Detections, valid_bits: np.ndarray | None) -> np.ndarray:
    """Which boxes show enough imagery. ``valid_bits`` is packed by row, or None for all valid."""
    if valid_bits is None:
        return np.ones(len(found.scores), bool)
    return covered_share(found.boxes, np.unpackbits(valid_bits, axis=1)) >= _LEAST_VALID


def cut_by_scene(
    boxes: np.ndarray, window: Sequence[int], size: Sequence[int], valid_bits: np.ndarray | None
) -> np.ndarray:
    """Which of a tile's boxes are at the edge of its scene, or of the valid pixels."""
    cut = reaching(boxes + np.tile(window[:2], 2), (0, 0, *size), EDGE)
    if valid_bits is not None:
        blank = 1 - np.unpackbits(valid_bits, axis=1, count=window[2])
        cut |= covered_share(boxes + _OUTWARD * EDGE, blank) > 0
    return cut


def reaching(boxes: np.ndarray, frame: Sequence[int], margin: int) -> np.ndarray:
    """Which boxes come within ``margin`` of the frame's edge, or pass it."""
    return ((np.array(frame) - boxes) * _OUTWARD <= margin).any(axis=1)


def covered_share(boxes: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Of the pixels under each box, the share that is 1."""
    import cv2

    sums = cv2.integral(pixels)
    limits = sums.shape[1] - 1, sums.shape[0] - 1
    boxes = np.nan_to_num(boxes)
    left, top = np.clip(np.floor(boxes[:, :2]), 0, limits).astype(int).T
    right, bottom = np.clip(np.ceil(boxes[:, 2:]), 0, limits).astype(int).T
    ones = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return ones / np.maximum((right - left) * (bottom - top), 1)


def on_ground(points: np.ndarray, area: shapely.Geometry) -> np.ndarray:
    """A point on the border of two areas is in only one of them."""
    shapely.prepare(area)
    return shapely.intersects_xy(area, *(points + 1e-5).T)
