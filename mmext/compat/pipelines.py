"""Looks into pipelines and preprocessors, and finds the model behind mmdet's inference API."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import FrameType

from mmengine.model import ImgDataPreprocessor
from torch import Tensor, nn

from .patches import process_patches

_ENTRIES = ('__call__', '__getitem__')
Pipeline = Callable | Sequence  # A transform, a Compose, or a list of those.


def all_transforms(pipeline: Pipeline | None) -> Iterator[Callable]:
    """Also the transforms within ``RandomChoice``, ``TestTimeAug``, ``MultiBranch`` and their like."""
    if pipeline is None:
        return
    if isinstance(pipeline, Sequence):
        inner = pipeline
    else:
        yield pipeline
        held = getattr(pipeline, '__dict__', {})
        inner = [held[name] for name in ('transforms', 'subroutines') if held.get(name)]
        inner += held.get('branch_pipelines', {}).values()
    for transform in inner:
        yield from all_transforms(transform)


def running_pipelines() -> list[Pipeline]:
    """Those that have called the current transform, and those of the datasets that have.

    A dataset is not told of a wrapper such as ``MultiImageMixDataset``, which has transforms too.
    """
    pipelines = []
    frame: FrameType | None = sys._getframe(1)
    # This runs for each tile, and traceback.walk_stack would take several times as long.
    while frame:
        if frame.f_code.co_name in _ENTRIES:
            held = getattr(frame.f_locals.get('self'), '__dict__', {})
            if pipeline := held.get('pipeline') or held.get('transforms'):
                pipelines.append(pipeline)
        frame = frame.f_back
    return pipelines


def model_of_inference() -> nn.Module | None:
    """That of ``inference_detector``, if that is running. It gives a transform only a path."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    callers = (f for f in frames if f.f_globals.get('__name__') == 'mmdet.apis.inference')
    return next((frame.f_locals.get('model') for frame in callers), None)


def refuse_to_drop_bands(model: nn.Module) -> None:
    """``bgr_to_rgb`` keeps the first three channels of any image, without a word."""
    for module in model.modules():
        swaps = isinstance(module, ImgDataPreprocessor) and module._channel_conversion
        if swaps and _check_channels not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_check_channels)


@cache
def refuse_to_drop_bands_in_any_model() -> None:
    """For a dataset that a script has built, whose model mmext never gets to see."""

    def forward(
        stock: Callable,
        preprocessor: ImgDataPreprocessor,
        data: dict,
        *args: object,
        **kwargs: object,
    ) -> dict:
        if preprocessor._channel_conversion:
            _check_channels(preprocessor, (data,))
        return stock(preprocessor, data, *args, **kwargs)

    process_patches.wrap(ImgDataPreprocessor, 'forward', forward)


def _check_channels(preprocessor: ImgDataPreprocessor, arguments: tuple) -> None:
    images: Sequence = arguments[0]['inputs'] if arguments else []
    first = images[0] if len(images) else None
    if isinstance(first, Tensor) and first.ndim == 3 and len(first) > 3:
        kind = 'Seg' * type(preprocessor).__module__.startswith('mmseg.') + 'BandPreprocessor'
        raise ValueError(
            f"the data_preprocessor's bgr_to_rgb keeps only 3 of the tiles' {len(first)} channels: "
            f'give it type={kind!r} and channels={len(first)}, or choose three bands, as in '
            'bands=[3, 2, 1]'
        )
