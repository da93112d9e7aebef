"""The labels that mmdet's ``CocoMetric`` has read, and the category that it gives each output."""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import numpy as np

from .patches import Patches

if TYPE_CHECKING:
    from mmdet.evaluation import CocoMetric


def read_truth(metric: 'CocoMetric') -> dict | None:
    """The content of its ``ann_file``. None if it has none, or if its categories are settled."""
    api = getattr(metric, '_coco_api', None)
    return None if api is None or metric.cat_ids is not None else api.dataset


def score_by_name(metric: 'CocoMetric', ids: Sequence) -> None:
    """``ids`` has the category of each of the model's outputs. Call it after changing the truth."""
    api = metric._coco_api
    with redirect_stdout(io.StringIO()):
        api.createIndex()
    api.img_ann_map, api.cat_img_map = api.imgToAnns, api.catToImgs
    # pycocotools sorts the ids, and the metric would then give each class another's figures.
    metric.cat_ids = sorted(ids)
    places = np.argsort(np.argsort(ids))

    def compute(compute_stock: Callable[[list], dict], results: list) -> dict:
        return compute_stock([(t, dict(p, labels=places[p['labels']])) for t, p in results])

    if metric.cat_ids != list(ids):
        Patches().wrap(metric, 'compute_metrics', compute)
