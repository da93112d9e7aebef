"""Features as the rows of a file, and those rows as GeoJSON or CSV."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import shapely

from mmext.geo.io.geometry import AS_A_GIS_SHOWS, apply_affine, to_lon_lat
from mmext.geo.stitching.features import Features
from mmext.geo.targets.boxes import centres
from mmext.geo.targets.rotation import measures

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


class Schema(NamedTuple):
    layer: str
    fields: tuple[str, ...]


DETECTIONS = Schema('detections', ('class', 'score', 'scene'))
MEASURES = ('length', 'width', 'bearing')
ROTATED = Schema('detections', ('class', 'score', *MEASURES, 'scene'))
COVER = Schema('cover', ('class', 'scene'))


class Rows(NamedTuple):
    shapes: np.ndarray
    centres: np.ndarray  # As points, or None where the format has no use for them.
    classes: np.ndarray
    scores: np.ndarray
    scenes: np.ndarray
    measures: np.ndarray  # Three columns for rotated boxes, and otherwise none.

    def columns(self, schema: Schema) -> list[np.ndarray]:
        by_field = {'class': self.classes, 'score': self.scores, 'scene': self.scenes}
        by_field.update(zip(MEASURES, self.measures.T.copy(), strict=False))
        return [by_field[field] for field in schema.fields]


class HasMultiPolygon(Exception):
    """A feature does not fit the type that the file has stated."""


@dataclass
class Table:
    features: Callable[[], Iterator[Features]]
    schema: Schema
    classes: Sequence[str]
    crs: str | None
    to_degrees: bool  # Otherwise ``crs`` is that of all scenes.
    geometry_type: str  # Point, Polygon or MultiPolygon.
    is_for_gis: bool  # The format states its CRS and its geometry type.
    count: int = 0  # The features so far.

    @property
    def points(self) -> bool:
        return self.geometry_type == 'Point'

    def counted(self) -> Iterator[Features]:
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

    def _rows(self, batch: Features) -> Rows:
        def placed(shapes: np.ndarray) -> np.ndarray:
            shapes = apply_affine(shapes, batch.grid.transform)
            if self.is_for_gis and batch.grid.is_plain:
                return apply_affine(shapes, AS_A_GIS_SHOWS)
            return to_lon_lat(shapes, batch.grid.crs) if self.to_degrees else shapes

        points = np.full(len(batch.shapes), None)
        if self.points or not self.is_for_gis:
            if self.schema is COVER:  # The centre of a region may well be of another class.
                points = placed(shapely.point_on_surface(batch.shapes))
            else:
                points = placed(shapely.points(centres(shapely.bounds(batch.shapes))))
        shapes = points if self.points else placed(batch.shapes)
        is_multi = shapely.get_type_id(shapes) == shapely.GeometryType.MULTIPOLYGON
        if self.is_for_gis and self.geometry_type == 'Polygon' and is_multi.any():
            raise HasMultiPolygon
        names = {file: file.name for file in set(batch.files)}
        return Rows(
            shapes,
            points,
            np.array(self.classes, object)[batch.labels],
            batch.scores.round(4),
            np.array([names[file] for file in batch.files], object),
            measures(batch.shapes, batch.grid)
            if self.schema is ROTATED
            else np.empty((len(shapes), 0)),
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
        f'{json.dumps(dict(zip(table.schema.fields, values, strict=True)), ensure_ascii=False)}, '
        f'"geometry": {geometry}}}'
        for rows in table.batches()
        # RFC 7946 wants outer rings to go anticlockwise, and normalize makes them go clockwise.
        for geometry, *values in zip(
            shapely.to_geojson(shapely.reverse(shapely.normalize(_rounded(rows.shapes)))),
            *rows.columns(table.schema),
            strict=True,
        )
    )
    with path.open('w', encoding='utf-8') as file:
        file.write(f'{{"type": "FeatureCollection", "name": "{table.schema.layer}", "features": ')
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
        writer.writerow([*table.schema.fields, *place, *['WKT'] * (not table.points)])
        for rows in table.batches():
            texts = {name: as_text(name) for name in {*rows.classes, *rows.scenes}}
            fields = (column.tolist() for column in rows.columns(table.schema))
            columns = [
                *([texts.get(value, value) for value in column] for column in fields),
                *shapely.get_coordinates(_rounded(rows.centres)).T.tolist(),
                *([] if table.points else [shapely.to_wkt(rows.shapes, _DIGITS)]),
            ]
            writer.writerows(zip(*columns, strict=True))
