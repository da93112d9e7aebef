"""COCO's segmentations, polygons and run lengths alike, as shapes."""

import numpy as np
import shapely

from mmext.geo.io.geometry import polygonal


def coco_outline(segmentation: list | dict) -> shapely.Geometry:
    """Raises ValueError for one that is malformed."""
    if isinstance(segmentation, dict):
        counts, (height, width) = segmentation['counts'], map(int, segmentation['size'])
        return _runs_outline(
            _unpacked(counts) if isinstance(counts, str) else counts, height, width
        )
    # Some tools write the one ring without a list around it.
    listed = segmentation if isinstance(segmentation[0], list) else [segmentation]
    rings = [np.array(ring, float).reshape(-1, 2) for ring in listed if np.size(ring) >= 6]
    if not all(np.isfinite(ring).all() for ring in rings):
        raise ValueError('a vertex is not a number')
    return shapely.union_all(polygonal(np.array([shapely.Polygon(ring) for ring in rings], object)))


def _unpacked(text: str) -> list[int]:
    """A count takes five bits a character, and from the fourth on is a difference."""
    counts: list[int] = []
    value = shift = 0
    for code in text.encode():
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
    # Runs go down the columns. Each has a part in its first, some whole ones, and a part in its last.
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
