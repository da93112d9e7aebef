"""Gives each object its shape, and keeps those in the area that is mapped."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import shapely

from mmext.geo.io.geometry import between_grids, polygonal
from mmext.geo.io.scene import Scene
from mmext.geo.targets.boxes import centres

from .merge import on_ground
from .object_store import Part, part_boxes

_AT_A_TIME = 10_000


class Features(NamedTuple):
    """Some of one scene's objects, in its pixels."""

    scene: Scene
    shapes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    are_outlines: bool


def features(
    objects: Iterable[list[Part]], scenes: Sequence[Scene], areas: Sequence[shapely.Geometry | None]
) -> Iterator[Features]:
    """An object goes to the scene of its best part. ``areas`` has each scene's share of the aoi."""
    remaining = iter(objects)
    while some := list(islice(remaining, _AT_A_TIME)):
        by_scene = defaultdict(list)
        for parts in some:
            by_scene[parts[0].scene].append(parts)
        for number, group in sorted(by_scene.items()):
            best = [parts[0] for parts in group]
            shapes = _shapes(best)
            for row, parts in enumerate(group):
                if len(parts) > 1:
                    shapes[row] = _joined(parts, scenes)
            kept = _in_areas(shapes, group, scenes, areas)
            labels = np.array([part.label for part in best])[kept]
            scores = np.array([part.score for part in best])[kept]
            are_outlines = any(part.outline for part in best)
            yield Features(scenes[number], shapes[kept], labels, scores, are_outlines)


def _shapes(parts: list[Part]) -> np.ndarray:
    outlines = shapely.from_wkb(np.array([part.outline for part in parts], object))
    return np.where(shapely.is_geometry(outlines), outlines, shapely.box(*part_boxes(parts).T))


def _joined(parts: list[Part], scenes: Sequence[Scene]) -> shapely.Geometry:
    home = scenes[parts[0].scene].grid
    pieces = np.hstack([between_grids(_shapes([p]), scenes[p.scene].grid, home) for p in parts])
    if any(part.outline for part in parts):
        return shapely.union_all(polygonal(pieces))
    return shapely.box(*shapely.total_bounds(pieces))


def _in_areas(
    shapes: np.ndarray,
    objects: list[list[Part]],
    scenes: Sequence[Scene],
    areas: Sequence[shapely.Geometry | None],
) -> np.ndarray:
    home = objects[0][0].scene
    if areas[home] is None:
        return np.ones(len(shapes), bool)
    # As in the metric, the box decides, and not the outline.
    points = centres(part_boxes([parts[0] for parts in objects]))
    inside = on_ground(points, areas[home])
    for row in (row for row, parts in enumerate(objects) if len(parts) > 1):
        centre = shapely.points(centres(shapely.bounds(shapes[[row]])))
        places = (
            (between_grids(centre, scenes[home].grid, scenes[part.scene].grid), areas[part.scene])
            for part in objects[row]
        )
        inside[row] = any(on_ground(shapely.get_coordinates(at), area) for at, area in places)
    return inside
