"""Moves arrays of shapes between pixels and coordinate systems."""

from collections.abc import Sequence

import numpy as np
import shapely
from pyproj import CRS
from rasterio import features

from .grid import Grid, is_in_degrees, transformer

LON_LAT = 'EPSG:4326'
AS_A_GIS_SHOWS = (1, 0, 0, 0, -1, 0)  # An image without a georeference lies below y = 0 there.


def reproject(geometries: np.ndarray, source: str | None, target: str | None) -> np.ndarray:
    """Without both CRSs, the coordinates are taken as they are."""
    convert = transformer(source, target) if source and target else None
    if convert is None:
        return geometries
    return shapely.transform(geometries, lambda xy: np.column_stack(convert.transform(*xy.T)))


def onto_grid(geometries: np.ndarray, source: str | None, grid: Grid) -> np.ndarray:
    """In the grid's CRS, with longitudes past 180 degrees if the grid has them."""
    placed = reproject(geometries, source, grid.crs)
    if not passes_antimeridian(grid):
        return placed
    return shapely.transform(placed, lambda xy: xy + grid.nearest_turn(xy[:, :1]) * (1, 0))


def passes_antimeridian(grid: Grid) -> bool:
    west, _, east, _ = grid.bounds
    return bool(grid.crs and is_in_degrees(grid.crs)) and max(-west, east) > 180.001


def to_lon_lat(geometries: np.ndarray, source: str | None) -> np.ndarray:
    """Within -180 to 180 degrees. An area across the antimeridian is cut in two there."""
    shapes = reproject(geometries, source, LON_LAT)
    shapes = shapely.transform(
        shapes, lambda xy: xy - (abs(xy) > 180) * np.round(xy / 360) * (360, 0)
    )
    west, _, east, _ = shapely.bounds(shapes).T
    torn = east - west > 180
    whole = polygonal(shapely.transform(shapes[torn], lambda xy: xy + (xy < 0) * (360, 0)))
    before = shapely.intersection(whole, shapely.box(0, -90, 180, 90))
    after = shapely.intersection(whole, shapely.box(180, -90, 360, 90))
    after = apply_affine(after, (1, 0, -360, 0, 1, 0))
    shapes[torn] = shapely.union(polygonal(before), polygonal(after))
    return shapes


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
        lon, lat = shapely.get_coordinates(reproject(centre, crs, LON_LAT))[0]
        if abs(lon) <= 360 and abs(lat) <= 90:
            return f'in {name} near {abs(lat):.3f}{"NS"[int(lat < 0)]} {abs(lon):.3f}{"EW"[int(lon < 0)]}'
    return f'in {name} near x={x:.0f}, y={y:.0f}, which is nowhere on Earth'


def polygonal(geometries: np.ndarray) -> np.ndarray:
    """The area of each geometry as a valid polygon or multipolygon, which may be empty."""
    return shapely.buffer(shapely.make_valid(geometries), 0)


def mask_outline(mask: np.ndarray) -> shapely.MultiPolygon:
    shapes = features.shapes(np.ascontiguousarray(mask, np.uint8), mask=mask.astype(bool))
    return shapely.MultiPolygon([shapely.geometry.shape(shape) for shape, _ in shapes])
