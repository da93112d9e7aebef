"""Where scenes overlap or meet, and which of their objects are one."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import shapely

from mmext.geo.io.geometry import moved, neighbours, whole
from mmext.geo.io.grid import Grid
from mmext.geo.targets.boxes import area, intersection, touching
from mmext.geo.targets.shapes import seam_agreement, shared_area

from .merge import EDGE

# Lower than for tiles, since two scenes differ in their light and by a pixel or two in their place.
_WHOLE_IOU = 0.3
_PART_IOU, _PART_COVER = 0.5, 0.7
_NOTCH = 0.3  # A part's share in the other's convex hull. A square in a corner has 0.5.
GAP = 2 * EDGE  # Between two parts of an object, each of which ends short of the seam.


class Borders:
    """Scenes with the same grid count as one *place*, so many dates of it add no work each.

    Args:
        mosaics: A number for each scene. Only scenes with the same number are near each other.
    """

    def __init__(self, grids: Sequence[Grid], mosaics: Sequence[int] | None = None) -> None:
        numbers: dict[tuple[Grid, int], int] = {}
        keys = zip(grids, mosaics or [0] * len(grids), strict=True)
        self.place_of = [numbers.setdefault(key, len(numbers)) for key in keys]
        self.grids, self.near = [grid for grid, _ in numbers], [list[int]() for _ in numbers]
        self.scenes_in = [list[int]() for _ in numbers]  # By place.
        for scene, place in enumerate(self.place_of):
            self.scenes_in[place].append(scene)
        by_mosaic = defaultdict(list)
        for (_, mosaic), place in numbers.items():
            by_mosaic[mosaic].append(place)
        for places in (places for places in by_mosaic.values() if len(places) > 1):
            grids_here = [self.grids[place] for place in places]
            for place, near in zip(places, neighbours(grids_here), strict=True):
                self.near[place] = [places[other] for other in near]
        for place, scenes in enumerate(self.scenes_in):
            if len(scenes) > 1 and not self.grids[place].is_plain:
                self.near[place].append(place)
        self._shared: dict[int, tuple[shapely.Geometry, list[int]]] = {}

    def shared(self, place: int) -> shapely.Geometry:
        """The area, in the place's pixels, where another scene may show the same objects."""
        return self._overlaps(place)[0]

    def reaching(self, place: int) -> list[int]:
        """The places that make up ``shared``. ``near`` also has some that lie further off."""
        return self._overlaps(place)[1]

    def _overlaps(self, place: int) -> tuple[shapely.Geometry, list[int]]:
        if place not in self._shared:
            home, others = self.grids[place], (self.grids[other] for other in self.near[place])
            grown = ((whole(grid).buffer(GAP, join_style='mitre'), grid) for grid in others)
            parts = [moved(frame, grid, home) for frame, grid in grown]
            shapely.prepare(area := shapely.union_all(parts))
            self._shared[place] = area, list(compress(self.near[place], ~shapely.is_empty(parts)))
        return self._shared[place]


class Sightings(NamedTuple):
    boxes: np.ndarray
    labels: np.ndarray
    cut: np.ndarray
    shapes: np.ndarray | None = None  # Are compared instead of the boxes.


def similarity_of(new: Sightings, old: Sightings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of a new and an old sighting that may be one object, and their similarity."""
    pairs = touching(new.boxes + np.array([-1, -1, 1, 1]) * GAP, old.boxes)
    one, other = pairs[:, new.labels[pairs[0]] == old.labels[pairs[1]]]
    first, second, cuts = new.boxes[one], old.boxes[other], np.array([new.cut[one], old.cut[other]])
    if new.shapes is None or old.shapes is None:
        common = intersection(first, second)
        shared, areas = area(common), np.array([area(first), area(second)]).clip(1e-9)
        # Two parts that only meet: along the seam, the shorter must lie beside the longer.
        sides = np.array([first[:, 2:] - first[:, :2], second[:, 2:] - second[:, :2]]).clip(1e-9)
        along = common[:, 2:] - common[:, :2]
        meet = (along / sides.min(axis=0)).max(axis=1, initial=0) >= _PART_COVER
        aligned = (along / (sides.sum(axis=0) - along)).max(axis=1, initial=0)
    else:
        both = np.array([new.shapes[one], old.shapes[other]])
        shared, areas = shared_area(*both), np.nan_to_num(shapely.area(both)).clip(1e-9)
        aligned, meet = np.zeros(len(one)), cuts.all(axis=0) & (shapely.distance(*both) <= GAP)
        aligned[meet], beside = seam_agreement(*both[:, meet])
        # Where a seam turns a corner, one part fills a notch in the other.
        in_hulls = shared_area(both[:, meet], shapely.convex_hull(both[::-1, meet]))
        notch = ((in_hulls - shared[meet]) / areas[:, meet]).max(axis=0, initial=0)
        aligned[meet] = np.maximum(aligned[meet], notch)
        meet[meet] = (beside >= _PART_COVER) | (notch >= _NOTCH)
    iou = shared / (areas.sum(axis=0) - shared)
    cover = (cuts * shared / areas).max(axis=0, initial=0)

    rules = [
        iou >= np.where(cuts.any(axis=0), _PART_IOU, _WHOLE_IOU),
        cover >= _PART_COVER,
        cuts.all(axis=0) & meet,
    ]
    similarity = np.select(rules, [2 + iou, 1 + cover, aligned], 0)
    return one[similarity > 0], other[similarity > 0], similarity[similarity > 0]


def groups(pairs: np.ndarray, marks: dict[int, set[int]]) -> list[list[int]]:
    """Joins the ``pairs`` in their order, but never two things that have a mark in common."""
    group_of = {thing: [thing] for thing in pairs.ravel().tolist()}
    for one, other in pairs.tolist():
        ours, theirs = group_of[one], group_of[other]
        if ours is not theirs and all(marks[a].isdisjoint(marks[b]) for a in ours for b in theirs):
            ours += theirs
            group_of.update(dict.fromkeys(theirs, ours))
    return [group for thing, group in group_of.items() if group[0] == thing and len(group) > 1]
