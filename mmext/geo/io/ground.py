"""Relates scenes by the ground that they show: lengths in metres, overlaps, and areas in common."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
import shapely
from pyproj import CRS, Transformer

from .geometry import LON_LAT, apply_affine, onto_grid, polygonal
from .grid import Grid, lattice, transformer

NOWHERE = shapely.Polygon()
_SCALE_ERROR = 0.01  # Within this, a CRS's own unit is used, so that lengths are those of a GIS.
_STEPS = 32  # A scene's side is bent in this many pieces on its way into another CRS.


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


def _in_space(grid: Grid, pixels: np.ndarray) -> np.ndarray:
    """Metres from the Earth's centre, which have neither a pole nor an antimeridian."""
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
        true, stated = (
            np.linalg.norm(p[1:3] - p[0], axis=1) for p in (_in_space(grid, steps), flat)
        )
        if np.isfinite(true).all() and not np.allclose(stated, true, _SCALE_ERROR, 0):
            return _in_space(grid, pixels)
    return flat[3:]


def pixel_sides(grid: Grid) -> np.ndarray:
    """The width and height of the scene's middle pixel, in metres. Without a CRS, in its own unit."""
    centre = np.array([grid.width, grid.height]) / 2
    origin, *ends = in_metres(grid, centre + np.array([(0, 0), (1, 0), (0, 1)]))
    return np.linalg.norm(ends - origin, axis=1)


def pixel_metres(grid: Grid) -> float:
    """The side of a square as large as that pixel, to three digits."""
    return float(f'{pixel_sides(grid).prod() ** 0.5:.3g}')


def neighbours(grids: Sequence[Grid]) -> list[list[int]]:
    """For each grid, the others that may overlap it. One without a georeference has none."""
    planes: dict[str, dict[int, Sequence[float]]] = defaultdict(dict)
    for number, grid in enumerate(grids):
        if is_on_earth(grid.crs):
            # Seen from above the pole. That also pairs the hemispheres, which only costs time.
            points = _in_space(
                grid, lattice(0, 0, grid.width, grid.height)[:, ::4, ::4].reshape(2, -1).T
            )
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
    """The part of an area in the pixels of ``source`` that ``target`` shows, in its pixels."""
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
    """From the pixels of one to those of the other, rounded so that aligned edges meet exactly."""
    if source == target:
        return shapes
    on_map = onto_grid(apply_affine(shapes, source.transform), source.crs, target)
    with np.errstate(invalid='ignore'):  # Beyond where the target's CRS is defined.
        return shapely.transform(apply_affine(on_map, ~target.transform), lambda xy: xy.round(4))
