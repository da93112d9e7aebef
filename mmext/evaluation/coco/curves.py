"""COCO's curves through hotcoco, and the figures that mmdet takes from them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import hotcoco
import numpy as np
from mmdet.evaluation.functional import bbox_overlaps

AP_ITEMS = ('mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l')
AR_ITEMS = ('AR@100', 'AR@300', 'AR@1000', 'AR_s@1000', 'AR_m@1000', 'AR_l@1000')


class Curves(NamedTuple):
    """As pycocotools accumulates them. -1 stands where there is no object."""

    precision: np.ndarray  # By IoU threshold, recall, class, area range and cap on detections.
    recall: np.ndarray  # The same axes, without the recall axis.


class CocoTruth:
    """Images and classes are numbered by position, since a COCO file's ids may be strings.

    Args:
        images: Id -> an image of a COCO file.
        annotations: The annotations of a COCO file.
        category_ids: The category of each of the model's labels. Others are not scored.
    """

    def __init__(
        self, images: Mapping, annotations: Sequence[dict], category_ids: Sequence[Hashable]
    ) -> None:
        # Sorted, since pycocotools ranks detections of equal score by their images' ids.
        self._places = {image: place for place, image in enumerate(sorted(images))}
        self._images = [
            dict(id=place, **{k: int(images[image].get(k) or 0) for k in ('width', 'height')})
            for image, place in self._places.items()
        ]
        self._labels = {category: label for label, category in enumerate(category_ids)}
        self.annotations = [row for row in annotations if row['image_id'] in self._places]
        self._converted: dict[str, hotcoco.COCO] = {}

    def score(
        self, found: Sequence[dict], metric: str, thresholds: Sequence[float], caps: Sequence[int]
    ) -> Curves:
        """``found`` has each image's results. ``metric`` is 'bbox', 'segm' or 'proposal'."""
        if metric not in self._converted:
            self._converted[metric] = self._convert(metric)
        truth = self._converted[metric]
        kind = 'segm' if metric == 'segm' else 'bbox'
        evaluation = hotcoco.COCOeval(truth, self._detections(truth, found, metric), kind)
        options = evaluation.params
        options.iou_thrs, options.max_dets = list(thresholds), list(caps)
        evaluation.params = options
        evaluation.evaluate()
        evaluation.accumulate()
        curves = evaluation.eval
        assert curves is not None
        return Curves(curves['precision'], curves['recall'])

    def _convert(self, metric: str) -> hotcoco.COCO:
        rows = [row for row in self.annotations if row['category_id'] in self._labels]
        classes = len(self._labels)
        if metric == 'proposal':  # One class, in the order that decides pycocotools' ties.
            rows, classes = sorted(rows, key=lambda row: self._labels[row['category_id']]), 1
        for key in ('area', 'segmentation' if metric == 'segm' else 'bbox'):
            if lacking := next((row for row in rows if row.get(key) in (None, [])), None):
                raise ValueError(
                    f'an annotation of image {lacking["image_id"]!r} has no {key}, which '
                    f'metric={metric!r} needs: add it, or choose another metric'
                )
        return hotcoco.COCO.from_arrays(
            self._images,
            [dict(id=label, name=str(label)) for label in range(classes)],
            np.array([self._places[row['image_id']] for row in rows], int),
            np.array([self._labels[row['category_id']] for row in rows], int) % classes,
            np.array([row.get('bbox') or (0, 0, 0, 0) for row in rows], float).reshape(-1, 4),
            area=np.array([row['area'] for row in rows], float),
            iscrowd=np.array([int(row.get('iscrowd') or 0) for row in rows], bool),
            segmentation=[row['segmentation'] for row in rows] if metric == 'segm' else None,
        )

    def _detections(self, truth: hotcoco.COCO, found: Sequence[dict], metric: str) -> hotcoco.COCO:
        found = [image for image in found if len(image['labels'])]
        if unlisted := next((one for one in found if one['img_id'] not in self._places), None):
            raise ValueError(
                f"image {unlisted['img_id']!r} is not in the metric's annotations: give the metric "
                "the same ann_file as the dataset's"
            )
        counts = [len(image['labels']) for image in found]
        # Image, x, y, width, height, score, class.
        table = np.empty((sum(counts), 7))
        table[:, 0] = np.repeat([self._places[image['img_id']] for image in found], counts)
        table[:, 1:5] = np.concatenate([image['bboxes'][:, :4] for image in found])
        table[:, 3:5] -= table[:, 1:3]
        key = 'mask_scores' if metric == 'segm' else 'scores'
        table[:, 5] = np.concatenate([image.get(key, image['scores']) for image in found])
        table[np.isnan(table[:, 5]), 5] = np.finfo(float).min  # pycocotools ranks them last.
        table[:, 6] = np.concatenate([image['labels'] for image in found])
        if len(unknown := table[(table[:, 6] < 0) | (table[:, 6] >= len(self._labels)), 6]):
            raise ValueError(
                f'the model has predicted label {unknown.max():.0f}, but only '
                f"{len(self._labels)} of the dataset's classes are categories of the annotations: "
                'check num_classes, and the spelling in metainfo'
            )
        if metric == 'proposal':
            table = table[np.argsort(table[:, 6], kind='stable')]
            table[:, 6] = 0
        if metric != 'segm':
            return truth.load_res(table)

        masks = [mask for image in found for mask in image['masks']]
        detections = truth.load_res(table, segmentation=masks)
        # Small, medium and large go by the mask's area, and not the box's.
        detections.update_anns(ids=np.arange(1, len(masks) + 1), area=hotcoco.mask.area(masks))
        return detections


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
    return [[_mean(part, np.nan) for part in _ap_parts(table, thresholds)] for table in classes]


def _ap_parts(precision: np.ndarray, thresholds: Sequence[float]) -> list[np.ndarray]:
    """From precision with thresholds on its first axis, and area ranges on its last."""
    at_iou = [precision[np.isclose(thresholds, iou), ..., 0] for iou in (0.5, 0.75)]
    return [precision[..., 0], *at_iou, *(precision[..., size] for size in (1, 2, 3))]


def _mean(values: np.ndarray, default: float) -> float:
    known = values[values > -1]
    return known.mean() if known.size else default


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
