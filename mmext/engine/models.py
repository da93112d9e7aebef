"""Builds a config's model where no Runner does, and fits its precision to the device."""

import copy

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import MODELS


def model_options(config: Config) -> dict:
    """A copy of ``config.model``, with the top-level ``data_preprocessor`` that a Runner adds."""
    options = copy.deepcopy(config.model)
    if config.get('data_preprocessor'):
        options.setdefault('data_preprocessor', copy.deepcopy(config.data_preprocessor))
    return options


def build_model(options: dict) -> BaseModel:
    """The model on the CPU, for a single process: SyncBN would need a process group."""
    return revert_sync_batchnorm(MODELS.build(options))


def drop_amp_on_cpu(optim_wrapper: dict) -> bool:
    """Change an optimizer wrapper's config in place, and say whether that was needed."""
    if get_device() != 'cpu' or 'AmpOptimWrapper' not in str(optim_wrapper.get('type')):
        return False
    for key in ('type', 'loss_scale', 'dtype', 'use_fsdp'):
        optim_wrapper.pop(key, None)
    return True
