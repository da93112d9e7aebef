"""Tries another's model on a project's tiles, since some need a pipeline or an image size of their own."""

import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.logging import MessageHub
from mmengine.registry import DATASETS, init_default_scope

from mmext.core.errors import error_line
from mmext.engine.models import build_model, model_options


def try_out(text: str, name: str) -> None:
    """A loss and a prediction, with the config whose ``text`` this is."""
    config = Config.fromstring(text, '.py')
    init_default_scope(config.get('default_scope') or 'mmdet')
    train, val = (DATASETS.build(config[f'{mode}_dataloader'].dataset) for mode in ('train', 'val'))
    MessageHub.get_current_instance().update_info_dict(dict(iter=0, epoch=0))  # Some heads ask.
    try:
        model = build_model(model_options(config)).to(get_device())
        model.data_preprocessor.set_normalisation(128, 64)
        with torch.no_grad():
            batch = model.data_preprocessor(pseudo_collate([train[0], train[-1]]), True)
            model(**batch, mode='loss')
            model.eval().val_step(pseudo_collate([val[0]]))
    except Exception as error:
        raise ValueError(
            f'--model {name} fails on these tiles ({error_line(error)[:200]}). It may need a '
            'pipeline or an image size of its own: choose another, such as FCOS, RTMDet or an R-CNN.'
        ) from error
