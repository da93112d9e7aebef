"""Refuses a file of labels on a map that has been cut short, where OGR would give part of it."""

import json
import os
import re
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from rasterio.errors import RasterioIOError

from mmext.geo.io.lengths import refuse_short
from mmext.geo.io.scene_names import file_name, public_name
from mmext.geo.io.vsi_files import with_file

_TAIL_BYTES = 1 << 16


def refuse_cut_labels(path: str) -> None:
    suffix = file_name(path).suffix
    if suffix.lower() == '.shp':
        for part in ('shp', 'shx', 'dbf'):
            part = part.upper() if suffix.isupper() else part
            sibling = re.sub(rf'\{suffix}(?=\?|$)', f'.{part}', path)
            with suppress(FileNotFoundError, RasterioIOError):  # OGR says which it cannot spare.
                with_file(sibling, partial(refuse_short, path=sibling))
    elif suffix.lower() in ('.gpkg', '.sqlite'):
        with suppress(RasterioIOError):
            with_file(path, partial(refuse_short, path=path))
    elif suffix.lower() in ('.geojsonl', '.geojsons'):
        with_file(path, partial(_check_last_line, path=path))


def _check_last_line(file: BinaryIO, path: str) -> None:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _TAIL_BYTES))
    if not file.read().rstrip(b' \t\r').endswith(b'\n'):
        file.seek(0)
        try:
            json.loads(re.split(rb'[\n\x1e]', file.read())[-1])
        except ValueError:
            raise OSError(
                f'{public_name(path)} is cut short in its last line: copy it again'
            ) from None
