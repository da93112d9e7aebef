"""COCO's AP, for scenes with thousands of objects.

pycocotools compares every detection with every object in Python. This looks only at boxes that
meet, and gives the same figures.
"""

from dataclasses import dataclass, replace

import numpy as np
import shapely

from mmext.geo.stitching.merge import Detections
from mmext.geo.targets.boxes import area, intersection, touching
from mmext.geo.targets.shapes import shared_area

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# All, small, medium, large.
_AREA_RANGES = np.array([(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)])
_RECALLS = np.linspace(0, 1, 101)
FALSE, TRUE, IGNORED = 0, 1, 2


@dataclass
class GroundTruth:
    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray | None = None  # By default the areas of the boxes.
    outlines: np.ndarray | None = None  # Are compared instead of boxes, if the detections have any.

    def take(self, rows: np.ndarray) -> 'GroundTruth':
        arrays = {name: array[rows] for name, array in vars(self).items() if array is not None}
        return replace(self, **arrays)


def average_precision(scenes: list[tuple[GroundTruth, Detections]], classes: int) -> np.ndarray:
    """AP by class, area range and IoU threshold; NaN where there is no object."""
    ranked = [found.take(np.lexsort((-found.scores, found.labels))) for _, found in scenes]
    pairs = zip(scenes, ranked, strict=True)
    outcomes = np.concatenate([_match(truth, found) for (truth, _), found in pairs], axis=-1)
    order = np.argsort(-np.concatenate([found.scores for found in ranked]), kind='stable')
    labels = np.concatenate([found.labels for found in ranked])[order]
    true_labels = np.concatenate([truth.labels for truth, _ in scenes])
    counted = ~np.concatenate([_ignored(truth) for truth, _ in scenes], axis=-1)

    result = np.full((classes, len(_AREA_RANGES), len(IOU_THRESHOLDS)), np.nan)
    for label in range(classes):
        of_class = outcomes[..., order[labels == label]]
        for size, objects in enumerate(counted[:, true_labels == label].sum(axis=1)):
            if objects:
                result[label, size] = [_area_under_curve(row, objects) for row in of_class[size]]
    return result


def _out_of_range(areas: np.ndarray) -> np.ndarray:
    return (areas < _AREA_RANGES[:, :1]) | (areas > _AREA_RANGES[:, 1:])


def _ignored(truth: GroundTruth) -> np.ndarray:
    return truth.crowd | _out_of_range(area(truth.boxes) if truth.areas is None else truth.areas)


def _areas(shapes: GroundTruth | Detections) -> np.ndarray:
    return area(shapes.boxes) if shapes.outlines is None else shapely.area(shapes.outlines)


def overlaps(truth: GroundTruth, found: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Two rows of indices, of detections and objects of one class that meet, and their IoUs."""
    pairs = touching(found.boxes, truth.boxes)
    guess, real = pairs = pairs[:, found.labels[pairs[0]] == truth.labels[pairs[1]]]
    if found.outlines is None or truth.outlines is None:
        shared = area(intersection(found.boxes[guess], truth.boxes[real]))
    else:
        shared = shared_area(found.outlines[guess], truth.outlines[real])
    # A crowd is matched by anything that lies within it.
    rest = np.where(truth.crowd[real], 0, _areas(truth)[real] - shared)
    return pairs, shared / np.maximum(_areas(found)[guess] + rest, 1e-12)


def _match(truth: GroundTruth, found: Detections) -> np.ndarray:
    """The outcomes by area range, threshold and detection. ``found`` is best first in a class."""
    (guess, real), iou = overlaps(truth, found)
    outcomes = np.empty((len(_AREA_RANGES), len(IOU_THRESHOLDS), len(found.scores)), np.int8)
    outcomes[...] = np.where(_out_of_range(_areas(found)), IGNORED, FALSE)[:, None]
    crowd = truth.crowd.tolist()
    for size, ignored in enumerate(_ignored(truth)):
        preferred = np.lexsort((-real, -iou, ignored[real], guess))
        for level, threshold in enumerate(IOU_THRESHOLDS):
            close = preferred[iou[preferred] >= threshold]
            matches, taken = {}, set()
            for one, other in zip(guess[close].tolist(), real[close].tolist(), strict=True):
                if one not in matches and (other not in taken or crowd[other]):
                    matches[one] = other
                    taken.add(other)
            is_ignored = ignored[list(matches.values())]
            outcomes[size, level, list(matches)] = np.where(is_ignored, IGNORED, TRUE)
    return outcomes


def _area_under_curve(outcomes: np.ndarray, objects: int) -> float:
    true = np.cumsum(outcomes[outcomes != IGNORED] == TRUE)
    precision = np.append(true / np.arange(1, len(true) + 1), 0)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return float(best_from_here[np.searchsorted(true / objects, _RECALLS)].mean())
