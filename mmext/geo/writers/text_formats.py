"""GeoJSON and CSV."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

import numpy as np
import shapely

from .table import FIELDS, Table

_DIGITS = 8  # Of a degree, which is about a millimetre.
_MONTH = (
    '(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|(te|o|e)?m?ber)?'
)
# What a spreadsheet would turn into a number, a date or a truth value. Small whole numbers lose nothing.
_NOT_TEXT = re.compile(
    rf'(?!(0|[1-9]\d{{0,8}})$)(true|false|(?=.*\d)([\d\s.,:/%$()e+-]|{_MONTH}|[ap]m)+)',
    re.IGNORECASE,
)
# In some countries a spreadsheet also begins a cell after a semicolon, and even within quotes.
_FORMULA_START = re.compile(r'(^|[;\t\r\n])(?=\s*[=+\-@])')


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
