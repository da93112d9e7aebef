"""Builds a config's model where no Runner does."""

import copy

from mmengine.config import Config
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
