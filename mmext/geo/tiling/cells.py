"""One grid of cells for all scenes, and the draw that gives each cell to a part of the split.

On the Earth, its rows lie between parallels, and each has as many cells as make them square. A draw
follows from the seed and the cell alone, so no other scene can change it.
"""

import math

import numpy as np
import shapely

from mmext.geo.io.geometry import LON_LAT, apply_affine, onto_grid, polygonal, reproject
from mmext.geo.io.grid import Grid, lattice
from mmext.geo.io.ground import is_on_earth, unit_metres, whole
from mmext.geo.io.scene import fingerprint

_DEGREE = 111_320  # Metres.
_LEAST_FILL = 0.8  # Of its bounds, by a cell that is turned up to 7 degrees.
_GOLDEN = (math.sqrt(5) - 1) / 2  # Steps of it spread a row's draws evenly, however short the row.


def draws(key: object, row: int = 0, columns: np.ndarray | int = 0) -> np.ndarray:
    """From 0 to 1. Validation has those below its share."""
    return (fingerprint(key, row) / 2**62 + np.asarray(columns) * _GOLDEN) % 1


def _places(grid: Grid, pixels: np.ndarray) -> tuple[np.ndarray, bool]:
    """Longitudes and latitudes, or else metres in the scene's own plane, and whether the former."""
    points = apply_affine(shapely.points(pixels), grid.transform)
    if is_on_earth(grid.crs):
        places = shapely.get_coordinates(reproject(points, grid.crs, LON_LAT))
        if len(places := places[np.isfinite(places).all(axis=1)]):
            return places, True
    return shapely.get_coordinates(points) * unit_metres(grid.crs), False


def _row_length(row: int, side: float) -> int:
    latitude = math.radians((row + 0.5) * side / _DEGREE)
    return max(1, round(360 * _DEGREE * math.cos(latitude) / side))


def draw_at_centre(grid: Grid, side: float, key: object) -> float:
    ((x, y),), on_earth = _places(grid, np.array([(grid.width / 2, grid.height / 2)]))
    row = math.floor(y * (_DEGREE if on_earth else 1) / side)
    column = x % 360 / 360 * _row_length(row, side) if on_earth else x / side
    return float(draws(key, row, math.floor(column)))


def drawn_cells(grid: Grid, side: float, key: object, share: float) -> shapely.Geometry:
    """In the scene's pixels, the cells of ``side`` metres whose draw is below ``share``."""
    places, on_earth = _places(grid, lattice(0, 0, grid.width, grid.height).reshape(2, -1).T)
    x, y = places.T
    if on_earth:
        x = x - 360 * np.round((x - x[len(x) // 2]) / 360)
    # The lattice may miss where an edge bulges, or a pole.
    (left, right), (low, high) = (
        (v.min() - np.ptp(v) / 30, v.max() + np.ptp(v) / 30) for v in (x, y)
    )
    height, pole = (side / _DEGREE, 90) if on_earth else (side, math.inf)
    low, high = max(low, -pole), min(high, pole)
    cells = []
    for row in range(math.floor(low / height), math.floor(high / height) + 1):
        length = _row_length(row, side) if on_earth else 0
        width = 360 / length if on_earth else side
        columns = np.arange(math.floor(left / width), math.floor(right / width) + 1)
        taken = columns[draws(key, row, columns % length if length else columns) < share]
        bottom, top = np.clip([row * height, (row + 1) * height], -pole, pole)
        cells += list(shapely.box(taken * width, bottom, (taken + 1) * width, top))
    shapes = np.array(cells, object)
    if on_earth:
        shapes = onto_grid(shapely.segmentize(shapes, max(height / 4, 0.02)), LON_LAT, grid)
    else:
        shapes = shapely.transform(shapes, lambda xy: xy / unit_metres(grid.crs))
    with np.errstate(invalid='ignore'):  # Beyond where the scene's CRS is defined.
        shapes = shapely.transform(apply_affine(shapes, ~grid.transform), lambda xy: xy.round(3))
    shapes = shapes[np.isfinite(shapely.area(shapes))]
    return polygonal(shapely.union_all(_squared(polygonal(shapes))) & whole(grid))


def _squared(cells: np.ndarray) -> np.ndarray:
    """Those that lie nearly along the scene's pixels, as rectangles of those. Tiles then fill them."""
    low, high = np.split(shapely.bounds(cells), 2, axis=1)
    fill = shapely.area(cells) / np.maximum((high - low).prod(axis=1), 1e-9)
    is_upright = fill > _LEAST_FILL
    inset = ((high - low) * (1 - np.sqrt(fill))[:, None] / 2)[is_upright]
    cells[is_upright] = shapely.box(
        *np.hstack([low[is_upright] + inset, high[is_upright] - inset]).round().T
    )
    return cells
