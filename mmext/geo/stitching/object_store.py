"""Keeps all scenes' objects on the disk, and joins those that several scenes show.

An object is the best sighting that is not cut, or else all its parts. Other sightings are dropped.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import shapely

from mmext.geo.io.geometry import between_grids, moved

from .merge import Detections
from .seams import GAP, Borders, Sightings, groups, similarity_of

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE parts (
    id INTEGER PRIMARY KEY, object, scene, x0, y0, x1, y1, label, score, cut, outline,
    place,  -- Null if no other scene is near it.
    joined  -- The last scene that has added to its object.
);
CREATE INDEX of_object ON parts (object);
CREATE INDEX in_place ON parts (place, y0) WHERE place IS NOT NULL;
"""
_IS_WHOLE = -1  # A mark beside the scenes' numbers.


class SceneObjects(NamedTuple):
    """In the scene's pixels."""

    found: Detections
    cut: np.ndarray  # Another scene may show more of it.
    outlines: np.ndarray  # As WKB, or None.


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
    cut: bool
    outline: bytes | None
    place: int | None
    joined: int


def part_boxes(parts: list[Part]) -> np.ndarray:
    return np.reshape([(part.x0, part.y0, part.x1, part.y1) for part in parts], (-1, 4))


def _sightings(parts: list[Part], boxes: np.ndarray) -> Sightings:
    labels, cut = np.array([(part.label, part.cut) for part in parts]).T
    return Sightings(boxes, labels, cut > 0)


class ObjectStore:
    """``borders`` is None if each scene stands alone."""

    def __init__(self, file: sqlite3.Connection, borders: Borders | None, score_thr: float) -> None:
        self._file, self._borders, self._least = file, borders, float(np.float32(score_thr))
        self._tallest: dict[int, float] = {}  # The height of the tallest part in each place.
        self._count, self.has_outlines = 0, False
        file.executescript(_SCHEMA)

    def add(self, scene: int, bands: Iterable[SceneObjects]) -> None:
        place = self._borders.place_of[scene] if self._borders else 0
        shared = self._borders.shared(place) if self._borders else shapely.Polygon()
        for found, cut, outlines in bands:
            is_near = shapely.intersects(shared, shapely.box(*found.boxes.T))
            kept = is_near | (found.scores >= self._least)
            places = np.where(is_near, place, np.array(None))
            columns = (*found.boxes.T, found.labels, found.scores, cut, outlines, places)
            values = zip(*(column[kept].tolist() for column in columns), strict=True)
            parts = [
                Part._make((number, number, scene, *row, scene))
                for number, row in enumerate(values, self._count)
            ]
            self._count += len(parts)
            self.has_outlines |= any(outlines[kept])
            self._file.executemany(f'INSERT INTO parts VALUES ({",".join("?" * 13)})', parts)
            if self._borders and (new := [part for part in parts if part.place is not None]):
                self._link(new, place, self._borders)
                tallest = max(part.y1 - part.y0 for part in new)
                self._tallest[place] = max(tallest, self._tallest.get(place, 0))

    def objects(self) -> Iterator[list[Part]]:
        """The parts of each object that reaches the threshold, the best first."""
        rows = map(Part._make, self._file.execute('SELECT * FROM parts ORDER BY object, id'))
        for _, group in groupby(rows, lambda part: part.object):
            parts = sorted(group, key=lambda part: -part.score)
            if parts[0].score >= self._least:
                yield parts

    def _link(self, new: list[Part], place: int, borders: Borders) -> None:
        scene, new_boxes = new[0].scene, part_boxes(new)
        around = shapely.box(*new_boxes[:, :2].min(0) - GAP, *new_boxes[:, 2:].max(0) + GAP)
        old, old_boxes = list[Part](), []
        for other in (other for other in borders.near[place] if other in self._tallest):
            ours, theirs = borders.grids[place], borders.grids[other]
            parts = self._parts_in(other, moved(around, ours, theirs), scene)
            old += parts
            boxes = shapely.box(*part_boxes(parts).T)
            old_boxes.append(shapely.bounds(between_grids(boxes, theirs, ours)))
        if not old:
            return
        sightings = _sightings(new, new_boxes), _sightings(old, np.vstack(old_boxes))
        news, olds, similarity = similarity_of(*sightings)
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
