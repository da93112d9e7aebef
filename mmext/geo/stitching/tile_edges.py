"""A tile's detections, as both the metric and ``predict`` take them from the model's output."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import shapely

from mmext.geo.targets.masks import boxes_of, predicted_masks

from .merge import EDGE, Detections

_LEAST_VALID = 0.2  # Models see objects in the black just beyond a scene's edge.
_OUTWARD = np.array([-1, -1, 1, 1])


def as_detections(instances: Mapping) -> Detections:
    """From mmdet's ``pred_instances``."""
    if (numbers := instances['bboxes'].shape[-1]) != 4:
        raise ValueError(
            f'the model gives boxes of {numbers} numbers, as rotated ones are, and mmext would take '
            'them for upright boxes: use a model of upright boxes, or of masks'
        )
    # Copy them: small tensors kept among a model's large ones stop the heap from shrinking.
    boxes, scores, labels = (instances[key].tolist() for key in ('bboxes', 'scores', 'labels'))
    if 'masks' in instances and not np.any(boxes):  # SOLO's boxes are all 0.
        boxes = boxes_of(predicted_masks(instances['masks'], 0, 0))
    return Detections(np.reshape(boxes, (-1, 4)), np.array(scores), np.array(labels, int))


def on_valid_pixels(found: Detections, valid_bits: np.ndarray | None) -> np.ndarray:
    """Which boxes show enough imagery. ``valid_bits`` are packed by row, or None if all are valid."""
    if valid_bits is None:
        return np.ones(len(found.scores), bool)
    return covered_share(found.boxes, np.unpackbits(valid_bits, axis=1)) >= _LEAST_VALID


def cut_by_scene(
    boxes: np.ndarray, window: Sequence[int], size: Sequence[int], valid_bits: np.ndarray | None
) -> np.ndarray:
    """Which of a tile's boxes are at the edge of its scene, or of the valid pixels."""
    cut = reaching(boxes + np.tile(window[:2], 2), (0, 0, *size), EDGE)
    if valid_bits is not None:
        blank = 1 - np.unpackbits(valid_bits, axis=1, count=window[2])
        cut |= covered_share(boxes + _OUTWARD * EDGE, blank) > 0
    return cut


def reaching(boxes: np.ndarray, frame: Sequence[int], margin: int) -> np.ndarray:
    """Which boxes come within ``margin`` of the frame's edge, or pass it."""
    return ((np.array(frame) - boxes) * _OUTWARD <= margin).any(axis=1)


def covered_share(boxes: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Of the pixels under each box, the share that is 1."""
    sums = cv2.integral(pixels)
    limits = sums.shape[1] - 1, sums.shape[0] - 1
    boxes = np.nan_to_num(boxes)
    left, top = np.clip(np.floor(boxes[:, :2]), 0, limits).astype(int).T
    right, bottom = np.clip(np.ceil(boxes[:, 2:]), 0, limits).astype(int).T
    ones = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return ones / np.maximum((right - left) * (bottom - top), 1)


def on_ground(points: np.ndarray, area: shapely.Geometry) -> np.ndarray:
    """A point on the border of two areas is in only one of them."""
    shapely.prepare(area)
    return shapely.intersects_xy(area, *(points + 1e-5).T)
