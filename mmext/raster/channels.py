"""Refuses to lose a tile's fourth band, which parts of mmdet drop without a word."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmengine.model import ImgDataPreprocessor

from mmext.upstream.patches import process_patches
from mmext.upstream.pipelines import swaps_channels

_REMEDY = 'or choose three bands, as in bands=[3, 2, 1]'


@cache
def watch_transforms() -> None:
    """They may be nested, or belong to a dataset's wrapper, so this patches their base class."""
    process_patches.wrap(BaseTransform, '__call__', _keeping_channels)


@cache
def watch_preprocessors() -> None:
    process_patches.wrap(ImgDataPreprocessor, 'forward', _refusing_to_swap)


def _channels(results: object) -> int:
    image = results.get('img') if isinstance(results, dict) else None
    return image.shape[2] if isinstance(image, np.ndarray) and image.ndim == 3 else 0


def _keeping_channels(call: Callable, step: BaseTransform, results: dict) -> object:
    before = _channels(results)
    if before > 3 and type(step).__name__ == 'YOLOXHSVRandomAug':  # It would change nothing.
        colours, others = np.split(results['img'], [3], axis=2)
        results = call(step, dict(results, img=np.ascontiguousarray(colours)))
        return dict(results, img=np.dstack([results['img'], others]))
    outcome = call(step, results)
    # A user's own step may mean to drop bands, and a wrapper may hold such a step.
    module = type(step).__module__
    is_stock = module.startswith(('mmdet.', 'mmcv.')) and not module.endswith('.wrappers')
    if is_stock and before > 3 and 0 < (after := _channels(outcome)) < before:
        raise ValueError(
            f'{type(step).__name__} keeps only {after} of the {before} channels of '
            f'{results.get("img_path", "a tile")}: take it out of the pipeline, {_REMEDY}'
        )
    return outcome


def _refusing_to_swap(
    forward: Callable,
    preprocessor: ImgDataPreprocessor,
    data: dict,
    *args: object,
    **kwargs: object,
) -> object:
    first = data['inputs'][0] if swaps_channels(preprocessor) and len(data['inputs']) else None
    if isinstance(first, torch.Tensor) and first.ndim == 3 and len(first) > 3:
        raise ValueError(
            f"the data_preprocessor's bgr_to_rgb keeps only 3 of the tiles' {len(first)} channels: "
            f"turn it off and set the backbone's in_channels, {_REMEDY}"
        )
    return forward(preprocessor, data, *args, **kwargs)
