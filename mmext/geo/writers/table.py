"""Features as the rows of a file, and those rows as GeoJSON or CSV."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import shapely

from mmext.geo.io.geometry import AS_A_GIS_SHOWS, apply_affine, to_lon_lat
from mmext.geo.stitching.features import Features
from mmext.geo.targets.boxes import centres

FIELDS = ('class', 'score', 'scene')
_AT_A_TIME = 10_000
_DIGITS = 8  # Of a degree, which is about a millimetre.
_MONTH = (
    '(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|(te|o|e)?m?ber)?'
)
# Text that a spreadsheet would turn into a number, date or boolean. Small integers are harmless.
_NOT_TEXT = re.compile(
    rf'(?!(0|[1-9]\d{{0,8}})$)(true|false|(?=.*\d)([\d\s.,:/%$()e+-]|{_MONTH}|[ap]m)+)',
    re.IGNORECASE,
)
# In some countries a spreadsheet also begins a cell after a semicolon, and even within quotes.
_FORMULA_START = re.compile(r'(^|[;\t\r\n])(?=\s*[=+\-@])')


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
    count: int = 0  # The number of features in the latest pass.

    def counted(self) -> Iterator[Features]:
        self.count = 0
        for batch in self.features():
            self.count += len(batch.shapes)
            yield batch

    def batches(self) -> Iterator[Rows]:
        held: list[Rows] = []
        for batch in self.counted():
            held.append(self._rows(batch))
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
        is_multi = any((types == shapely.GeometryType.MULTIPOLYGON).any() for types in kinds)
        return 'MultiPolygon' if is_multi else 'Polygon'

    def _rows(self, batch: Features) -> Rows:
        def placed(shapes: np.ndarray) -> np.ndarray:
            shapes = apply_affine(shapes, batch.scene.grid.transform)
            if self.is_for_gis and batch.scene.grid.is_plain:
                return apply_affine(shapes, AS_A_GIS_SHOWS)
            return to_lon_lat(shapes, batch.scene.grid.crs) if self.to_degrees else shapes

        points = placed(shapely.points(centres(shapely.bounds(batch.shapes))))
        return Rows(
            points if self.points else placed(batch.shapes),
            points,
            np.array(self.classes, object)[batch.labels],
            batch.scores.round(4),
            np.full(len(points), batch.scene.name, object),
        )


def write_list(file: TextIO, texts: Iterable[str]) -> None:
    """A JSON array, with each of these on a line."""
    file.write('[')
    for number, text in enumerate(texts):
        file.write(f'{"," * bool(number)}\n{text}')
    file.write('\n]')


def _rounded(shapes: np.ndarray) -> np.ndarray:
    return shapely.transform(shapes, lambda xy: xy.round(_DIGITS))


def write_geojson(path: Path, table: Table) -> None:
    features = (
        f'{{"type": "Feature", "properties": '
        f'{json.dumps(dict(zip(FIELDS, values, strict=True)), ensure_ascii=False)}, '
        f'"geometry": {geometry}}}'
        for rows in table.batches()
        # RFC 7946 wants outer rings to go anticlockwise, and normalize makes them go clockwise.
        for geometry, *values in zip(
            shapely.to_geojson(shapely.reverse(shapely.normalize(_rounded(rows.shapes)))),
            *rows.fields,
            strict=True,
        )
    )
    with path.open('w', encoding='utf-8') as file:
        file.write('{"type": "FeatureCollection", "name": "detections", "features": ')
        write_list(file, features)
        file.write('}\n')


def as_text(name: str) -> str:
    """With an apostrophe wherever a spreadsheet would otherwise compute or convert it."""
    guarded = _FORMULA_START.sub(r"\1'", name)
    return f"'{guarded}" if _NOT_TEXT.fullmatch(guarded) else guarded


def write_csv(path: Path, table: Table) -> None:
    # Excel takes a file for UTF-8 only if it begins with a byte order mark.
    with path.open('w', encoding='utf-8-sig', newline='') as file:
        writer = csv.writer(file)
        place = ('longitude', 'latitude') if table.to_degrees else ('x', 'y')
        writer.writerow([*FIELDS, *place, *['WKT'] * (not table.points)])
        for rows in table.batches():
            texts = {name: as_text(name) for name in {*rows.classes, *rows.scenes}}
            columns = [
                map(texts.get, rows.classes),
                rows.scores.tolist(),
                map(texts.get, rows.scenes),
                *shapely.get_coordinates(_rounded(rows.centres)).T.tolist(),
                *([] if table.points else [shapely.to_wkt(rows.shapes, _DIGITS)]),
            ]
            writer.writerows(zip(*columns, strict=True))
