"""Features as the rows of a file: in its CRS, with their names."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import shapely

from mmext.geo.io.geometry import AS_A_GIS_SHOWS, apply_affine, to_lon_lat
from mmext.geo.stitching.features import Features
from mmext.geo.targets.boxes import centres

FIELDS = ('class', 'score', 'scene')
_AT_A_TIME = 10_000


class Rows(NamedTuple):
    shapes: np.ndarray
    centres: np.ndarray  # As points.
    classes: np.ndarray
    scores: np.ndarray
    scenes: np.ndarray

    @property
    def fields(self) -> list[np.ndarray]:
        return [self.classes, self.scores, self.scenes]


@dataclass
class Table:
    features: Callable[[], Iterator[Features]]
    classes: Sequence[str]
    crs: str | None
    to_degrees: bool  # Otherwise ``crs`` is that of all scenes.
    points: bool
    has_outlines: bool
    is_for_gis: bool = False
    count: int = 0  # Of the features that the last pass has given.

    def counted(self) -> Iterator[Features]:
        self.count = 0
        for some in self.features():
            self.count += len(some.shapes)
            yield some

    def batches(self) -> Iterator[Rows]:
        held: list[Rows] = []
        for some in self.counted():
            held.append(self._rows(some))
            if sum(len(rows.shapes) for rows in held) >= _AT_A_TIME:
                yield Rows(*map(np.concatenate, zip(*held, strict=True)))
                held = []
        if held:
            yield Rows(*map(np.concatenate, zip(*held, strict=True)))

    @cached_property
    def geometry_type(self) -> str:
        if self.points:
            return 'Point'
        if not (self.has_outlines or self.to_degrees):  # The antimeridian may cut a box in two.
            return 'Polygon'
        kinds = (shapely.get_type_id(rows.shapes) for rows in self.batches())
        is_multi = any((own == shapely.GeometryType.MULTIPOLYGON).any() for own in kinds)
        return 'MultiPolygon' if is_multi else 'Polygon'

    def _rows(self, some: Features) -> Rows:
        def placed(shapes: np.ndarray) -> np.ndarray:
            shapes = apply_affine(shapes, some.scene.grid.transform)
            if self.is_for_gis and some.scene.grid.is_plain:
                return apply_affine(shapes, AS_A_GIS_SHOWS)
            return to_lon_lat(shapes, some.scene.grid.crs) if self.to_degrees else shapes

        points = placed(shapely.points(centres(shapely.bounds(some.shapes))))
        return Rows(
            points if self.points else placed(some.shapes),
            points,
            np.array(self.classes, object)[some.labels],
            some.scores.round(4),
            np.full(len(points), some.scene.name, object),
        )
