"""Rotated boxes: from a model, around an outline, and measured on the ground."""

from collections.abc import Sequence

import numpy as np
import shapely
from pyproj import Geod

from mmext.geo.io.geometry import (
    LON_LAT,
    apply_affine,
    is_on_earth,
    polygonal,
    reproject,
    unit_metres,
)
from mmext.geo.io.grid import Grid

_ON_EDGE = 1e-3
_CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])


def rotated_shapes(boxes: np.ndarray) -> np.ndarray:
    """From mmrotate's rows: four corners, or the centre, the sides and the clockwise radians."""
    if boxes.shape[1] == 5:
        cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
        axes = np.array([(cos, sin), (-sin, cos)]).transpose(2, 0, 1) * boxes[:, 2:4, None] / 2
        boxes = boxes[:, None, :2] + _CORNERS @ axes
    corners = boxes.reshape(-1, 4, 2)
    is_finite = np.isfinite(corners).all(axis=(1, 2), keepdims=True)
    return polygonal(shapely.polygons(np.where(is_finite, corners, 0)))


def rectangles(outlines: np.ndarray) -> np.ndarray:
    """The smallest rotated box around each."""
    return shapely.oriented_envelope(outlines)


def fitted_rectangles(outlines: np.ndarray) -> np.ndarray:
    """For boxes that were pieced together: as long as each, and only as wide as its area needs.

    The parts seldom line up, so the smallest box around them would be too wide.
    """
    corners = shapely.get_coordinates(rectangles(outlines)).reshape(-1, 5, 2)
    sides = np.diff(corners[:, :3], axis=1)
    order = np.argsort(-np.linalg.norm(sides, axis=2), axis=1)
    along, across = np.take_along_axis(sides, order[..., None], axis=1).swapaxes(0, 1)
    fill = shapely.area(outlines) / np.linalg.norm([along, across], axis=2).prod(axis=0)
    middles = corners[:, :4].mean(axis=1)
    offsets = shapely.get_coordinates(shapely.centroid(outlines)) - middles
    middles += across * ((offsets * across).sum(axis=1) / (across**2).sum(axis=1))[:, None]
    axes = np.stack([along, across * fill[:, None]], axis=1) / 2
    return shapely.polygons(middles[:, None] + _CORNERS @ axes)


def measures(boxes: np.ndarray, grid: Grid) -> np.ndarray:
    """The length, width and bearing of rotated boxes in the grid's pixels.

    They are in metres, and in degrees from true north. A grid that is not tied to the Earth has
    its own unit, and its own up.
    """
    corners = shapely.get_coordinates(boxes).reshape(-1, 5, 2)
    middles = apply_affine(shapely.points((corners[:, :4] + corners[:, 1:]) / 2), grid.transform)
    if on_earth := is_on_earth(grid.crs):
        middles = reproject(middles, grid.crs, LON_LAT)
    starts, ends = shapely.get_coordinates(middles).reshape(-1, 2, 2, 2).transpose(1, 3, 0, 2)
    if on_earth:
        bearings, _, sides = Geod(ellps='WGS84').inv(*starts, *ends)
    else:
        east, north = (ends - starts) * unit_metres(grid.crs)
        bearings = np.degrees(np.arctan2(east, -north if grid.is_plain else north))
        sides = np.hypot(east, north)
    bearing = np.take_along_axis(bearings, sides.argmax(axis=1, keepdims=True), axis=1)
    return np.hstack([np.sort(sides)[:, ::-1].round(2), (bearing.round(1) % 180).round(1)])


def corners_around(rings: Sequence[Sequence[float]], width: int, height: int) -> list[float]:
    """The smallest rotated box around an instance's ``mask``, as mmrotate's eight numbers.

    Where the edge of the tile cuts an object, the box still lies along one of the object's own sides.
    """
    import cv2

    points = np.concatenate(rings, dtype=np.float32).reshape(-1, 2)
    hull = cv2.convexHull(points)[:, 0].astype(float)
    ends = np.roll(hull, -1, axis=0)
    at_edge = abs(np.array([np.tile(hull, 2), np.tile(ends, 2)]) - (0, 0, width, height)) < _ON_EDGE
    is_own = ~at_edge.all(axis=0).any(axis=1)
    sides = (ends - hull)[is_own | ~is_own.any()]
    angles = np.arctan2(sides[:, 1], sides[:, 0])
    cos, sin = np.cos(angles), np.sin(angles)
    axes = np.array([(cos, sin), (-sin, cos)]).transpose(2, 0, 1)
    low, high = (extents := axes @ hull.T).min(axis=2), extents.max(axis=2)
    best = (high - low).prod(axis=1).argmin()
    (x0, y0), (x1, y1) = low[best], high[best]
    return (np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)]) @ axes[best]).ravel().tolist()
