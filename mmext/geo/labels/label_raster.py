"""A raster of classes, and its value under each pixel of a scene."""

from dataclasses import dataclass, replace

import numpy as np
from rasterio.crs import CRS
from rasterio.io import DatasetReader

from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.decode import unmasked
from mmext.geo.io.grid import Grid, Window, transformer
from mmext.geo.io.handles import RasterSource, with_raster
from mmext.geo.io.scene import Scene, describe
from mmext.geo.io.scene_names import (
    public_name,
)
from mmext.geo.io.view import View

from .class_values import colour_values, not_classes
from .label_file import PIXELS

_MOST_READ = 1 << 22  # Pixels of a label raster at a time, however much finer than the scene it is.
_KNOTS = 17  # A side of the lattice at which a window's pixels are reprojected.
_TIE = 1e-6  # A centre on the border of two label pixels takes the later one, in any window.


@dataclass(frozen=True, eq=False)
class LabelRaster:
    file: Scene  # As it is stored: no warp and no overview ever touches a label.
    grid: Grid  # Where its pixels lie.
    nodata: float | None

    @classmethod
    def open(cls, path: str, crs: str | None = None) -> 'LabelRaster':
        """``crs`` overrides the file's, and may be ``PIXELS``."""

        def inspect(raster: DatasetReader) -> tuple[list[int], float | None]:
            name, tags = public_name(path), [colour.name for colour in raster.colorinterp]
            structure = raster.tags(ns='IMAGE_STRUCTURE')
            if raster.driver == 'JPEG' or 'JPEG' in structure.get('COMPRESSION', ''):
                raise ValueError(
                    f'{name} is compressed as JPEG, which changes values: give labels as PNG, or '
                    'as a GeoTIFF with DEFLATE or LZW'
                )
            count = raster.count - (tags[-1:] == ['alpha'])
            if count > 1 and (count != 3 or raster.dtypes[0] != 'uint8'):
                raise ValueError(not_classes(name, f'{raster.count} bands of {raster.dtypes[0]}'))
            # GDAL gives a PNG's transparent colour as its nodata. For 0, that only serves display.
            is_overlay = raster.driver == 'PNG' and tags[0] == 'palette' and raster.nodata == 0
            return [1, 2, 3][: max(count, 1)], None if is_overlay else raster.nodata

        try:
            bands, nodata = with_raster(RasterSource(path), inspect)
        except OSError as error:
            raise OSError(f'{public_name(path)} cannot be opened as a raster: {error}') from None
        file = describe(path, bands, View())
        if crs and crs != PIXELS:
            return cls(file, replace(file.grid, crs=CRS.from_user_input(crs).to_wkt()), nodata)
        return cls(file, file.grid, nodata)

    @property
    def name(self) -> str:
        return self.file.name

    def read(self, reader: SceneReader, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """The values in a window of its own pixels, and which of them are labels."""
        pixels = reader.read(window)
        values = colour_values(pixels) if pixels.shape[2] == 3 else pixels[..., 0]
        valid = ~np.isnan(values) if values.dtype.kind == 'f' else np.ones(values.shape, bool)
        if self.nodata is not None:
            # In the pixels' own type: -3.4e38 as a float64 is not the float32 that the file holds.
            valid &= values != np.result_type(values.dtype, np.float32).type(self.nodata)
        if (shown := unmasked(self.file, window, reader.max_open_files)) is not None:
            valid &= shown
        return values, valid

    def under(
        self, reader: SceneReader, grid: Grid, window: Window
    ) -> tuple[np.ndarray, np.ndarray]:
        """Like ``read``, at the centres of the pixels in a window of another grid."""
        col, row, width, height = window
        if (shift := _shift(grid, self.grid)) is not None:
            left, top = col + shift[0], row + shift[1]
            if 0 <= left <= self.grid.width - width and 0 <= top <= self.grid.height - height:
                return self.read(reader, (left, top, width, height))
        cols, rows = _pixels_under(grid, window, self.grid)
        inside = (cols >= 0) & (cols < self.grid.width) & (rows >= 0) & (rows < self.grid.height)
        is_colour = self.file.channels == 3
        values = np.zeros(inside.shape, np.int64 if is_colour else self.file.dtype)
        valid = np.zeros_like(inside)
        if inside.any():
            cols, rows = cols[inside].astype(np.int64), rows[inside].astype(np.int64)
            values[inside], valid[inside] = self._at(reader, cols, rows)
        return values, valid

    def _at(self, reader: SceneReader, cols: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
        left, top = int(cols.min()), int(rows.min())
        width, height = int(cols.max()) + 1 - left, int(rows.max()) + 1 - top
        if width * height > _MOST_READ:
            halves = zip(np.array_split(cols, 2), np.array_split(rows, 2), strict=True)
            parts = [self._at(reader, *half) for half in halves]
            return [np.concatenate(pair) for pair in zip(*parts, strict=True)]
        places = (rows - top) * width + (cols - left)
        return [plane.take(places) for plane in self.read(reader, (left, top, width, height))]


def _shift(grid: Grid, label: Grid) -> tuple[int, int] | None:
    """What to add to a pixel of ``grid``, if the label has pixels of the same size and direction."""
    if grid.crs != label.crs and transformer(str(grid.crs), str(label.crs)):
        return None
    corners = np.array([(0, grid.width, 0), (0, 0, grid.height)]) + 0.5
    shifts = np.array(~label.transform * grid.transform * tuple(corners)) - corners
    nearest = shifts[:, :1].round()
    return (
        tuple(nearest.ravel().astype(int).tolist()) if abs(shifts - nearest).max() < 0.49 else None
    )


def _pixels_under(grid: Grid, window: Window, label: Grid) -> np.ndarray:
    """The label's column and row under each pixel's centre. They are not finite off its CRS.

    PROJ is slow, so it gets a lattice, and then only the pixels that interpolation leaves in doubt.
    """
    col, row, width, height = window
    convert = transformer(grid.crs, label.crs) if grid.crs and label.crs else None

    def exact(cols: np.ndarray, rows: np.ndarray) -> np.ndarray:
        x, y = grid.transform * (col + cols + 0.5, row + rows + 0.5)
        x, y = convert.transform(x, y) if convert else (x, y)
        return np.array(~label.transform * (x + label.nearest_turn(x), y)) + _TIE

    def weights(length: int) -> np.ndarray:
        places = np.linspace(0, _KNOTS - 1, length)
        return np.maximum(1 - abs(places[:, None] - np.arange(_KNOTS)), 0)

    with np.errstate(invalid='ignore'):
        knots = exact(*np.meshgrid(*(np.linspace(0, n - 1, _KNOTS) for n in (width, height))))
        error = sum(abs(np.diff(knots, 2, axis)).max() for axis in (1, 2)) + _TIE / 10
        places = weights(height) @ knots @ weights(width).T
        pixels = np.floor(places)
        is_sure = (abs(places - pixels - 0.5) < 0.5 - error).all(axis=0)
        rows, cols = np.nonzero(~is_sure)
        pixels[:, rows, cols] = np.floor(exact(cols, rows))
    return pixels
