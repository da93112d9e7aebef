"""Builds a config's detector, and makes sure that the checkpoint is that detector's."""

from collections.abc import Sequence
from functools import partial

from mmengine.device import get_device
from mmengine.model import BaseModel
from mmengine.runner import load_checkpoint

from mmext.core.models import build_model
from mmext.core.weights import check_class_names, load_fitting
from mmext.upstream.heads import mismatch


def load_detector(
    options: dict, checkpoint: str, classes: Sequence | None
) -> tuple[BaseModel, Sequence]:
    """The model, ready to predict, and its class names: the given ones, or else the checkpoint's."""
    model = build_model(options)
    load = partial(load_checkpoint, model, checkpoint, map_location='cpu')
    if not (names := check_class_names(checkpoint, load_fitting(model, checkpoint, load), classes)):
        raise ValueError(
            f'neither the config nor {checkpoint} names the classes: '
            "give the dataset metainfo=dict(classes=('tree',))"
        )
    if problem := mismatch(model, [names]):
        raise ValueError(problem.message)
    return model.to(get_device()).eval(), names
