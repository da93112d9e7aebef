"""Builds a config's detector, and makes sure that the checkpoint is that detector's."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from mmengine.device import get_device
from mmengine.model import BaseModel
from mmengine.runner import load_checkpoint

from mmext.compat.heads import mismatch
from mmext.engine.checkpoint.weights import check_class_names, load_fitting
from mmext.engine.models import build_model
from mmext.evaluation.threshold import Threshold


class Trained(NamedTuple):
    model: BaseModel  # Ready to predict.
    classes: Sequence  # The given ones, or else the checkpoint's.
    threshold: Threshold | None
    meta: Mapping  # The checkpoint's.


def load_trained(options: dict, checkpoint: str, classes: Sequence | None) -> Trained:
    model = build_model(options)
    load = partial(load_checkpoint, model, checkpoint, map_location='cpu')
    stored = load_fitting(model, checkpoint, load)
    if not (names := check_class_names(checkpoint, stored, classes)):
        raise ValueError(
            f'neither the config nor {checkpoint} names the classes: '
            "give the dataset metainfo=dict(classes=('tree',))"
        )
    if problem := mismatch(model, [names]):
        raise ValueError(problem.message)
    return Trained(
        model.to(get_device()).eval(), names, Threshold.of(stored), stored.get('meta', {})
    )
