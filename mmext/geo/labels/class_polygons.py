"""Polygons as classes of pixels. Any window of them is quick to draw, however large they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import groupby

import numpy as np
import shapely
from rasterio import Affine, features

from mmext.core.options import option
from mmext.geo.io.geometry import polygonal, whole
from mmext.geo.io.grid import Grid, Window
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern, public_name

from .class_values import BACKGROUND, NO_CLASS, background_of, check_class_count
from .label_file import LabelFile, LabelOptions
from .label_source import Classes, LabelSource, Objects
from .origins import MosaicsOf
from .raster_survey import cell_area, cell_side

_IGNORED = '(ignored)'
_FEW_VERTICES = 64


@dataclass(frozen=True, eq=False)
class ClassPolygons:
    """One file's polygons in its pixels, the largest first, so that a smaller one lies on top."""

    vertices: np.ndarray
    vertex_ends: np.ndarray
    boxes: np.ndarray  # A row for each ring,
    owners: np.ndarray  # and the number of its polygon.
    numbers: np.ndarray  # Each polygon's class.
    uncovered: int  # The class of the ground that no polygon covers.

    @classmethod
    def of(
        cls, outlines: np.ndarray, numbers: np.ndarray, uncovered: int, grid: Grid
    ) -> 'ClassPolygons':
        polygons, origins = shapely.get_parts(outlines, return_index=True)
        order = np.argsort(-shapely.area(polygons), kind='stable')
        rings, owners = shapely.get_rings(polygons[order], return_index=True)
        boxes, window = shapely.bounds(rings), (0, 0, grid.width, grid.height)
        near = _meets(boxes, window)
        rings = rings[near]
        # Each of a thousand scenes would keep all of a polygon that covers them all.
        for ring in np.flatnonzero(shapely.get_num_coordinates(rings) > _FEW_VERTICES):
            rings[ring] = shapely.linearrings(
                _thinned(shapely.get_coordinates(rings[ring]), window)
            )
        ends = np.concatenate([[0], np.cumsum(shapely.get_num_coordinates(rings))])
        arrays = shapely.get_coordinates(rings), ends, boxes[near], owners[near]
        return cls(*arrays, numbers[origins[order]].astype(np.uint8), uncovered)

    @property
    def digest(self) -> str:
        parts = (np.asarray(part).tobytes() for part in vars(self).values())
        return blake2b(b''.join(parts)).hexdigest()

    def moved(self, source: Grid, target: Grid) -> 'ClassPolygons':
        """To the pixels of a grid with the same CRS and direction."""
        if source == target:
            return self
        a, _, c, _, e, f = (~target.transform * source.transform)[:6]
        boxes = self.boxes * (a, e, a, e) + (c, f, c, f)
        return replace(self, vertices=self.vertices * (a, e) + (c, f), boxes=boxes)

    def draw(self, window: Window, step: int = 1) -> np.ndarray:
        """The class at each pixel's centre. With a ``step``, that of any polygon in each cell."""
        col, row, width, height = window
        shapes, ends = [], self.vertex_ends
        near = np.flatnonzero(_meets(self.boxes, window)).tolist()
        for owner, own in groupby(near, self.owners.item):
            rings = [_thinned(self.vertices[ends[n] : ends[n + 1]], window).tolist() for n in own]
            number = self.numbers.item(owner)
            if step == 1 or number != NO_CLASS:
                shapes.append((dict(type='Polygon', coordinates=rings), number))
        pixels = np.full((-(-height // step), -(-width // step)), self.uncovered, np.uint8)
        if shapes:
            place = Affine(step, 0, col, 0, step, row)
            features.rasterize(shapes, out=pixels, transform=place, all_touched=step > 1)
        return pixels

    def ground(self, grid: Grid) -> shapely.Geometry:
        """The ground that has a class, to within a cell."""
        if self.uncovered != NO_CLASS:
            return whole(grid)
        side = cell_side(grid.width, grid.height)
        cells = self.draw((0, 0, grid.width, grid.height), side) != NO_CLASS
        return polygonal(cell_area(cells, side) & whole(grid))


def _meets(boxes: np.ndarray, window: Window) -> np.ndarray:
    col, row, width, height = window
    return ((boxes[:, :2] < (col + width, row + height)) & (boxes[:, 2:] > (col, row))).all(axis=1)


def _thinned(ring: np.ndarray, window: Window) -> np.ndarray:
    """A ring that encloses the same pixels of the window, without most vertices outside it.

    A vertex can go if it and both its neighbours lie beyond the same side. Unlike clipping, that
    computes no new vertex, and takes a ring that touches itself.
    """
    col, row, width, height = window
    sides = (0, np.less, col), (0, np.greater, col + width)
    for axis, beyond, limit in (*sides, (1, np.less, row), (1, np.greater, row + height)):
        if len(ring) > _FEW_VERTICES:
            is_out, keep = beyond(ring[:, axis], limit), np.ones(len(ring), bool)
            keep[2:-2] = ~(is_out[1:-3] & is_out[2:-2] & is_out[3:-1])
            ring = ring[keep]
    return ring


class PolygonSource(LabelSource):
    """Call ``polygons`` for every scene, and then ``conclude``."""

    def __init__(
        self,
        patterns: Sequence[FilePattern],
        scenes: Sequence[Scene],
        classes: Sequence[str | int],
        options: LabelOptions,
        mosaics_of: MosaicsOf,
        class_map: Mapping | None = None,
    ) -> None:
        check_class_count(classes)
        self._background = background_of(classes)
        # Labels that give no class, or give it by its number, do not count the background.
        numbers = sorted(range(len(classes)), key=lambda number: number == self._background)
        names = [classes[number] for number in numbers]
        super().__init__(
            patterns,
            scenes,
            names[: len(names) - (self._background is not None)],
            options,
            mosaics_of,
        )
        Classes(classes, class_map)  # Its error lists the classes as the user has them.
        targets = {name: _IGNORED if to is None else to for name, to in (class_map or {}).items()}
        self._classes = Classes([*names, _IGNORED], targets)
        need_field = self._options.need_field or bool(class_map)
        self._options = self._options._replace(need_field=need_field, mapped=self._classes.mapped)
        self._mask_numbers, self._has_file = np.array([*numbers, NO_CLASS]), False

    def polygons(self, scene: Scene) -> ClassPolygons | None:
        """None for a scene that no file labels: that does not make it background."""
        self._has_file = False
        objects = self.objects(scene)
        if not self._has_file:
            return None
        numbers = np.where(objects.crowd, NO_CLASS, self._mask_numbers[objects.labels])
        uncovered = NO_CLASS if self._background is None else self._background
        return ClassPolygons.of(objects.outlines, numbers, uncovered, scene.grid)

    def _objects_of(self, file: LabelFile, scene: Scene) -> Objects:
        name = public_name(file.path)
        if (shapely.get_dimensions(file.labels.geometries) == 0).any():
            raise ValueError(
                f'{name} has points, which give no mask: buffer them into polygons, or detect them '
                'as boxes'
            )
        if others := sorted(set(self._other_names) - {''}):
            merged = self._classes.names[-2] if self._background is None else BACKGROUND
            raise ValueError(
                f'{name} has polygons of {others[:20]}, which are not among the classes: add them '
                f'there, check {option("label_field")}, or add to class_map {{{others[0]!r}: '
                f'{merged!r}}} to count them as that class, or {{{others[0]!r}: None}} to ignore '
                'their pixels'
            )
        objects = super()._objects_of(file, scene)
        # A file of many images says nothing of those that it does not list.
        self._has_file |= bool(len(objects.labels)) or not file.unlisted
        return objects
