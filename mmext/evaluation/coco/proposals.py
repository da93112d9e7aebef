"""The recall behind ``metric='proposal_fast'``, which mmdet cannot compute with numpy 1.24 or later."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from mmdet.evaluation.functional import bbox_overlaps


def proposal_recalls(
    annotations: Sequence[dict], found: Sequence[dict], thresholds: Sequence[float], caps: list[int]
) -> np.ndarray:
    """For each cap, the mean over thresholds of the share of objects that have a proposal."""
    objects = defaultdict(list)
    for annotation in annotations:
        if not (annotation.get('ignore') or annotation.get('iscrowd')):
            x, y, width, height = annotation['bbox']
            objects[annotation['image_id']].append((x, y, x + width, y + height))
    hits = np.zeros(len(caps))
    for image in found:
        boxes = image['bboxes']
        if image['img_id'] in objects and len(boxes):
            best_first = boxes[np.argsort(boxes[:, 4])[::-1]] if boxes.shape[1] == 5 else boxes
            overlaps = bbox_overlaps(np.array(objects[image['img_id']]), best_first[:, :4])
            hits += [
                np.greater_equal.outer(_paired(overlaps[:, :n]), thresholds).sum() for n in caps
            ]
    return hits / len(thresholds) / max(1, sum(map(len, objects.values())))


def _paired(overlaps: np.ndarray) -> np.ndarray:
    """The IoUs of objects and proposals that are paired one to one, the closest pair first."""
    left, paired = overlaps.copy(), np.empty(min(overlaps.shape), overlaps.dtype)
    for place in range(len(paired)):
        row, column = divmod(int(left.argmax()), left.shape[1])
        paired[place] = left[row, column]
        left[row], left[:, column] = -1, -1
    return paired
