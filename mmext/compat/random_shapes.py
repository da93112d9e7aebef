"""Lets the images of a step share the random numbers that decide their shape.

The n-th such decision of a sample is drawn from the step's seed and n. The decisions of one sample
so stay independent, also if it is loaded again or mixed with others, and its distribution is the
pipeline's own.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from torch import nn

from mmext.core.protocols import Samples
from mmext.core.random_state import RngState, seed_generators

from .classes import loaded_classes, mix_in
from .datasets import parts_of
from .pipelines import Pipeline, all_transforms

# A class -> the method that draws its size, and nothing else.
_SIZES = {
    'mmcv.transforms.RandomChoiceResize': '_random_select',
    'mmcv.transforms.RandomResize': '_random_scale',
    'mmdet.datasets.transforms.RandomCrop': '_get_crop_size',
}
# A class -> the method that picks among its branches.
_CHOICES = {
    'mmcv.transforms.RandomChoice': 'random_pipeline_index',
    'mmcv.transforms.RandomApply': 'random_apply',
}
# Other packages' transforms, such as RandomShortestSize, are known by their names.
_DRAWS_ONLY_A_SIZE = re.compile('Random(Choice|Shortest|Longest)?(Resize|Size)')
_CHANGES_THE_SHAPE = re.compile('Resize|Size|Crop')

# While a sample loads: its step's seed, and how many decisions of each kind it has taken.
_sharing: ContextVar[tuple[int, Counter[str]] | None] = ContextVar('sharing', default=None)


@contextmanager
def sharing_shapes(seed: int) -> Iterator[None]:
    """For loading one sample, whose transforms have been through ``share_shapes``."""
    token = _sharing.set((seed, Counter()))
    try:
        yield
    finally:
        _sharing.reset(token)


def share_shapes(dataset: Samples) -> None:
    """Outside ``sharing_shapes``, and in any copy, the transforms stay as they were."""
    for transform, method in shape_decisions(dataset):
        mix_in(transform, _sharing_mixin(method))


@cache
def _sharing_mixin(method: str) -> type:
    def decide(self: object, *args: object, **kwargs: object) -> object:
        own = getattr(super(mixin, self), method)
        if (sharing := _sharing.get()) is None:
            return own(*args, **kwargs)
        seed, taken = sharing
        taken[method] += 1
        before = RngState()
        seed_generators(method, seed, taken[method])
        try:
            return own(*args, **kwargs)
        finally:
            before.restore()

    mixin: type = type('SharesShapes', (), {method: decide})
    return mixin


def shape_decisions(dataset: Samples) -> Iterator[tuple[Callable, str]]:
    """The transforms that decide a sample's shape at random, each with the method that does so."""
    pipeline = vars(dataset).get('pipeline')
    transforms = getattr(pipeline, 'transforms', pipeline)
    for outer in reversed(transforms) if isinstance(transforms, Sequence) else ():
        for transform in all_transforms(outer):
            if method := _deciding_method(transform):
                yield transform, method
        if _ends_sharing(outer):
            return
    for part in parts_of(dataset):
        yield from shape_decisions(part)


def _deciding_method(transform: Callable) -> str | None:
    kind = type(transform)
    for path, method in _SIZES.items():
        if issubclass(kind, loaded_classes(path)) and not _is_fixed_crop(transform):
            return method
    for path, method in _CHOICES.items():
        if issubclass(kind, loaded_classes(path)) and _changes_the_shape(transform):
            return method
    return '__call__' if _DRAWS_ONLY_A_SIZE.fullmatch(kind.__name__) else None


def _is_fixed_crop(transform: Callable) -> bool:
    kind = getattr(transform, 'crop_type', None)
    if kind == 'absolute_range':
        return len(set(vars(transform)['crop_size'])) == 1
    return kind in ('absolute', 'relative')


def _changes_the_shape(pipeline: Pipeline) -> bool:
    classes = (cls for transform in all_transforms(pipeline) for cls in type(transform).__mro__)
    return any(_CHANGES_THE_SHAPE.search(cls.__name__) for cls in classes)


def _ends_sharing(transform: Callable) -> bool:
    """Whether the transforms ahead of this one must stay each image's own.

    They have no say in the shape if this one sets it. If it mixes an image with the samples before
    it, those would have the image's own size too often.
    """
    resize = getattr(transform, 'resize', transform)  # A random resize holds a plain one.
    if isinstance(resize, loaded_classes('mmcv.transforms.Resize')):
        options = vars(resize)
        is_to_a_size = options.get('scale') is not None and not options.get('keep_ratio')
        return is_to_a_size or 'pad_transform' in options  # The latter is FixShapeResize.
    if isinstance(transform, loaded_classes('mmcv.transforms.Pad')):
        return vars(transform)['size'] is not None
    return hasattr(transform, 'results_cache')


def resizes_batches(model: nn.Module) -> bool:
    """Whether the model's preprocessor gives a batch a size that its images have no say in."""
    names = 'BatchFixedSizePad', 'BatchResize', 'BatchSyncRandomResize'
    augments = loaded_classes(*(f'mmdet.models.{name}' for name in names))
    pads = loaded_classes('mmseg.models.SegDataPreProcessor')
    return any(
        isinstance(part, augments) or (isinstance(part, pads) and vars(part)['size'])
        for part in model.modules()
    )
