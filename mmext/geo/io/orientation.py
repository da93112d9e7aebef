"""Turns a photograph upright by its EXIF orientation, as mmdet's loader does. GDAL does not."""

import io
import struct
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.Image import Exif
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile
from rasterio import Affine
from rasterio.io import DatasetReader

from .grid import Grid, Window
from .vsi_files import open_file

_TAG = 0x0112


class Orientation(NamedTuple):
    """The way from stored to upright pixels: reverse the columns, the rows, and then transpose."""

    columns_reversed: bool = False
    rows_reversed: bool = False
    transposed: bool = False

    @classmethod
    def of(cls, raster: DatasetReader) -> 'Orientation':
        code = _code(raster)
        return cls(code in (2, 3, 7, 8), code in (3, 4, 6, 7), code in (5, 6, 7, 8))

    def size(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.transposed else (width, height)

    def grid(self, stored: Grid) -> Grid:
        """The upright pixels, each still at its place on the ground."""
        a, c = (-1, stored.width) if self.columns_reversed else (1, 0)
        e, f = (-1, stored.height) if self.rows_reversed else (1, 0)
        back = Affine(0, a, c, e, 0, f) if self.transposed else Affine(a, 0, c, 0, e, f)
        return Grid(*self.size(stored.width, stored.height), stored.transform * back, stored.crs)

    def stored_window(self, window: Window, width: int, height: int) -> Window:
        """``width`` and ``height`` are those of the stored pixels."""
        col, row, across, down = window
        if self.transposed:
            col, row, across, down = row, col, down, across
        col = width - col - across if self.columns_reversed else col
        return col, height - row - down if self.rows_reversed else row, across, down

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels[:: -1 if self.rows_reversed else 1, :: -1 if self.columns_reversed else 1]
        return np.ascontiguousarray(pixels.swapaxes(0, 1) if self.transposed else pixels)


@cache
def _opencv_turns_webp() -> bool:
    """OpenCV 4.13 applies a WebP file's orientation, and 4.10 does not."""
    try:
        import cv2
    except ImportError:
        return True
    exif, file = Exif(), io.BytesIO()
    exif[_TAG] = 6
    Image.new('RGB', (2, 1)).save(file, 'WEBP', exif=exif)
    loaded = cv2.imdecode(np.frombuffer(file.getvalue(), np.uint8), cv2.IMREAD_COLOR)
    return loaded is not None and len(loaded) == 2


def _code(raster: DatasetReader) -> int:
    if raster.driver == 'JPEG':
        stated = raster.get_tag_item('EXIF_Orientation') or ''
        return int(stated) if stated.isdecimal() else 1
    is_plain_tiff = raster.driver == 'GTiff' and not raster.crs and raster.transform.is_identity
    is_turned_webp = raster.driver == 'WEBP' and _opencv_turns_webp()
    if not (is_plain_tiff or is_turned_webp or raster.driver == 'PNG'):
        return 1
    exif = Exif()
    # OpenCV too passes over an EXIF block that it cannot parse.
    with (
        open_file(raster.files[0]) as file,
        suppress(SyntaxError, OSError, ValueError, struct.error),
    ):
        if is_plain_tiff:
            exif.load_from_fp(file)
        else:
            picture = PngImageFile if raster.driver == 'PNG' else WebPImageFile
            exif.load(picture(file).info.get('exif', b''))
        return exif.get(_TAG, 1)
    return 1
