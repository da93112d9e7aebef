"""Fits mmdet's transforms, which expect three channels, to a tile with any number.

A transform is given three channels at a time, each time with the same random numbers.
"""

import copy
from collections.abc import Callable, Iterator

import numpy as np
from mmcv.transforms import BaseTransform

from mmext.compat.classes import loaded_classes, mix_in, plain_class
from mmext.compat.pipelines import Pipeline, all_transforms
from mmext.core.random_state import RngState

_REMEDY = 'or choose three bands, as in bands=[3, 2, 1]'
_STOCK = 'mmdet.datasets.transforms.'
_HSV = f'{_STOCK}YOLOXHSVRandomAug'
_COLOURING = (f'{_STOCK}PhotoMetricDistortion', f'{_STOCK}ColorTransform', _HSV)
# They paint on a canvas of three channels, or fill with a colour. Their subclasses count too.
_PAINTING = tuple(
    _STOCK + name
    for name in (
        'Mosaic',
        'MixUp',
        'CachedMixUp',
        'RandomAffine',
        'GeomTransform',
        'Pad',
        'Expand',
        'CutOut',
        'RandomErasing',
        'RandomCenterCropPad',
    )
)

Call = Callable[[BaseTransform, dict], dict | None]


class _AnyChannels(BaseTransform):
    def __call__(self, results: dict) -> dict | None:
        return _keeping_channels(plain_class(self).__call__, self, results)


def fit_to_any_channels(pipeline: Pipeline) -> None:
    for transform in all_transforms(pipeline):
        if isinstance(transform, BaseTransform):
            mix_in(transform, _AnyChannels)


def _channels(results: dict | None) -> int:
    image = results.get('img') if isinstance(results, dict) else None
    return image.shape[2] if isinstance(image, np.ndarray) and image.ndim == 3 else 0


def _keeping_channels(call: Call, transform: BaseTransform, results: dict) -> dict | None:
    before = _channels(results)
    if before in (0, 3) or 'reader' not in results:
        return call(transform, results)
    if isinstance(transform, loaded_classes(*_COLOURING)):
        return _colour(call, transform, results)
    if isinstance(transform, loaded_classes(*_PAINTING)):
        return _paint(call, transform, results)
    outcome = call(transform, results)
    if before == 1 and isinstance(outcome, dict) and np.ndim(outcome.get('img', 0)) == 2:
        outcome['img'] = outcome['img'][..., None]  # OpenCV drops the axis of a single channel.
    # A user's own transform may mean to drop bands, and a wrapper may hold such a transform.
    module = type(transform).__module__
    is_stock = module.startswith(('mmdet.', 'mmcv.')) and not module.endswith('.wrappers')
    if is_stock and before > 3 and 0 < (after := _channels(outcome)) < before:
        raise ValueError(
            f'{type(transform).__name__} keeps only {after} of the {before} channels of '
            f'{results.get("img_path", "a tile")}: take it out of the pipeline, {_REMEDY}'
        )
    return outcome


def _with_the_same_draws(groups: list[list[int]]) -> Iterator[list[int]]:
    state = RngState()
    for group in groups:
        state.restore()
        yield group


def _showing(results: dict, group: list[int]) -> dict:
    """A copy with those channels, also of the samples that it is to be mixed with."""
    own = copy.deepcopy(
        {key: results[key] for key in results if key not in ('img', 'mix_results', 'dataset')}
    )
    own['img'] = np.ascontiguousarray(results['img'][..., group])
    if 'mix_results' in results:
        own['mix_results'] = [_showing(other, group) for other in results['mix_results']]
    return own


def _colour(call: Call, transform: BaseTransform, results: dict) -> dict:
    """A band beside B, G and R is taken as a grey image, so its brightness and contrast follow theirs."""
    image, count = results['img'], _channels(results)
    groups = [[0, 1, 2]] * (count > 3) + [[band] * 3 for band in range(3 * (count > 3), count)]
    planes = []
    for group in _with_the_same_draws(groups):
        pixels = np.ascontiguousarray(image[..., group])
        # YOLOX's transform adds saturation, which would give a grey image a colour.
        if not (count > 3 and group[0] and isinstance(transform, loaded_classes(_HSV))):
            pixels = (call(transform, dict(results, img=pixels)) or results)['img']
        planes.append(pixels if group == [0, 1, 2] else pixels.max(axis=2))
    return dict(results, img=np.dstack(planes))


def _paint(call: Call, transform: BaseTransform, results: dict) -> dict | None:
    count = _channels(results)
    groups = [
        [min(band, count - 1) for band in range(first, first + 3)] for first in range(0, count, 3)
    ]
    outcomes = [
        call(_twin(transform, group[0]), _showing(results, group))
        for group in _with_the_same_draws(groups)
    ]
    if not all(outcomes):
        return None
    image = np.dstack([outcome['img'] for outcome in outcomes if outcome])[..., :count]
    return {**results, **(outcomes[0] or {}), 'img': np.ascontiguousarray(image)}


def _twin(transform: BaseTransform, first_band: int) -> BaseTransform:
    """CachedMosaic and CachedMixUp remember earlier images, so each three channels need their own."""
    if not first_band or 'results_cache' not in vars(transform):
        return transform
    twins = vars(transform).setdefault('twins_by_band', {})
    if first_band not in twins:
        twins[first_band] = copy.copy(transform)
        twins[first_band].results_cache = []
    return twins[first_band]
