"""Matches detections with the truth through hotcoco, which gets arrays where it can."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import hotcoco
import numpy as np


class Curves(NamedTuple):
    """As pycocotools accumulates them. -1 stands where there is no object."""

    precision: np.ndarray  # By IoU threshold, recall, class, area range and cap on detections.
    recall: np.ndarray  # The same without the second.


class Truth:
    """Images and classes are numbered by their places, since COCO files also have ids of text.

    Args:
        images: Id -> an image of a COCO file.
        annotations: Those of a COCO file.
        category_ids: That of each of the model's labels. Other categories are not scored.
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
        if stranger := next((one for one in found if one['img_id'] not in self._places), None):
            raise ValueError(
                f"image {stranger['img_id']!r} is not in the metric's annotations: give the metric "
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
