"""Arrays of outlines: made from masks and from a tile's labels, and compared in pairs."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import shapely
import torch

from mmext.geo.io.geometry import apply_affine, mask_outline, polygonal

from .boxes import centres, intersection
from .rle import rle_of_polygons, rle_pixels

_DEPTH = 2  # Pixels of a part that show where it meets a seam.

ShapeKind = Literal['boxes', 'outlines', 'rotated']  # What a model gives for an object.


def traced(pixels: np.ndarray, col: int, row: int) -> shapely.Geometry:
    """Along the edges of the pixels, which begin at that column and row. It may be empty."""
    import cv2

    x, y, width, height = cv2.boundingRect(np.ascontiguousarray(pixels, np.uint8))
    if not width:
        return shapely.Polygon()
    outline = mask_outline(pixels[y : y + height, x : x + width])
    return shapely.buffer(apply_affine(outline, (1, 0, col + x, 0, 1, row + y)), 0)


def traced_masks(masks: torch.Tensor | Sequence[dict], col: int, row: int) -> np.ndarray:
    """A tile's masks, from the model's tensor or the run lengths of ``mmext test --out``."""
    pixels = (rle_pixels(m) if isinstance(m, dict) else m.cpu().numpy() for m in masks)
    return np.array([traced(mask, col, row) for mask in pixels], object)


def of_rings(rings: Sequence[Sequence[float]], col: int, row: int) -> shapely.Geometry:
    """From the ``mask`` of an instance, in a tile at that column and row."""
    parts = [shapely.Polygon(np.add(np.reshape(ring, (-1, 2)), (col, row))) for ring in rings]
    return shapely.union_all(polygonal(np.array(parts, object)))


def filled_as_coco(rings: Sequence[Sequence[float]], col: int, row: int) -> shapely.Geometry:
    """Like ``of_rings``, but the pixels that COCO would fill."""
    corners = [np.reshape(ring, (-1, 2)) for ring in rings]
    low = np.floor(np.vstack(corners).min(axis=0)).astype(int)
    width, height = (np.ceil(np.vstack(corners).max(axis=0)).astype(int) - low + 1).tolist()
    rle = rle_of_polygons([(c - low).ravel().tolist() for c in corners], height, width)
    return traced(rle_pixels(rle), *np.add(low, (col, row)).tolist())


def union(outlines: np.ndarray) -> shapely.Geometry:
    return outlines[0] if len(outlines) == 1 else shapely.union_all(polygonal(outlines))


def or_boxes(outlines: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """An object whose outline is missing or empty has its box."""
    shapes, lacking = outlines.copy(), ~(shapely.area(outlines) > 0)
    shapes[lacking] = shapely.box(*boxes[lacking].T)
    return shapes


def bounds_of(outlines: np.ndarray) -> np.ndarray:
    return np.nan_to_num(shapely.bounds(outlines)).reshape(-1, 4)


def shared_area(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.nan_to_num(shapely.area(shapely.intersection(first, second)))


def shape_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = shared_area(first, second)
    return shared / np.maximum(shapely.area(first) + shapely.area(second) - shared, 1e-9)


def seam_agreement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compares the stretches along which the parts on the two sides of a seam meet it.

    The two rows are their IoU, and the share of the shorter that lies beside the longer. Upright
    bounds would not do, since those of a slanted object's parts lie corner to corner.
    """
    bounds = np.array([bounds_of(first), bounds_of(second)])
    seams, best = centres(intersection(*bounds)), np.zeros((2, len(first)))
    for across, along in ((0, 1), (1, 0)):
        # A part that ends short of the seam shows its stretch where it ends.
        strips, half = bounds.copy(), _DEPTH / 2
        middles = np.minimum(
            np.maximum(seams[:, across], bounds[..., across] + half), bounds[..., across + 2] - half
        )
        strips[..., across], strips[..., across + 2] = middles - half, middles + half
        parts = shapely.intersection(
            np.array([first, second]), shapely.box(*np.moveaxis(strips, -1, 0))
        )
        starts, ends = np.moveaxis(shapely.bounds(parts)[..., along::2], -1, 0)
        shared = ends.min(axis=0) - starts.max(axis=0)
        wholes = [ends.max(axis=0) - starts.min(axis=0), (ends - starts).min(axis=0)]
        best = np.fmax(best, shared / np.maximum(wholes, 1e-9))
    return best
