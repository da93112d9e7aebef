"""Moves arrays of shapes between pixels and coordinate systems."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import shapely
from pyproj import CRS, Transformer
from rasterio import features

from .scene import Grid


@cache
def _transformer(source: str, target: str) -> Transformer | None:
    return (
        None if CRS(source) == CRS(target) else Transformer.from_crs(source, target, always_xy=True)
    )


def reproject(geometries: np.ndarray, source: str | None, target: str | None) -> np.ndarray:
    """Without both CRSs, the coordinates are taken as they are."""
    transformer = _transformer(source, target) if source and target else None
    if transformer is None:
        return geometries
    return shapely.transform(geometries, lambda xy: np.column_stack(transformer.transform(*xy.T)))


def apply_affine(geometries: np.ndarray, transform: Sequence[float]) -> np.ndarray:
    matrix = np.reshape(transform[:6], (2, 3))
    return shapely.transform(geometries, lambda xy: xy @ matrix[:, :2].T + matrix[:, 2])


def footprint(grid: Grid, margin: float = 0) -> np.ndarray:
    outline = shapely.box(-margin, -margin, grid.width + margin, grid.height + margin)
    return apply_affine(np.array([outline]), grid.transform)


def whereabouts(geometries: np.ndarray, crs: str | None) -> str:
    """Says where geometries lie, as in 'in EPSG:4326 near 36.1N 119.7W'."""
    centre = np.array([shapely.Point(np.median(shapely.get_coordinates(geometries), axis=0))])
    x, y = shapely.get_coordinates(centre)[0]
    if crs is None:
        return f'without a CRS near x={x:.0f}, y={y:.0f}'
    system = CRS(crs)
    name = ':'.join(system.to_authority() or [system.name])
    if system.is_geographic or system.is_projected:
        lon, lat = shapely.get_coordinates(reproject(centre, crs, 'EPSG:4326'))[0]
        if abs(lon) <= 360 and abs(lat) <= 90:
            return f'in {name} near {abs(lat):.3f}{"NS"[int(lat < 0)]} {abs(lon):.3f}{"EW"[int(lon < 0)]}'
    return f'in {name} near x={x:.0f}, y={y:.0f}, which is nowhere on Earth'


def polygonal(geometries: np.ndarray) -> np.ndarray:
    """The area of each geometry as a valid polygon or multipolygon, which may be empty."""
    return shapely.buffer(shapely.make_valid(geometries), 0)


def mask_outline(mask: np.ndarray) -> shapely.MultiPolygon:
    shapes = features.shapes(np.ascontiguousarray(mask, np.uint8), mask=mask.astype(bool))
    return shapely.MultiPolygon([shapely.geometry.shape(shape) for shape, _ in shapes])
