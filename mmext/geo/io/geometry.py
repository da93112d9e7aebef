"""Relates pixels to the ground: shapes between grids and CRSs, lengths in metres, and overlaps."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
import shapely
from pyproj import CRS, Transformer
from rasterio import features

from .grid import Grid, is_in_degrees, lattice, transformer

LON_LAT = 'EPSG:4326'
AS_A_GIS_SHOWS = (1, 0, 0, 0, -1, 0)  # An image without a georeference lies below y = 0 there.
NOWHERE = shapely.Polygon()
_SCALE_ERROR = 0.01  # Within this, a CRS's own unit is used, so that lengths are those of a GIS.
_STEPS = 32  # A scene's side is cut into this many segments before it is reprojected.


def reproject(geometries: np.ndarray, source: str | None, target: str | None) -> np.ndarray:
    """If either CRS is missing, the coordinates are returned unchanged."""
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
    return bool(grid.crs and is_in_degrees(grid.crs)) and max(map(abs, grid.bounds[::2])) > 180.001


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
    return shapely.transform(geometries, lambda xy: _affine(xy, transform))


def _affine(xy: np.ndarray, transform: Sequence[float]) -> np.ndarray:
    matrix = np.array(transform[:6]).reshape(2, 3)
    return xy @ matrix[:, :2].T + matrix[:, 2]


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
            north_south = f'{abs(lat):.3f}{"NS"[int(lat < 0)]}'
            return f'in {name} near {north_south} {abs(lon):.3f}{"EW"[int(lon < 0)]}'
    return f'in {name} near x={x:.0f}, y={y:.0f}, which is nowhere on Earth'


def polygonal(geometries: np.ndarray) -> np.ndarray:
    """The area of each geometry as a valid polygon or multipolygon, which may be empty."""
    return shapely.buffer(shapely.make_valid(geometries), 0)


def mask_outline(mask: np.ndarray) -> shapely.MultiPolygon:
    shapes = features.shapes(np.ascontiguousarray(mask, np.uint8), mask=mask.astype(bool))
    return shapely.MultiPolygon([shapely.geometry.shape(shape) for shape, _ in shapes])


def whole(grid: Grid) -> shapely.Polygon:
    return shapely.box(0, 0, grid.width, grid.height)


def is_on_earth(crs: str | None) -> bool:
    try:
        transformer(crs, LON_LAT) if crs else None
    except ValueError:
        return False
    return crs is not None


@cache
def _to_geocentric() -> Transformer:
    return Transformer.from_crs(LON_LAT, 'EPSG:4978', always_xy=True)


@cache
def unit_metres(crs: str | None) -> float:
    return CRS(crs).axis_info[0].unit_conversion_factor if crs else 1


def _geocentric(grid: Grid, pixels: np.ndarray) -> np.ndarray:
    """Metres from the Earth's centre. These coordinates have no pole and no antimeridian."""
    x, y = grid.transform * tuple(pixels.T)
    if convert := transformer(str(grid.crs), LON_LAT):
        x, y = convert.transform(x, y)
    return np.column_stack(_to_geocentric().transform(x, y, np.zeros_like(x)))


def in_metres(grid: Grid, pixels: np.ndarray) -> np.ndarray:
    """Points whose distances are metres on the ground, also for degrees, feet or Web Mercator."""
    steps = np.array([(0, 0), (1, 0), (0, 1)]) + np.array([grid.width, grid.height]) / 2
    flat = np.column_stack(grid.transform * tuple(np.vstack([steps, pixels]).T))
    flat *= unit_metres(grid.crs)
    if is_on_earth(grid.crs):
        ground = _geocentric(grid, steps)
        true, stated = (np.linalg.norm(p[1:3] - p[0], axis=1) for p in (ground, flat))
        if np.isfinite(true).all() and not np.allclose(stated, true, _SCALE_ERROR, 0):
            return _geocentric(grid, pixels)
    return flat[3:]


def pixel_sides(grid: Grid) -> np.ndarray:
    """The width and height of the middle pixel, in metres or, without a CRS, in the grid's unit."""
    centre = np.array([grid.width, grid.height]) / 2
    origin, *ends = in_metres(grid, centre + np.array([(0, 0), (1, 0), (0, 1)]))
    return np.linalg.norm(ends - origin, axis=1)


def pixel_metres(grid: Grid) -> float:
    """The side of a square with the area of the middle pixel, to three digits."""
    return float(f'{pixel_sides(grid).prod() ** 0.5:.3g}')


def neighbours(grids: Sequence[Grid]) -> list[list[int]]:
    """For each grid, the others that may overlap it. A grid without a georeference has none."""
    planes: dict[str, dict[int, Sequence[float]]] = defaultdict(dict)
    for number, grid in enumerate(grids):
        if is_on_earth(grid.crs):
            # Seen from above the pole. That also pairs the hemispheres, which only costs time.
            pixels = lattice(0, 0, grid.width, grid.height)[:, ::4, ::4].reshape(2, -1).T
            points = _geocentric(grid, pixels)
            points = points[np.isfinite(points).all(axis=1), :2]
            if not len(points):  # Its coordinates are nowhere on Earth.
                continue
            slack = 0.05 * np.ptp(points, axis=0).max()
            planes[LON_LAT][number] = (*points.min(axis=0) - slack, *points.max(axis=0) + slack)
        elif not grid.is_plain:
            planes[str(grid.crs)][number] = grid.bounds
    found: list[list[int]] = [[] for _ in grids]
    for bounds in planes.values():
        numbers, boxes = np.array(list(bounds)), shapely.box(*np.array(list(bounds.values())).T)
        for one, other in sorted(numbers[shapely.STRtree(boxes).query(boxes)].T.tolist()):
            if one != other:
                found[one].append(other)
    return found


def moved(area: shapely.Geometry, source: Grid, target: Grid) -> shapely.Geometry:
    """Moves an area from the pixels of ``source`` to those of ``target``, and clips it there."""
    if source == target or area.is_empty:
        return area
    if (placed := _placed(area, source, target)) is None:
        # It reaches beyond where the target's CRS is defined, so take only what lies near.
        near = _placed(whole(target), target, source)
        placed = None if near is None else _placed(area & near.buffer(1), source, target)
    return NOWHERE if placed is None else polygonal(placed & whole(target))


def _placed(area: shapely.Geometry, source: Grid, target: Grid) -> shapely.Geometry | None:
    if source.crs != target.crs:
        area = shapely.segmentize(area, max(source.width, source.height) / _STEPS)
    placed = between_grids(np.array([area]), source, target)
    return polygonal(placed)[0] if np.isfinite(shapely.get_coordinates(placed)).all() else None


def between_grids(shapes: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """From source pixels to target pixels, rounded so that aligned edges meet exactly."""
    if source == target:
        return shapes

    def in_target(xy: np.ndarray) -> np.ndarray:
        with np.errstate(invalid='ignore'):  # Beyond where the target's CRS is defined.
            return _affine(xy, ~target.transform).round(4)

    if source.crs == target.crs and not passes_antimeridian(target):  # A mosaic's many seams.
        return shapely.transform(shapes, lambda xy: in_target(_affine(xy, source.transform)))
    on_map = onto_grid(apply_affine(shapes, source.transform), source.crs, target)
    return shapely.transform(on_map, in_target)
