"""A scene's pixels and where they lie, as stored and after a warp."""

import math
import os
import sys
from dataclasses import dataclass
from functools import cache

import numpy as np
from pyproj import CRS as ProjCRS
from pyproj import Transformer
from pyproj.exceptions import ProjError
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.io import DatasetReader
from rasterio.transform import from_gcps
from rasterio.warp import calculate_default_transform

from .vsi_files import open_file

Window = tuple[int, int, int, int]  # Column, row, width, height.

# A warped grid may span this many times the ground that the scene's bounds enclose.
_MOST_SPREAD = 10
_MOST_THINNING = 20  # At 88 degrees north, square pixels in degrees keep 1/14 of the pixels.
_SAMPLES = 33  # Points along each side.
_MOST_ERROR = 2  # Pixels between a control point and where the transform puts it.


@dataclass(frozen=True)
class Grid:
    """Pixels and where they lie."""

    width: int
    height: int
    transform: Affine
    crs: str | None

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        corners = [(0, 0), (self.width, 0), (0, self.height), (self.width, self.height)]
        a, b, c, d, e, f = self.transform[:6]  # Affine's own product takes several times as long.
        xs, ys = [x * a + y * b + c for x, y in corners], [x * d + y * e + f for x, y in corners]
        return min(xs), min(ys), max(xs), max(ys)

    @property
    def is_plain(self) -> bool:
        """Whether it has no georeference. An EXIF orientation may still have turned it."""
        is_unit = self.crs is None and abs(self.transform.determinant) == 1
        return is_unit and self.bounds[:2] == (0, 0)

    def nearest_turn(self, x: np.ndarray) -> np.ndarray:
        """The multiples of 360 that bring longitudes to this grid, which may pass 180 degrees."""
        if self.crs is None or not is_in_degrees(self.crs):
            return np.zeros_like(x)
        west, _, east, _ = self.bounds
        return 360 * np.round(np.nan_to_num((west + east) / 2 - x, posinf=0, neginf=0) / 360)


@cache
def is_in_degrees(crs: str) -> bool:
    system = ProjCRS(crs)
    return system.is_geographic and system.axis_info[0].unit_name.lower().startswith('degree')


@cache
def transformer(source: str, target: str) -> Transformer | None:
    """None if the two CRSs are the same."""
    first, second = ProjCRS(source), ProjCRS(target)
    try:
        return None if first == second else Transformer.from_crs(first, second, always_xy=True)
    except ProjError:
        raise ValueError(
            f'no conversion leads from the CRS {first.name!r} to {second.name!r}, as when one is '
            'a local system (LOCAL_CS)'
        ) from None


def lattice(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    """The x and the y of points all over a rectangle. Its corners alone would miss a pole."""
    return np.array(
        np.meshgrid(np.linspace(left, right, _SAMPLES), np.linspace(top, bottom, _SAMPLES))
    )


def warped_grid(native: Grid, crs: str | None, resolution: float | None) -> tuple[Grid, float]:
    """The north-up grid, and how many of the scene's own pixels one of its pixels spans."""
    source = CRS.from_wkt(native.crs)
    target = CRS.from_user_input(crs or source)
    native_size = (native.transform.a, -native.transform.e)
    if target == source and (resolution is None or np.allclose(native_size, resolution, 1e-9, 0)):
        return native, 1

    left, bottom, right, top = bounds = native.bounds
    if target == source:
        extent, natural = (right - left, top - bottom), math.sqrt(abs(native.transform.determinant))
    else:
        ground = _ground(native, target.to_wkt())
        fit, cols, rows = calculate_default_transform(
            source, target, native.width, native.height, *bounds
        )
        left, top, extent, natural = fit.c, fit.f, (cols * fit.a, rows * -fit.e), fit.a
        if not ground / _MOST_SPREAD < (cols + 1) * (rows + 1) * natural**2 < ground * _MOST_SPREAD:
            raise ValueError(
                'that CRS tears or stretches it, as across the antimeridian or near a pole'
            )
        if resolution is None and cols * rows * _MOST_THINNING < native.width * native.height:
            raise ValueError(
                f'without a resolution, that leaves {cols} x {rows} of its {native.width} x '
                f'{native.height} pixels'
            )
    size = resolution or natural
    width, height = (math.ceil(round(side / size, 6)) for side in extent)
    if max(width, height) < 2:
        raise ValueError(
            f'that leaves one pixel, as its own measure {natural:.3g} in the unit of the CRS, '
            f'{target.units_factor[0]}'
        )
    transform = Affine(size, 0, left, 0, -size, top)
    return Grid(width, height, transform, target.to_wkt()), size / natural


def _ground(native: Grid, target: str) -> float:
    """The area that the scene's bounds should take in ``target``, estimated from a median piece."""
    x, y = lattice(*native.bounds)
    if convert := transformer(str(native.crs), target):
        x, y = convert.transform(x, y)
    with np.errstate(invalid='ignore'):
        (x_down, x_across), (y_down, y_across) = np.gradient(x), np.gradient(y)
        # The box around a piece, since a scene that comes out turned fills only part of its grid.
        pieces = (abs(x_down) + abs(x_across)) * (abs(y_down) + abs(y_across))
    if not np.isfinite(pieces).any():
        raise ValueError('it lies where that CRS is not defined')
    return float(np.median(pieces[np.isfinite(pieces)])) * (_SAMPLES - 1) ** 2


def stored_grid(name: str, raster: DatasetReader) -> tuple[Grid, str]:
    """The grid, and text for an error if the georeference fits no grid. Otherwise that is ''."""
    transform, crs, unplaced = raster.transform, raster.crs, ''
    if raster.driver == 'PNM':
        try:
            open_file(os.path.splitext(raster.files[0])[0] + '.wld').close()
        except OSError:  # Without a world file, GDAL leaves the transform uninitialised.
            transform = Affine.identity()
    if transform.is_identity:
        points, points_crs = raster.gcps
        if len(points) >= 3:
            transform, crs = from_gcps(points), points_crs
            if (error := _largest_error(transform, points)) > _MOST_ERROR:
                cause = f'control points that are up to {error:,.0f} px off any grid'
                unplaced = _advice(cause, '-tps')
        elif raster.tags(ns='RPC'):
            unplaced = _advice('RPCs, which need the terrain', '-rpc -to RPC_DEM=DEM.tif')
        elif raster.tags(ns='GEOLOCATION'):
            unplaced = _advice('arrays of coordinates', '-geoloc')
    if unplaced:
        transform, crs = Affine.identity(), None
    if transform.determinant == 0 or not np.isfinite(transform).all():
        raise ValueError(
            f'{name} has the transform {tuple(transform)[:6]}, whose pixels have no size or no '
            'place: georeference it again'
        )
    wkt = sys.intern(crs.to_wkt()) if crs else None
    return Grid(raster.width, raster.height, transform, wkt), unplaced


def _largest_error(transform: Affine, points: list[GroundControlPoint]) -> float:
    if not transform.determinant:
        return 0
    errors = (np.subtract(~transform * (p.x, p.y), (p.col, p.row)) for p in points)
    return max(float(np.hypot(*error)) for error in errors)


def _advice(cause: str, flags: str) -> str:
    return f'is placed by {cause}: rectify it, as with `gdalwarp {flags} SCENE rectified.tif`'
