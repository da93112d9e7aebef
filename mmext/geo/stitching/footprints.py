"""Makes a mask model's outlines fit for a map: with few vertices, and clear of their neighbours."""

import sqlite3
from collections.abc import Iterator, Sequence

import numpy as np
import shapely
from shapely import affinity

from mmext.geo.io.geometry import between_grids, polygonal

from .seams import Borders

_LEAST_PART, _LEAST_HOLE = 0.2, 0.02  # Of the largest part's area. Smaller ones are specks.
# In pixels. A pixel's steps stray up to 1.41 from a straight line.
_TOLERANCES, _TOLERANCE_PER_SIDE = (1.5, 8), 0.07
_SHORT_SIDE, _LEAST_SINE = 0.5, 0.87  # The latter allows for 30 degrees off a right angle.
_RECTANGULAR = 0.86  # An IoU. A circle has 0.83 with a square of its area.
_MOST_DENT = 0.2  # Of a rectangle's shorter side.
_GAP = 0.2  # In pixels, so that neighbours stay apart once they are reprojected and rounded.
_SLIVER = 1
_LEAST_LEFT = 0.5  # An outline of which its neighbours leave less is a second sight of them.
_NESTED_SIZE, _NESTED_COVER = 0.5, 0.7
_SCHEMA = """
CREATE TABLE IF NOT EXISTS footprints (id INTEGER PRIMARY KEY, scene, label, score, outline);
CREATE VIRTUAL TABLE IF NOT EXISTS taken USING rtree(id, scene0, scene1, x0, x1, y0, y1);
"""


def simplified(outline: shapely.Geometry) -> shapely.Geometry:
    """Without specks and steps, and of the same area. What is nearly a rectangle becomes one."""
    parts = _large_parts(outline)
    return parts[0] if not parts[0].area else _valid([_straightened(part) for part in parts])


def _valid(parts: Sequence[shapely.Geometry]) -> shapely.Geometry:
    is_plain = len(parts) == 1 and parts[0].is_valid
    return parts[0] if is_plain else shapely.union_all(polygonal(np.array(parts, object)))


def _large_parts(outline: shapely.Geometry) -> np.ndarray:
    parts = shapely.get_parts(outline)
    areas = shapely.area(parts)
    return parts[areas >= _LEAST_PART * areas.max()] if len(parts) else np.array([outline])


def _straightened(part: shapely.Polygon) -> shapely.Geometry:
    holes = [
        ring for ring in part.interiors if shapely.Polygon(ring).area > _LEAST_HOLE * part.area
    ]
    part = shapely.Polygon(part.exterior, holes)
    if shapely.get_num_coordinates(part) == 5:
        return part
    if not holes and (rectangle := _rectangle_for(part)):
        return rectangle
    simple = part.simplify(_tolerance(part))
    rings = [_sharpened(shapely.get_coordinates(ring)[:-1]) for ring in shapely.get_rings(simple)]
    if (sharp := shapely.Polygon(rings[0], rings[1:])).is_valid:
        simple = sharp
    # Cutting corners shrinks a convex outline, so the sides move back out.
    restored = simple.buffer((part.area - simple.area) / simple.length, join_style='mitre')
    return restored if restored.area else simple


def _tolerance(shape: shapely.Geometry) -> float:
    by_size, by_width = _TOLERANCE_PER_SIDE * shape.area**0.5, shape.area / shape.length / 2
    return float(np.clip(min(by_size, by_width), *_TOLERANCES))


def _sharpened(ring: np.ndarray) -> np.ndarray:
    """Puts a corner in the place of each short side between two long ones that stand square."""
    while len(ring) > 4:
        sides = np.roll(ring, -1, axis=0) - ring
        before, after = np.roll(sides, 1, axis=0), np.roll(sides, -1, axis=0)
        own, *others = np.linalg.norm([sides, before, after], axis=2).clip(1e-9)
        turns = _cross(before, after)
        is_cut_corner = (_cross(before, sides) * turns > 0) & (_cross(sides, after) * turns > 0)
        is_square = abs(turns) > _LEAST_SINE * np.prod(others, axis=0)
        shares = np.where(is_cut_corner & is_square, own / np.min(others, axis=0), np.inf)
        if shares[n := shares.argmin()] > _SHORT_SIDE:
            break
        ring[n] += before[n] * _cross(sides, after)[n] / turns[n]
        ring = np.delete(ring, (n + 1) % len(ring), axis=0)
    return ring


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0]


def _rectangle_for(part: shapely.Polygon) -> shapely.Polygon | None:
    """A model rounds off the corners that most built things have."""
    around = shapely.oriented_envelope(part)
    sides = np.linalg.norm(np.diff(shapely.get_coordinates(around)[:3], axis=0), axis=1)
    # The same inset on all sides gives it the part's area.
    spare = max(0, around.area - part.area)
    inset = (sides.sum() - np.sqrt(sides.sum() ** 2 - 4 * spare)) / 4
    fitted = around.buffer(-inset, join_style='mitre') if inset > 1e-6 else around
    if not fitted.area:
        return None
    fitted = affinity.translate(
        fitted, *np.subtract(*(s.centroid.coords[0] for s in (part, fitted)))
    )
    shared = (fitted & part).area
    is_like = shared >= _RECTANGULAR * (fitted.area + part.area - shared)
    most = max(_TOLERANCES[0], _MOST_DENT * sides.min())
    return fitted if is_like and fitted.hausdorff_distance(part) <= most else None


def _claimed(shape: shapely.Geometry, stronger: np.ndarray) -> shapely.Geometry:
    near = stronger[shapely.distance(stronger, shape) < _GAP / 2]
    return shapely.union_all(shapely.buffer(near, _GAP, join_style='mitre'))


def trimmed(shape: shapely.Geometry, stronger: np.ndarray) -> shapely.Geometry | None:
    """What the ``stronger`` outlines leave of it, or None if that is too little."""
    if (taken := _claimed(shape, stronger)).is_empty:
        return shape
    rest = shape - taken
    if rest.area < _LEAST_LEFT * shape.area:
        return None
    opened = rest.buffer(-_SLIVER, join_style='mitre').buffer(_SLIVER, join_style='mitre')
    if opened.area > _LEAST_LEFT * shape.area:
        rest = opened.simplify(_tolerance(opened) / 2) - taken
    return _valid(list(_large_parts(rest))).simplify(_GAP / 4)


def _are_nested(shape: shapely.Geometry, others: np.ndarray) -> np.ndarray:
    """As a solar panel and its roof are, or a car and its car park."""
    small, large = np.sort([np.full(len(others), shape.area), shapely.area(others)], axis=0)
    shared = shapely.area(shapely.intersection(others, shape))
    return (small < _NESTED_SIZE * large) & (shared > _NESTED_COVER * small)


class Footprints:
    """Where outlines overlap, the one with the higher score keeps the ground.

    So a higher threshold leaves out some, and changes none of the others. They wait in ``file``,
    since the last scene may have the strongest. ``borders`` is None if each scene stands alone.
    """

    def __init__(self, file: sqlite3.Connection, borders: Borders | None) -> None:
        self._file, self._borders = file, borders
        for statement in _SCHEMA.strip().splitlines():
            file.execute(statement)

    def __bool__(self) -> bool:
        return self._file.execute('SELECT 1 FROM taken').fetchone() is not None

    def add(self, scene: int, shapes: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> None:
        """``shapes`` are in the scene's pixels."""
        rows = zip(labels.tolist(), scores.tolist(), shapes, strict=True)
        self._file.executemany(
            'INSERT INTO footprints VALUES (NULL, ?, ?, ?, ?)',
            ((scene, label, score, _stored(shape)) for label, score, shape in rows),
        )

    def settle(self) -> None:
        execute = self._file.execute
        for number, scene, label, _, outline in execute(
            'SELECT * FROM footprints WHERE outline IS NOT NULL ORDER BY score DESC, id'
        ):
            shape = shapely.from_wkb(outline)
            if (rest := trimmed(shape, self._stronger(scene, shape, label))) is not shape:
                if rest:  # Its straightened sides may reach a neighbour that it was clear of.
                    rest = rest - _claimed(rest, self._stronger(scene, rest, label))
                execute(
                    'UPDATE footprints SET outline = ? WHERE id = ?', (rest and rest.wkb, number)
                )
            if rest:
                x0, y0, x1, y1 = rest.bounds
                place = number, scene, scene, x0, x1, y0, y1
                execute('INSERT INTO taken VALUES (?, ?, ?, ?, ?, ?, ?)', place)

    def rows(self) -> Iterator[tuple[int, int, float, bytes | None]]:
        """The scene, label, score and outline of each, in their order. None is left out of a map."""
        return self._file.execute('SELECT scene, label, score, outline FROM footprints ORDER BY id')

    def _stronger(self, scene: int, shape: shapely.Geometry, label: int) -> np.ndarray:
        shapes, labels = self._taken(scene, shape)
        if borders := self._borders:
            place = borders.place_of[scene]
            is_near = borders.near[place] and borders.shared(place).intersects(shape)
            for near in borders.reaching(place) if is_near else ():
                ours, theirs = borders.grids[place], borders.grids[near]
                there = between_grids(np.array([shape]), ours, theirs)[0]
                for other in (other for other in borders.scenes_in[near] if other != scene):
                    found, classes = self._taken(other, there)
                    shapes = np.r_[shapes, polygonal(between_grids(found, theirs, ours))]
                    labels = np.r_[labels, classes]
        may_nest = labels != label
        may_nest[may_nest] = _are_nested(shape, shapes[may_nest])
        return shapes[~may_nest]

    def _taken(self, scene: int, shape: shapely.Geometry) -> tuple[np.ndarray, np.ndarray]:
        rows = self._file.execute(
            'SELECT outline, label FROM taken CROSS JOIN footprints USING (id) WHERE scene0 <= ?1 AND '
            'scene1 >= ?1 AND x1 >= ?2 AND y1 >= ?3 AND x0 <= ?4 AND y0 <= ?5 ORDER BY score, id',
            (scene, *np.add(shape.bounds, (-_GAP, -_GAP, _GAP, _GAP)).tolist()),
        ).fetchall()
        outlines, labels = np.array(rows, object).reshape(-1, 2).T
        return shapely.from_wkb(outlines), labels.astype(int)


def _stored(shape: shapely.Geometry | None) -> bytes | None:
    return simplified(shape).wkb if shape and shape.area else None
