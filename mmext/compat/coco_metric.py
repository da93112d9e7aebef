"""The labels that mmdet's ``CocoMetric`` has read, and the category that it gives each output."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np
from mmengine.evaluator import BaseMetric

from .classes import mix_in

if TYPE_CHECKING:
    from mmdet.evaluation import CocoMetric


def read_truth(metric: 'CocoMetric') -> dict | None:
    """The content of its ``ann_file``. None if it has none, or if it has been used or fitted."""
    api = getattr(metric, '_coco_api', None)
    is_new = getattr(metric, 'cat_ids', None) is None and not isinstance(metric, _Renumbered)
    return api.dataset if api is not None and is_new else None


def score_by_name(metric: 'CocoMetric', ids: Sequence) -> None:
    """``ids`` has the category of each of the model's outputs. Call it after changing the truth."""
    api = metric._coco_api
    # pycocotools sorts the ids, and the metric would otherwise give each class another's figures.
    api.dataset['categories'].sort(key=itemgetter('id'))
    with redirect_stdout(io.StringIO()):
        api.createIndex()
    api.img_ann_map, api.cat_img_map = api.imgToAnns, api.catToImgs
    if sorted(ids) != list(ids):
        mix_in(metric, _Renumbered).label_places = np.argsort(np.argsort(ids))


class _Renumbered(BaseMetric):
    label_places: np.ndarray  # Of each output's category, among the sorted ids.
    __reduce_ex__ = object.__reduce_ex__  # A copy has the sorted truth too.

    def compute_metrics(self, results: list) -> dict:
        renumbered = [(t, dict(p, labels=self.label_places[p['labels']])) for t, p in results]
        return super().compute_metrics(renumbered)
