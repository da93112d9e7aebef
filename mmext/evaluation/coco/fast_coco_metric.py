"""mmdet's ``CocoMetric`` on a fast evaluator. See docs/waiting.md."""

import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric

from mmext.core.log import get_logger, text_table

from .curves import AP_ITEMS, AR_ITEMS, CocoTruth, by_class, proposal_recalls, summary
from .mask_encoding import encode_masks


class FastCocoMetric(CocoMetric):
    """``CocoMetric``, with its arguments, keys, files and figures. ``use_mp_eval`` is ignored."""

    _coco_api: COCO | None
    cat_ids: list
    img_ids: list | None

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.prepare()

    @classmethod
    def adopt(cls, metric: CocoMetric) -> None:
        """Make a ``CocoMetric`` that has not been used one of these, unless its options are refused."""
        with suppress(KeyError, ValueError):
            cls.prepare(metric)
            metric.__class__ = cls

    def prepare(self) -> None:
        if unknown := [item for item in self.metric_items or () if item not in AP_ITEMS + AR_ITEMS]:
            raise KeyError(f'metric_items has {unknown}: choose from {AP_ITEMS + AR_ITEMS}')
        if len(self.proposal_nums) < 3 and self.metrics != ['proposal_fast']:
            raise ValueError(
                f'proposal_nums={self.proposal_nums} must have three numbers, '
                'as in (100, 300, 1000)'
            )
        self._truth: CocoTruth | None = None
        self._left_out: set = set()  # Images that a script has taken out of `img_ids`.

    @property
    def _thresholds(self) -> list[float]:
        return np.atleast_1d(self.iou_thrs).tolist()

    def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            found = sample['pred_instances']
            if isinstance(masks := found.get('masks'), torch.Tensor):
                encoded = encode_masks(masks.detach())
                sample = {**sample, 'pred_instances': {**found, 'masks': encoded}}
            super().process(data_batch, [sample])

    def compute_metrics(self, results: list) -> dict[str, float]:
        if not results:
            raise ValueError(
                f"{type(self).__name__} has no sample to score: check the dataset's files"
            )
        logger = get_logger()
        labelled, found = zip(*results, strict=True)
        if self._truth is None:
            self._truth = self._read_truth(labelled)
        if self.outfile_prefix is not None:
            self.results2json(found, self.outfile_prefix)
        if self.format_only:
            logger.info(f'The results are in {os.path.dirname(self.outfile_prefix)}')
            return {}

        found = tuple(image for image in found if image['img_id'] not in self._left_out)
        figures: dict[str, float] = {}
        for metric in self.metrics:
            if metric == 'proposal_fast':
                caps = self.proposal_nums
                recalls = proposal_recalls(self._truth.annotations, found, self._thresholds, caps)
                figures |= {f'AR@{cap}': recall for cap, recall in zip(caps, recalls, strict=True)}
            elif metric == 'segm' and 'masks' not in found[0]:
                raise KeyError("metric='segm' needs masks, and the model has predicted none")
            elif any(len(image['labels']) for image in found):
                figures |= self._score(self._truth, found, metric)
            else:
                logger.error('The model has detected nothing in the whole dataset.')
                break
        return figures

    def _read_truth(self, labelled: Sequence[dict]) -> CocoTruth:
        classes = self.dataset_meta['classes']
        if self._coco_api is None:
            if self.outfile_prefix is None:
                self.cat_ids = list(range(len(classes)))
                return _truth_of_samples(labelled, len(classes))
            self._coco_api = COCO(self.gt_to_coco_json(labelled, self.outfile_prefix))
        api = self._coco_api
        if self.cat_ids is None:
            self.cat_ids = api.get_cat_ids(cat_names=classes)
        if self.img_ids is None:
            self.img_ids = api.get_img_ids()
        self._left_out = api.imgs.keys() - self.img_ids
        annotations = api.dataset.get('annotations', [])
        self._warn_where_coco_metric_errs(annotations)
        images = {key: image for key, image in api.imgs.items() if key not in self._left_out}
        return CocoTruth(images, annotations, self.cat_ids)

    def _warn_where_coco_metric_errs(self, annotations: list[dict]) -> None:
        ids = [annotation['id'] for annotation in annotations]
        errors = {
            'counts a match with the annotation whose id is 0 as a miss': 0 in ids,
            'confuses annotations that have the same id': len(set(ids)) < len(ids),
            "gives each class another's figures, since the categories are not in the order of "
            'their ids': self.classwise and self.cat_ids != sorted(self.cat_ids),
        }
        for error in (text for text, applies in errors.items() if applies):
            get_logger().warning(
                f"FastCocoMetric's figures may differ from CocoMetric's, which {error}."
            )

    def _score(self, truth: CocoTruth, found: Sequence[dict], metric: str) -> dict[str, float]:
        logger = get_logger()
        thresholds, caps = self._thresholds, sorted(self.proposal_nums)
        curves = truth.score(found, metric, thresholds, caps)
        whole = summary(curves, thresholds, caps)
        logger.info(f'{metric}\n{text_table(list(whole), [_printed(list(whole.values()))])}')
        items = self.metric_items
        if metric == 'proposal':
            return {i: float(f'{whole[i]:.3f}') for i in (AR_ITEMS if items is None else items)}

        figures = {}
        if self.classwise:
            rows = list(zip(self._class_names(), by_class(curves, thresholds), strict=True))
            figures = {f'{name}_precision': round(row[0], 3) for name, row in rows}
            lines = [[name, *_printed(row)] for name, row in rows]
            logger.info('\n' + text_table(['category', *AP_ITEMS], lines))
        for item in AP_ITEMS if items is None else items:
            figures[f'{metric}_{item}'] = float(round(whole[item], 3))
        # Scripts look for this line in mmdet's logs.
        logger.info(f'{metric}_mAP_copypaste: {" ".join(_printed([whole[i] for i in AP_ITEMS]))}')
        return figures

    def _class_names(self) -> Sequence[str]:
        if self._coco_api is None:
            return self.dataset_meta['classes']
        return [self._coco_api.cats[category]['name'] for category in self.cat_ids]


def _truth_of_samples(labelled: Sequence[dict], classes: int) -> CocoTruth:
    """From the instances that a pipeline has packed, where there is no ``ann_file``."""
    annotations = []
    for image in labelled:
        for instance in image['anns']:
            left, top, right, bottom = instance['bbox'][:4]
            annotations.append(
                dict(
                    image_id=image['img_id'],
                    category_id=int(instance['bbox_label']),
                    bbox=[left, top, right - left, bottom - top],
                    area=(right - left) * (bottom - top),
                    iscrowd=instance.get('ignore_flag', 0),
                    segmentation=instance.get('mask') or None,
                )
            )
    return CocoTruth({image['img_id']: image for image in labelled}, annotations, range(classes))


def _printed(values: Sequence[float]) -> list[str]:
    return [f'{value:.3f}' for value in values]
