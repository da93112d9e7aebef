"""Tells whether two outlines are parts of one object, from what each shows at its file's edge."""

import numpy as np
import shapely

from mmext.geo.io.geometry import polygonal

from .seams import GAP

# In pixels: how straight an edge is that a program has cut, and one that a hand has drawn.
_EXACT, _BY_HAND = 0.01, 2
_TOUCHING = 0.25
_BLUNT = 0.7  # A short stretch must be this share of its outline's width, or it is a mere corner.


def seam_iou(outlines: np.ndarray, seam_axis: int) -> float | None:
    """The IoU of the stretches along which two outlines meet the seam between adjoining files.

    None if one of them reaches across the seam.
    """
    outlines = polygonal(outlines)
    if seam_axis:
        outlines = shapely.transform(outlines, np.fliplr)
    outlines = outlines[np.argsort(shapely.bounds(outlines)[:, 0])]
    bounds = shapely.bounds(outlines)
    if not (gap := bounds[1, 0] - bounds[0, 2]) > -GAP:
        return None

    def stretches(depth: float) -> np.ndarray:
        strips = bounds.copy()
        strips[0, 0], strips[1, 2] = bounds[0, 2] - depth, bounds[1, 0] + depth
        return shapely.bounds(shapely.intersection(outlines, shapely.box(*strips.T)))[:, 1::2]

    loose = stretches(_BY_HAND)
    least = np.minimum(GAP, _BLUNT * (bounds[:, 3] - bounds[:, 1]))
    iou = _iou(loose) if (loose[:, 1] - loose[:, 0] > least).all() else 0
    if abs(gap) > _TOUCHING:
        return iou
    exact = stretches(_EXACT)
    are_corners = np.diff(exact).min() < 10 * _EXACT and shapely.area(outlines).min() > 1
    return iou if are_corners else max(iou, _iou(exact))


def _iou(spans: np.ndarray) -> float:
    return max(0, spans[:, 1].min() - spans[:, 0].max()) / max(np.ptp(spans), 1e-9)


def overlap_iou(outlines: np.ndarray, common: np.ndarray) -> float:
    """The IoU of two outlines within the box that both of their files show."""
    one, other = polygonal(shapely.intersection(polygonal(outlines), shapely.box(*common)))
    return (one & other).area / max((one | other).area, 1e-9)
