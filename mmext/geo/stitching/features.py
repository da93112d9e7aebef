"""Gives each object or region its shape and its file, and keeps those in the mapped area."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import shapely

from mmext.geo.io.geometry import between_grids, polygonal
from mmext.geo.io.grid import Grid
from mmext.geo.io.scene import Scene
from mmext.geo.io.surface import pieces_of
from mmext.geo.targets.boxes import centres

from .footprints import Footprints
from .merge import on_ground
from .object_store import Part, part_boxes, part_shapes
from .regions import regions
from .sheets import MapSheet
from .tile_votes import Block

_AT_A_TIME = 10_000


class Features(NamedTuple):
    """One or more objects or regions, in the pixels of ``grid``."""

    grid: Grid
    files: list[Scene]  # The one that shows each.
    shapes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray  # NaN for a region.
    are_outlines: bool


class SceneShapes(NamedTuple):
    """Some objects of one scene, in its pixels."""

    scene: int
    shapes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    are_outlines: bool


def shapes_of(
    objects: Iterable[list[Part]], scenes: Sequence[Scene], areas: Sequence[shapely.Geometry | None]
) -> Iterator[SceneShapes]:
    """An object goes to the scene of its best part. ``areas`` has each scene's share of the aoi."""
    remaining = iter(objects)
    while some := list(islice(remaining, _AT_A_TIME)):
        by_scene = defaultdict(list)
        for parts in some:
            by_scene[parts[0].scene].append(parts)
        for number, group in sorted(by_scene.items()):
            best = [parts[0] for parts in group]
            shapes = part_shapes(best)
            for row, parts in enumerate(group):
                if len(parts) > 1:
                    shapes[row] = _joined(parts, scenes)
            kept = _in_areas(shapes, group, scenes, areas)
            if not kept.any():
                continue
            labels = np.array([part.label for part in best])[kept]
            scores = np.array([part.score for part in best])[kept]
            yield SceneShapes(number, shapes[kept], labels, scores, any(p.outline for p in best))


def as_footprints(batches: Iterator[SceneShapes], kept: Footprints) -> Iterator[SceneShapes]:
    """Boxes pass at once. Outlines wait for the last, unless ``kept`` has them from an earlier pass."""
    if not kept:
        first = list(islice(batches, 1))
        if not (first and first[0].are_outlines):
            yield from chain(first, batches)
            return
        for batch in chain(first, batches):
            kept.add(*batch[:4])
        kept.settle()
    for scene, rows in groupby((row for row in kept.rows() if row[3]), itemgetter(0)):
        while some := list(islice(rows, _AT_A_TIME)):
            _, labels, scores, outlines = np.array(some, object).T
            shapes = shapely.from_wkb(outlines)
            yield SceneShapes(scene, shapes, labels.astype(int), scores.astype(float), True)


def features(batches: Iterable[SceneShapes], scenes: Sequence[Scene]) -> Iterator[Features]:
    finder = lru_cache(maxsize=8)(lambda number: _FileFinder.of(scenes[number]))
    for number, shapes, labels, scores, are_outlines in batches:
        files = finder(number).at(shapely.points(centres(shapely.bounds(shapes))))
        yield Features(scenes[number].grid, files, shapes, labels, scores, are_outlines)


def region_features(
    sheet: MapSheet, blocks: Iterable[Block], wanted: Sequence[int]
) -> Iterator[Features]:
    """The regions of the ``wanted`` classes. Each goes to the file in which its middle lies."""
    frames = [mapped.outline_on(sheet.grid) for mapped in sheet.files]
    finder = _FileFinder([mapped.file for mapped in sheet.files], frames)
    for shapes, labels in regions(blocks, wanted):
        files = finder.at(shapely.point_on_surface(shapes))
        yield Features(sheet.grid, files, shapes, labels, np.full(len(labels), np.nan), True)


class _FileFinder:
    def __init__(self, files: Sequence[Scene], frames: Sequence[shapely.Geometry]) -> None:
        self._files, self._tree = files, shapely.STRtree(frames)
        self._edges = shapely.boundary(frames)

    @classmethod
    def of(cls, scene: Scene) -> '_FileFinder':
        pieces = pieces_of(scene)
        return cls(pieces.scenes, shapely.box(*pieces.frames.T))

    def at(self, points: np.ndarray) -> list[Scene]:
        """The file in which each point lies deepest, as its pixels come from there, or the nearest."""
        if len(self._files) == 1:
            return [self._files[0]] * len(points)
        rows, numbers = self._tree.query_nearest(points)
        depths = shapely.distance(points[rows], self._edges[numbers])
        order = np.lexsort((numbers, -depths, rows))
        firsts = order[np.diff(rows[order], prepend=-1) > 0]
        return [self._files[number] for number in numbers[firsts].tolist()]


def _joined(parts: list[Part], scenes: Sequence[Scene]) -> shapely.Geometry:
    home = scenes[parts[0].scene].grid
    pieces = np.hstack([between_grids(part_shapes([p]), scenes[p.scene].grid, home) for p in parts])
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
