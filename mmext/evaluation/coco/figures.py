"""COCO's figures from its curves, under the names that mmdet gives them."""

from collections.abc import Sequence

import numpy as np

from .curves import Curves

AP_ITEMS = ('mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l')
AR_ITEMS = ('AR@100', 'AR@300', 'AR@1000', 'AR_s@1000', 'AR_m@1000', 'AR_l@1000')


def summary(curves: Curves, thresholds: Sequence[float], caps: Sequence[int]) -> dict[str, float]:
    """-1 where there is nothing to measure. ``caps`` are in rising order."""
    precision, recall = curves
    # COCO's mAP is at 100 detections an image, and its other figures at the third cap.
    at_100 = precision[..., 0, np.equal(caps, 100)]
    parts = [at_100, *_ap_parts(precision[..., 2], thresholds)[1:]]
    parts += [recall[:, :, 0, cap] for cap in range(3)]
    parts += [recall[:, :, size, 2] for size in (1, 2, 3)]
    return dict(zip(AP_ITEMS + AR_ITEMS, (_mean(part, -1) for part in parts), strict=True))


def by_class(curves: Curves, thresholds: Sequence[float]) -> list[list[float]]:
    """``AP_ITEMS`` for each class, at the highest cap. NaN where there is nothing to measure."""
    classes = np.moveaxis(curves.precision[..., -1], 2, 0)
    return [[_mean(part, np.nan) for part in _ap_parts(own, thresholds)] for own in classes]


def _ap_parts(precision: np.ndarray, thresholds: Sequence[float]) -> list[np.ndarray]:
    """From precision with thresholds on its first axis, and area ranges on its last."""
    at_iou = [precision[np.isclose(thresholds, iou), ..., 0] for iou in (0.5, 0.75)]
    return [precision[..., 0], *at_iou, *(precision[..., size] for size in (1, 2, 3))]


def _mean(values: np.ndarray, default: float) -> float:
    known = values[values > -1]
    return known.mean() if known.size else default
