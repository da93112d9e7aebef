"""Makes a metric count each object once, however many scenes of a mosaic show it.

Each label and each detection ends up in one scene. A detection joins its nearest label's scene.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import shapely

from mmext.geo.io.geometry import between_grids, polygonal
from mmext.geo.io.grid import Grid
from mmext.geo.stitching.footprints import Footprints
from mmext.geo.stitching.merge import Detections, on_ground
from mmext.geo.stitching.object_store import ObjectStore, SceneObjects
from mmext.geo.stitching.seams import Borders, Sightings, groups, similarity_of
from mmext.geo.targets.boxes import area, centres, iou, touching
from mmext.geo.targets.rotation import fitted_rectangles, rectangles
from mmext.geo.targets.shapes import ShapeKind, bounds_of, or_boxes, shape_iou, union

from .average_precision import GroundTruth

Row = tuple[int, int]  # A scene's number, and a row of its arrays.


class WholeScene(NamedTuple):
    path: str
    grid: Grid
    truth: GroundTruth
    centres: np.ndarray  # Of the labels.
    found: Detections
    id: int
    windows: np.ndarray  # Of its tiles.
    mosaic: int
    ground: shapely.Geometry | None  # The scored part of the scene, under an aoi or a split.
    # Until the scenes are joined: the labels' ``TileIndex.object_extents``, and the cut detections.
    extents: np.ndarray
    cut: np.ndarray
    files: np.ndarray  # The frames of a surface's files. A lone scene has none.
    kind: ShapeKind


def _moved(boxes: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    shapes = between_grids(shapely.box(*boxes.reshape(-1, 4).T), source, target)
    return shapely.bounds(shapes).reshape(boxes.shape)


class _Seams:
    def __init__(self, borders: Borders) -> None:
        self.grids = [borders.grids[place] for place in borders.place_of]
        self.near = [
            [n for near in borders.near[place] for n in borders.scenes_in[near] if n != number]
            for number, place in enumerate(borders.place_of)
        ]
        self.borders = borders

    def rows_near(self, scene: int, boxes: np.ndarray) -> np.ndarray:
        shared = self.borders.shared(self.borders.place_of[scene])
        return np.flatnonzero(shapely.intersects(shared, shapely.box(*boxes.T)))


def same_labels(borders: Borders, labels: Sequence[Sightings]) -> list[list[Row]]:
    """The groups of labels that are one object. Their boxes may reach beyond their scene."""
    seams, pairs = _Seams(borders), []
    rows = [seams.rows_near(number, scene.boxes) for number, scene in enumerate(labels)]
    near = [Sightings(*(part[rows[n]] for part in scene[:3])) for n, scene in enumerate(labels)]
    for one, others in enumerate(seams.near):
        for other in (other for other in others if other > one):
            boxes = _moved(near[other].boxes, seams.grids[other], seams.grids[one])
            found = similarity_of(near[one], near[other]._replace(boxes=boxes))
            for ours, theirs, similarity in zip(*(part.tolist() for part in found), strict=True):
                pairs.append((-similarity, (one, rows[one][ours]), (other, rows[other][theirs])))
    members = sorted({member for pair in pairs for member in pair[1:]})
    numbers = {member: number for number, member in enumerate(members)}
    links = np.array([(numbers[a], numbers[b]) for _, a, b in sorted(pairs)], int)
    marks = {number: {member[0]} for number, member in enumerate(members)}
    return [sorted(members[number] for number in group) for group in groups(links, marks)]


def joined(
    scenes: Sequence[WholeScene], score_thr: float = 0, as_footprints: bool = False
) -> list[WholeScene]:
    """Each object once, if on scored ground. The detections are ``predict``'s at ``score_thr``.

    Args:
        as_footprints: A mask model's outlines are those of its map, and not its masks.
    """
    borders = Borders([scene.grid for scene in scenes], [scene.mosaic for scene in scenes])
    seams, has_seams = _Seams(borders), any(borders.near)
    if has_seams:
        scenes = _join_found(_join_labels(scenes, borders), seams, score_thr)
    scenes = [_on_its_ground(scenes, number, seams.near[number]) for number in range(len(scenes))]
    if scenes[0].kind == 'rotated':
        scenes = list(map(_with_rectangles, scenes))
    elif scenes[0].kind == 'outlines' and as_footprints:
        scenes = _with_footprints(scenes, borders)
    return _by_their_labels(scenes, seams) if has_seams else scenes


def _with_rectangles(scene: WholeScene) -> WholeScene:
    true = rectangles(cast(np.ndarray, scene.truth.outlines))
    found = fitted_rectangles(or_boxes(cast(np.ndarray, scene.found.outlines), scene.found.boxes))
    return scene._replace(
        truth=replace(scene.truth, boxes=bounds_of(true), outlines=true, areas=shapely.area(true)),
        found=replace(scene.found, boxes=bounds_of(found), outlines=found),
    )


def _with_footprints(scenes: Sequence[WholeScene], borders: Borders) -> list[WholeScene]:
    with closing(sqlite3.connect(':memory:')) as file:
        footprints = Footprints(file, borders)
        for number, found in enumerate(scene.found for scene in scenes):
            shapes = or_boxes(cast(np.ndarray, found.outlines), found.boxes)
            footprints.add(number, shapes, found.labels, found.scores)
        footprints.settle()
        shapes = shapely.from_wkb(np.array([row[3] for row in footprints.rows()], object))
    ends, new = np.cumsum([len(scene.found.scores) for scene in scenes]), []
    for scene, own in zip(scenes, np.split(shapes, ends[:-1]), strict=True):
        found = replace(scene.found, boxes=bounds_of(own), outlines=own)
        new.append(scene._replace(found=found.take(shapely.is_geometry(own))))
    return new


def _on_its_ground(scenes: Sequence[WholeScene], number: int, near: list[int]) -> WholeScene:
    """An object counts by its centre, which may lie in the next scene."""
    scene = scenes[number]
    if scene.ground is None:
        return scene
    grounds = [(scenes[n].ground, scenes[n].grid) for n in near if scenes[n].ground is not None]

    def is_scored(points: np.ndarray) -> np.ndarray:
        inside = on_ground(points, scene.ground)
        for ground, grid in grounds:
            places = between_grids(shapely.points(points[~inside]), scene.grid, grid)
            inside[~inside] = on_ground(shapely.get_coordinates(places), ground)
        return inside

    truth = replace(scene.truth, crowd=scene.truth.crowd | ~is_scored(scene.centres))
    found = scene.found.take(is_scored(np.nan_to_num(centres(scene.found.boxes))))
    return scene._replace(truth=truth, found=found)


def _join_labels(scenes: Sequence[WholeScene], borders: Borders) -> list[WholeScene]:
    sightings = [Sightings(s.extents[:, :4], s.truth.labels, s.extents[:, 6] > 0) for s in scenes]
    new = [
        s._replace(truth=s.truth.take(np.arange(len(s.centres))), centres=s.centres.copy())
        for s in scenes
    ]
    kept = [np.ones(len(scene.centres), bool) for scene in scenes]
    for group in same_labels(borders, sightings):
        shown, crowd, clipped = np.array([scenes[n].extents[row, 4:] for n, row in group]).T
        home, best = group[np.lexsort((-shown, clipped, crowd))[0]]
        truth, grid = new[home].truth, scenes[home].grid
        for number, row in group:
            kept[number][row] = (number, row) == (home, best)
        extent = scenes[home].extents[best]
        if not extent[6] and np.allclose(extent[:4], truth.boxes[best], 0, 0.1):
            continue  # That scene shows all of it.
        boxes = np.array([_moved(scenes[n].truth.boxes[r], scenes[n].grid, grid) for n, r in group])
        whole = _around(boxes)
        if np.allclose(new[home].centres[best], centres(truth.boxes[[best]])):  # Not a point label.
            new[home].centres[best] = centres(whole[None])
        if truth.areas is not None:
            truth.areas[best] *= area(whole[None])[0] / max(area(truth.boxes[[best]])[0], 1e-9)
        # Parts that are each too small to count may together be enough.
        enough = shown.sum() * min(1, area(whole[None])[0] / max(area(boxes).sum(), 1e-9)) >= 1
        truth.boxes[best], truth.crowd[best] = whole, crowd.all() or not enough
        if truth.outlines is not None:
            parts = (
                _shapes_on(grid, scenes[n].truth.take(np.array([r])), scenes[n]) for n, r in group
            )
            truth.outlines[best] = union(np.hstack(list(parts)))
    return [
        scene._replace(truth=scene.truth.take(rows), centres=scene.centres[rows])
        for scene, rows in zip(new, kept, strict=True)
    ]


def _around(boxes: np.ndarray) -> np.ndarray:
    return np.r_[boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)]


def _join_found(scenes: list[WholeScene], seams: _Seams, score_thr: float) -> list[WholeScene]:
    given: list[Row] = []
    new = [scene.found.take(np.arange(len(scene.cut))) for scene in scenes]
    kept = [np.ones(len(scene.cut), bool) for scene in scenes]
    with closing(sqlite3.connect(':memory:')) as file:
        object_store = ObjectStore(file, seams.borders, score_thr)
        for number, (found, cut) in enumerate((scene.found, scene.cut) for scene in scenes):
            rows = seams.rows_near(number, found.boxes)
            kept[number][rows] = False
            rows = rows[cut[rows] | (found.scores[rows] >= np.float32(score_thr))]
            at_seams = SceneObjects(found.take(rows), cut[rows])
            object_store.add(number, at_seams)
            given += [(number, row) for row in rows.tolist()]
        objects = [[given[part.id] for part in parts] for parts in object_store.objects()]
    for group in objects:
        (home, best), grid = group[0], scenes[group[0][0]].grid
        kept[home][best] = True
        if len(group) > 1:
            parts = [_found_on(grid, scenes[n], np.array([row])) for n, row in group]
            new[home].boxes[best] = _around(np.vstack([part.boxes for part in parts]))
            if (outlines := new[home].outlines) is not None:
                outlines[best] = union(cast(np.ndarray, Detections.joined(parts).outlines))
    return [s._replace(found=f.take(rows)) for s, f, rows in zip(scenes, new, kept, strict=True)]


def _shapes_on(grid: Grid, objects: GroundTruth | Detections, scene: WholeScene) -> np.ndarray:
    return polygonal(between_grids(cast(np.ndarray, objects.outlines), scene.grid, grid))


def _found_on(grid: Grid, scene: WholeScene, rows: np.ndarray) -> Detections:
    found = scene.found.take(rows)
    if found.outlines is not None:
        found.outlines = _shapes_on(grid, found, scene)
    return replace(found, boxes=_moved(found.boxes, scene.grid, grid))


def _by_their_labels(scenes: list[WholeScene], seams: _Seams) -> list[WholeScene]:
    parts = defaultdict(list)
    at_seams = [
        scene.truth.take(seams.rows_near(number, _reach(scene.truth.boxes)))
        for number, scene in enumerate(scenes)
    ]
    for number, scene in enumerate(scenes):
        found, homes = scene.found, np.full(len(scene.found.scores), number)
        if others := seams.near[number]:
            truths = [scene.truth, *(at_seams[other] for other in others)]
            owners = np.repeat([number, *others], [len(truth.labels) for truth in truths])
            grids = (scenes[owner].grid for owner in (number, *others))
            boxes = [
                _moved(t.boxes, grid, scene.grid) for t, grid in zip(truths, grids, strict=True)
            ]
            labels = np.concatenate([truth.labels for truth in truths])
            near = GroundTruth(np.vstack(boxes), labels, np.zeros(len(labels), bool))
            if found.outlines is not None:
                own = zip(truths, (number, *others), strict=True)
                near.outlines = np.hstack([_shapes_on(scene.grid, t, scenes[n]) for t, n in own])
            guess, real = _nearest(found, near)
            homes[guess] = owners[real]
        for home in {number, *homes.tolist()}:
            rows = np.flatnonzero(homes == home)
            part = found.take(rows) if home == number else _found_on(scenes[home].grid, scene, rows)
            parts[home].append(part)
    return [scene._replace(found=Detections.joined(parts[n])) for n, scene in enumerate(scenes)]


def _reach(boxes: np.ndarray) -> np.ndarray:
    """Three times as wide: a detection that is near enough to a point need not touch its box."""
    return 2 * boxes - boxes[:, [2, 3, 0, 1]]


def _nearest(found: Detections, truth: GroundTruth) -> np.ndarray:
    """Two rows: detections, and the label of its class that each overlaps most or is nearest."""
    pairs = touching(found.boxes, _reach(truth.boxes))
    guess, real = pairs = pairs[:, found.labels[pairs[0]] == truth.labels[pairs[1]]]
    first, second = found.boxes[guess], truth.boxes[real]
    overlap = iou(first, second)
    if found.outlines is not None and truth.outlines is not None:
        overlap = shape_iou(found.outlines[guess], truth.outlines[real])
    distances = np.linalg.norm(centres(first) - centres(second), axis=1)
    order = np.lexsort((real, distances, -overlap, guess))
    return pairs[:, order[np.diff(guess[order], prepend=-1) > 0]]
