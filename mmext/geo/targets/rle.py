"""COCO's segmentations, polygons and run lengths alike: to shapes and pixels, and back.

Reading a label needs no pycocotools, which the raster extra does not have.
"""

import numpy as np
import shapely

from mmext.geo.io.geometry import polygonal


def coco_outline(segmentation: list | dict) -> shapely.Geometry:
    """Raises ValueError for a malformed segmentation."""
    if isinstance(segmentation, dict):
        height, width = map(int, segmentation['size'])
        return _runs_outline(_counts(segmentation), height, width)
    # Some tools write the one ring without a list around it.
    listed = segmentation if isinstance(segmentation[0], list) else [segmentation]
    rings = [np.array(ring, float).reshape(-1, 2) for ring in listed if np.size(ring) >= 6]
    if not all(np.isfinite(ring).all() for ring in rings):
        raise ValueError('a vertex is not a number')
    return shapely.union_all(polygonal(np.array([shapely.Polygon(ring) for ring in rings], object)))


def rle_of_polygons(polygons: list[list[float]], height: int, width: int) -> dict:
    """Filled exactly as COCO fills them."""
    from pycocotools import mask

    rle = mask.merge(mask.frPyObjects(polygons, height, width))
    return dict(rle, counts=rle['counts'].decode())


def rle_pixels(rle: dict) -> np.ndarray:
    counts = _counts(rle)
    pixels = np.repeat(np.arange(len(counts), dtype=np.uint8) % 2, counts)
    return pixels.reshape(rle['size'][::-1]).T


def _counts(rle: dict) -> list[int]:
    """Compressed counts have five bits a character. From the fourth on, they are differences."""
    if not isinstance(text := rle['counts'], str | bytes):
        return text
    counts: list[int] = []
    value = shift = 0
    for code in text.encode() if isinstance(text, str) else text:
        group = code - ord('0')
        value, shift = value | (group & 31) << shift, shift + 5
        if not group & 32:
            value -= 1 << shift if group & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _runs_outline(counts: list[int], height: int, width: int) -> shapely.Geometry:
    """Without a bitmap, which would be as large as the whole scene for each object."""
    if min(counts, default=0) < 0 or sum(counts) > height * width:
        raise ValueError('the runs do not fit the image')
    ends = np.cumsum(counts)
    starts, stops = ends[:-1:2], ends[1::2]
    (first, top), (last, bottom) = np.divmod(starts, height), np.divmod(stops, height)
    # Runs go down the columns. Each covers part of a column, whole columns, and part of another.
    none, within = np.zeros_like(first), first == last
    boxes = np.hstack(
        [
            [first, top, first + 1, np.where(within, bottom, height)],
            [first + 1, none, last, none + height],
            [last, none, last + 1, np.where(within, 0, bottom)],
        ]
    )
    boxes = boxes[:, (boxes[2:] > boxes[:2]).all(axis=0)]
    return shapely.simplify(shapely.union_all(shapely.box(*boxes)), 0)
