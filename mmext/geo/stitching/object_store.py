"""Keeps all scenes' objects on the disk, and joins those that several scenes show.

An object is the best sighting that is not cut, or else all its parts. Other sightings are dropped.
"""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, compress, groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import shapely

from mmext.geo.io.geometry import between_grids, moved, polygonal
from mmext.geo.targets.shapes import or_boxes

from .merge import Detections
from .seams import GAP, Borders, Sightings, groups, similarity_of

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS parts (
    id INTEGER PRIMARY KEY, object, scene, x0, y0, x1, y1, label, score, cut, outline,
    place,  -- Null if no other scene is near it.
    joined  -- The last scene that has added to its object.
);
CREATE INDEX IF NOT EXISTS of_object ON parts (object);
CREATE INDEX IF NOT EXISTS in_place ON parts (place, y0) WHERE place IS NOT NULL;
"""
_SCORE, _BOX = attrgetter('score'), attrgetter('x0', 'y0', 'x1', 'y1')
_IS_WHOLE = -1  # A mark beside the scenes' numbers.


class SceneObjects(NamedTuple):
    """In the scene's pixels."""

    found: Detections
    cut: np.ndarray  # Another scene may show more of it.


class Part(NamedTuple):
    """In the pixels of its scene."""

    id: int
    object: int
    scene: int
    x0: float
    y0: float
    x1: float
    y1: float
    label: int
    score: float
    cut: int
    outline: bytes | None
    place: int | None
    joined: int


def part_boxes(parts: list[Part]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(map(_BOX, parts)), float).reshape(-1, 4)


def part_shapes(parts: list[Part]) -> np.ndarray:
    outlines = shapely.from_wkb(np.array([part.outline for part in parts], object))
    return or_boxes(outlines, part_boxes(parts))


def _sightings(parts: list[Part], boxes: np.ndarray, shapes: np.ndarray | None) -> Sightings:
    labels, cut = np.array([(part.label, part.cut) for part in parts]).T
    return Sightings(boxes, labels, cut > 0, shapes)


class ObjectStore:
    """``borders`` is None if each scene stands alone."""

    def __init__(self, file: sqlite3.Connection, borders: Borders | None, score_thr: float) -> None:
        self._file, self._borders, self._least = file, borders, float(np.float32(score_thr))
        self._tallest: dict[int, float] = {}  # The height of the tallest part in each place.
        self._last_near: dict[int | None, int] = {}  # The last scene that reaches each place.
        self._count = 0
        file.executescript(_SCHEMA)

    def add(self, scene: int, band: SceneObjects) -> None:
        """The scenes come in their order."""
        borders, (found, cut) = self._borders, band
        outlines = (
            np.full(len(cut), None) if found.outlines is None else shapely.to_wkb(found.outlines)
        )
        place, is_near = borders.place_of[scene] if borders else 0, np.zeros(len(cut), bool)
        if borders and borders.near[place]:
            is_near = shapely.intersects(borders.shared(place), shapely.box(*found.boxes.T))
        kept = is_near | (found.scores >= self._least)
        numbers, scenes = self._count + np.cumsum(kept) - 1, np.full(len(kept), scene)
        places = np.where(is_near, place, np.array(None))
        columns = (numbers, numbers, scenes, *found.boxes.T, found.labels, found.scores)
        # SQLite's module binds a bool far more slowly than an int.
        columns += (cut.astype(int), outlines, places, scenes)
        rows = list(zip(*(column[kept].tolist() for column in columns), strict=True))
        self._count += len(rows)
        self._file.executemany(f'INSERT INTO parts VALUES ({",".join("?" * 13)})', rows)
        if borders and (new := list(map(Part._make, compress(rows, is_near[kept])))):
            self._link(new, place, borders)
            tallest = max(part.y1 - part.y0 for part in new)
            self._tallest[place] = max(tallest, self._tallest.get(place, 0))
            self._last_near[place] = max(borders.scenes_in[p][-1] for p in borders.reaching(place))

    def objects(self, arriving: Iterable[tuple[int, SceneObjects]] = ()) -> Iterator[list[Part]]:
        """The parts of each object that reaches the threshold, the best first.

        It adds what is ``arriving`` on the way, and gives an object as soon as no scene to come can
        change it or an earlier one. So their order is the same as if all were added first.
        """
        start = 0
        for scene, band in arriving:
            self.add(scene, band)
            start = yield from self._settled(start, scene)
        yield from self._settled(start, math.inf)

    def _settled(self, start: int, scene: float) -> Generator[list[Part], None, int]:
        """The objects from ``start`` to the first that ``scene`` or a later one may change."""
        query = 'SELECT * FROM parts WHERE object >= ? ORDER BY object, id'
        rows, last_near = map(Part._make, self._file.execute(query, [start])), self._last_near.get
        for number, (*parts,) in groupby(rows, attrgetter('object')):
            if len(parts) > 1 or parts[0].place is not None:
                if any(last_near(part.place, -1) >= scene for part in parts):
                    return number
                parts.sort(key=_SCORE, reverse=True)
            if parts[0].score >= self._least:
                yield parts
        return self._count

    def _link(self, new: list[Part], place: int, borders: Borders) -> None:
        scene, new_boxes = new[0].scene, part_boxes(new)
        around = shapely.box(*new_boxes[:, :2].min(0) - GAP, *new_boxes[:, 2:].max(0) + GAP)
        old, old_boxes, old_shapes = list[Part](), [], []
        has_shapes = any(part.outline for part in new)
        earlier = (other for other in borders.near[place] if other in self._tallest)
        for other in (other for other in earlier if place in borders.reaching(other)):
            ours, theirs = borders.grids[place], borders.grids[other]
            parts = self._parts_in(other, moved(around, ours, theirs), scene)
            old += parts
            boxes = shapely.box(*part_boxes(parts).T)
            old_boxes.append(shapely.bounds(between_grids(boxes, theirs, ours)))
            if has_shapes:
                old_shapes.append(polygonal(between_grids(part_shapes(parts), theirs, ours)))
        if not old:
            return
        news, olds, similarity = similarity_of(
            _sightings(new, new_boxes, part_shapes(new) if has_shapes else None),
            _sightings(old, np.vstack(old_boxes), np.hstack(old_shapes) if has_shapes else None),
        )
        pairs = np.column_stack([news, olds])[np.lexsort((olds, news, -similarity))]
        # Two objects of one scene stay two. So do two that earlier scenes have shown whole.
        marks = defaultdict(set, {part.object: {scene} for part in new})
        for part in old:
            marks[part.object] |= {part.scene, part.joined, *[_IS_WHOLE] * (not part.cut)}
        objects = np.array([(new[one].object, old[other].object) for one, other in pairs.tolist()])
        for group in groups(objects, marks):
            self._join(group, scene)

    def _parts_in(self, place: int, area: shapely.Geometry, but_for_scene: int) -> list[Part]:
        if area.is_empty:
            return []
        left, top, right, bottom = area.bounds
        rows = self._file.execute(
            'SELECT * FROM parts WHERE place = ? AND y0 BETWEEN ? AND ? AND x0 <= ? AND x1 >= ? '
            'AND scene != ? ORDER BY y0, id',
            (place, top - self._tallest[place], bottom, right, left, but_for_scene),
        )
        return list(map(Part._make, rows))

    def _join(self, objects: list[int], scene: int) -> None:
        execute, among = self._file.execute, f'object IN ({",".join("?" * len(objects))})'
        query = f'SELECT id FROM parts WHERE {among} AND NOT cut ORDER BY score DESC, id'
        if best := execute(query, objects).fetchone():
            execute(f'DELETE FROM parts WHERE {among} AND id != ?', (*objects, *best))
        update = f'UPDATE parts SET object = ?, joined = ? WHERE {among}'
        execute(update, (min(objects), scene, *objects))
