"""Decides which objects of different scenes are one."""

from typing import NamedTuple

import numpy as np

from mmext.geo.targets.boxes import area, intersection, touching

from .links import EDGE

# Lower than for tiles, since two scenes differ in their light and by a pixel or two in their place.
_WHOLE_IOU = 0.3
_PART_IOU, _PART_COVER = 0.5, 0.7
GAP = 2 * EDGE  # Between two parts of an object, each of which ends short of the seam.


class Sightings(NamedTuple):
    boxes: np.ndarray
    labels: np.ndarray
    cut: np.ndarray


def links(new: Sightings, old: Sightings) -> np.ndarray:
    """Pairs of a new and an old sighting that may be one object, the surest first."""
    one, other, likeness = likeness_of(new, old)
    return np.column_stack([one, other])[np.lexsort((other, one, -likeness))]


def likeness_of(new: Sightings, old: Sightings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Those pairs in any order, as two arrays, and how sure each is."""
    pairs = touching(new.boxes + np.array([-1, -1, 1, 1]) * GAP, old.boxes)
    one, other = pairs[:, new.labels[pairs[0]] == old.labels[pairs[1]]]
    first, second, cuts = new.boxes[one], old.boxes[other], np.array([new.cut[one], old.cut[other]])
    common = intersection(first, second)
    shared, areas = area(common), np.array([area(first), area(second)]).clip(1e-9)
    iou = shared / (areas.sum(axis=0) - shared)
    cover = (cuts * shared / areas).max(axis=0, initial=0)

    # Two parts that only meet: along the seam, the shorter must lie beside the longer.
    sides = np.array([first[:, 2:] - first[:, :2], second[:, 2:] - second[:, :2]]).clip(1e-9)
    along = common[:, 2:] - common[:, :2]
    beside = (along / sides.min(axis=0)).max(axis=1, initial=0)
    aligned = (along / (sides.sum(axis=0) - along)).max(axis=1, initial=0)

    rules = [
        iou >= np.where(cuts.any(axis=0), _PART_IOU, _WHOLE_IOU),
        cover >= _PART_COVER,
        cuts.all(axis=0) & (beside >= _PART_COVER),
    ]
    likeness = np.select(rules, [2 + iou, 1 + cover, aligned], 0)
    return one[likeness > 0], other[likeness > 0], likeness[likeness > 0]


def groups(pairs: np.ndarray, marks: dict[int, set[int]]) -> list[list[int]]:
    """Joins the ``pairs`` in their order, but never two things that have a mark in common."""
    group_of = {thing: [thing] for thing in pairs.ravel().tolist()}
    for one, other in pairs.tolist():
        ours, theirs = group_of[one], group_of[other]
        if ours is not theirs and all(marks[a].isdisjoint(marks[b]) for a in ours for b in theirs):
            ours += theirs
            group_of.update(dict.fromkeys(theirs, ours))
    return [group for thing, group in group_of.items() if group[0] == thing and len(group) > 1]
