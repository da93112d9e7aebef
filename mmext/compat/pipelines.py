"""Looks into pipelines and preprocessors, and finds the config behind mmdet's inference API."""

import sys
from collections.abc import Iterator
from types import FrameType

from mmengine.config import Config
from mmengine.model import ImgDataPreprocessor


def all_steps(pipeline: object) -> Iterator[object]:
    """Also those within wrappers such as ``RandomChoice`` and ``TestTimeAug``."""
    if isinstance(pipeline, list | tuple):
        inner = pipeline
    else:
        yield pipeline
        held = getattr(pipeline, '__dict__', {})
        inner = [held[name] for name in ('transforms', 'subroutines') if held.get(name)]
    for step in inner:
        yield from all_steps(step)


def swaps_channels(preprocessor: ImgDataPreprocessor) -> bool:
    return preprocessor._channel_conversion


def config_of_inference() -> Config | None:
    """That of the model, if ``inference_detector`` is running. It gives a transform only a path."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get('__name__') != 'mmdet.apis.inference':
        frame = frame.f_back
    return getattr(frame.f_locals.get('model'), 'cfg', None) if frame else None
