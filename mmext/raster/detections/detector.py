"""Builds a config's detector, and makes sure that the checkpoint is that detector's."""

import pickle
from collections.abc import Sequence

import torch
from mmengine.device import get_device
from mmengine.logging import MMLogger
from mmengine.model import BaseModel
from mmengine.runner import load_checkpoint

from mmext.core.models import build_model


def load_detector(
    options: dict, checkpoint: str, classes: Sequence | None
) -> tuple[BaseModel, Sequence]:
    """The model, ready to predict, and its class names: the given ones, or else the checkpoint's."""
    model = build_model(options)
    # Fill the weights with NaN to see which stay unset. Comparing names would not do, since
    # models rename the keys of older checkpoints as they load them.
    weights = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    for weight in weights.values():
        weight.data.fill_(torch.nan)
    try:
        stored = load_checkpoint(model, checkpoint, map_location='cpu')
    except (pickle.UnpicklingError, EOFError, OSError, RuntimeError) as error:
        raise ValueError(
            f'{checkpoint} cannot be read as a checkpoint ({error}): give a whole .pth file'
        ) from error
    if unset := [name for name, weight in weights.items() if weight.isnan().any()]:
        raise ValueError(
            f"{checkpoint} has no usable values for {len(unset)} of the model's {len(weights)} "
            f'parameters, such as {unset[0]}: give the config that it was trained with'
        )

    trained = stored.get('meta', {}).get('dataset_meta', {}).get('classes')
    if not (names := classes or trained):
        raise ValueError(
            f'neither the config nor {checkpoint} names the classes: '
            "give the dataset metainfo=dict(classes=('tree',))"
        )
    if trained and list(trained) != list(names):
        MMLogger.get_current_instance().warning(
            f"{checkpoint} was trained on {list(trained)}, but detections get the config's class "
            f'names, {list(names)}'
        )
    return model.to(get_device()).eval(), names
