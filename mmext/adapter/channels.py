"""Fits mmdet's and mmseg's transforms, which expect three channels, to a tile with any number.

A transform is given three channels at a time, each time with the same random numbers.
"""

import copy
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np
from mmcv.transforms import BaseTransform

from mmext.compat.classes import loaded_classes, mix_in, plain_class
from mmext.compat.pipelines import all_transforms, running_pipelines
from mmext.core.random_state import RngState

_STOCK, _SEG = 'mmdet.datasets.transforms.', 'mmseg.datasets.transforms.'
_HSV = f'{_STOCK}YOLOXHSVRandomAug'
_COLOURING = (
    f'{_STOCK}PhotoMetricDistortion',
    f'{_STOCK}ColorTransform',
    _HSV,
    f'{_SEG}PhotoMetricDistortion',
)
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
) + tuple(_SEG + name for name in ('RandomMosaic', 'RandomCutOut', 'RandomRotate'))


class _AnyChannels(BaseTransform):
    def __call__(self, results: dict) -> dict | None:
        before = _channels(results)
        if before in (0, 3) or 'reader' not in results:
            return _call(self, results)
        if isinstance(self, loaded_classes(*_COLOURING)):
            return _colour(self, results)
        if isinstance(self, loaded_classes(*_PAINTING)):
            return _paint(self, results)
        outcome = _call(self, results)
        if before == 1 and isinstance(outcome, dict) and np.ndim(outcome.get('img', 0)) == 2:
            outcome['img'] = outcome['img'][..., None]  # OpenCV drops the axis of a single channel.
        # A user's own transform may mean to drop bands, and a wrapper may hold such a transform.
        module = type(self).__module__
        is_stock = module.startswith(('mmdet.', 'mmseg.', 'mmcv.')) and not module.endswith(
            '.wrappers'
        )
        if is_stock and before > 3 and 0 < (after := _channels(outcome)) < before:
            raise ValueError(
                f'{type(self).__name__} keeps only {after} of the {before} channels of '
                f'{results.get("img_path", "a tile")}: take it out of the pipeline, or choose '
                'three bands, as in bands=[3, 2, 1]'
            )
        return outcome


# By the transform that loads tiles: the id and the length of each pipeline that it last ran in.
_fitted: WeakKeyDictionary[BaseTransform, list[tuple]] = WeakKeyDictionary()


def fit_to_any_channels(loader: BaseTransform) -> None:
    """Fit the transforms that will follow ``loader``, which is running now."""
    pipelines = running_pipelines()
    marks = [(id(one), len(one) if isinstance(one, list) else 0) for one in pipelines]
    if _fitted.get(loader) != marks:
        _fitted[loader] = marks
        for transform in all_transforms(pipelines):
            if isinstance(transform, BaseTransform) and transform is not loader:
                mix_in(transform, _AnyChannels)


def _channels(results: dict | None) -> int:
    image = results.get('img') if isinstance(results, dict) else None
    return image.shape[2] if isinstance(image, np.ndarray) and image.ndim == 3 else 0


def _call(transform: BaseTransform, results: dict) -> dict | None:
    return plain_class(transform).__call__(transform, results)


def _with_the_same_draws(groups: list[list[int]]) -> Iterator[list[int]]:
    state = RngState()
    for group in groups:
        state.restore()
        yield group


def _with_channels(results: dict, group: list[int]) -> dict:
    """A copy of ``results``, and of the samples to mix with it, with only these channels."""
    copied = copy.deepcopy(
        {key: results[key] for key in results if key not in ('img', 'mix_results', 'dataset')}
    )
    copied['img'] = np.ascontiguousarray(results['img'][..., group])
    if 'mix_results' in results:
        copied['mix_results'] = [_with_channels(other, group) for other in results['mix_results']]
    return copied


def _colour(transform: BaseTransform, results: dict) -> dict:
    """A band besides B, G and R is treated as a grey image, with their brightness and contrast."""
    image, count = results['img'], _channels(results)
    groups = [[0, 1, 2]] * (count > 3) + [[band] * 3 for band in range(3 * (count > 3), count)]
    planes = []
    for group in _with_the_same_draws(groups):
        pixels = np.ascontiguousarray(image[..., group])
        # YOLOX's transform adds saturation, which would give a grey image a colour.
        if not (count > 3 and group[0] and isinstance(transform, loaded_classes(_HSV))):
            pixels = (_call(transform, dict(results, img=pixels)) or results)['img']
        planes.append(pixels if group == [0, 1, 2] else pixels.max(axis=2))
    return dict(results, img=np.dstack(planes))


def _paint(transform: BaseTransform, results: dict) -> dict | None:
    count = _channels(results)
    groups = [
        [min(band, count - 1) for band in range(first, first + 3)] for first in range(0, count, 3)
    ]
    outcomes = [
        _call(_twin(transform, group[0]), _with_channels(results, group))
        for group in _with_the_same_draws(groups)
    ]
    if not all(outcomes):
        return None
    image = np.dstack([outcome['img'] for outcome in outcomes if outcome])[..., :count]
    return {**results, **(outcomes[0] or {}), 'img': np.ascontiguousarray(image)}


def _twin(transform: BaseTransform, first_band: int) -> BaseTransform:
    """CachedMosaic and CachedMixUp remember images, so each group of channels needs a copy."""
    if not first_band or 'results_cache' not in vars(transform):
        return transform
    twins = vars(transform).setdefault('twins_by_band', {})
    if first_band not in twins:
        twins[first_band] = copy.copy(transform)
        twins[first_band].results_cache = []
    return twins[first_band]
