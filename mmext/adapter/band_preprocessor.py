"""Lets any model take any number of bands: normalises them, and widens the first layer."""

import random
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import torch
from mmengine.model import BaseDataPreprocessor
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from mmext.compat.torch_internals import before_loading_weights
from mmext.core.options import true_or_false, whole_number
from mmext.core.protocols import Samples
from mmext.core.random_state import RngState

_SAMPLES = 64
_UNSTATED = ('mean', 'std', 'rgb_to_bgr')
_RGB = 3
_FOCUSED = 4  # YOLOX's stem stacks this many shifted copies of the image.


class AnyBands(BaseDataPreprocessor):
    """Before a toolbox's preprocessor: takes ``channels`` bands, with a measured normalisation.

    The model's backbone gets a first layer for that many bands.

    Args:
        bgr_to_rgb: Reverse the first three channels, as most pretrained weights need.
    """

    def __init__(self, channels: int, bgr_to_rgb: bool = False, **kwargs: object) -> None:
        if given := [name for name in _UNSTATED if kwargs.get(name)]:
            raise ValueError(
                f'{type(self).__name__} measures the mean and std, and takes no {given}: leave '
                "those out, or add _delete_=True if they come from the config's base"
            )
        super().__init__(**kwargs)
        self.channels = whole_number(channels, 'channels')
        swaps = true_or_false(bgr_to_rgb, 'bgr_to_rgb') and channels >= 3
        self._order = [2, 1, 0, *range(3, channels)] if swaps else list(range(channels))
        # In the order of the tiles' channels. A checkpoint has them, and a std of 0 means unknown.
        self.register_buffer('band_mean', torch.zeros(channels))
        self.register_buffer('band_std', torch.zeros(channels))
        self._is_measured = False
        _widen_new_backbones()

    def measure_once(self, dataset: Samples) -> None:
        """Measures the pipeline's samples. Pixels that are 0 in every band are blank."""
        if self.band_std.all():
            return
        count, sums = 0, torch.zeros(2, self.channels, dtype=torch.float64)
        for image in _images(dataset):
            self._check(image)
            pixels = image.flatten(1).double()
            pixels = pixels[:, (pixels != 0).any(dim=0) & pixels.isfinite().all(dim=0)]
            count += pixels.shape[1]
            sums += torch.stack([pixels.sum(dim=1), pixels.square().sum(dim=1)])
        if not count:
            raise ValueError(
                f'{type(self).__name__} found only blank tiles to measure: look at them with '
                '`mmext browse`, and set filter_cfg=dict(filter_nodata=True)'
            )
        mean, mean_square = sums / count
        std = (mean_square - mean.square()).clamp(min=0).sqrt()
        self.set_normalisation(mean, torch.where(std > 1e-6 * mean.abs(), std, 1))

    def set_normalisation(self, mean: torch.Tensor | float, std: torch.Tensor | float) -> None:
        self.band_mean[:], self.band_std[:] = mean, std

    def _check(self, image: torch.Tensor) -> None:
        if len(image) != self.channels:
            raise ValueError(
                f'{type(self).__name__} has channels={self.channels}, but a tile has '
                f"{len(image)}: correct it, or the dataset's bands"
            )

    def _normalised(self, data: dict) -> dict:
        # Checked only until it is true, since reading a GPU's tensor waits for that GPU.
        self._is_measured = self._is_measured or bool(self.band_std.all())
        if not self._is_measured:
            raise ValueError(
                f'{type(self).__name__} has no normalisation, which is measured when training on '
                'tiles starts: load a checkpoint that was trained with this config'
            )
        mean, std = (values[self._order, None, None] for values in (self.band_mean, self.band_std))
        images = []
        for image in self.cast_data(data['inputs']):
            self._check(image)
            images.append((image.float()[self._order] - mean) / std)
        inputs = torch.stack(images) if isinstance(data['inputs'], torch.Tensor) else images
        return dict(data, inputs=inputs)


def _images(dataset: Samples) -> Iterator[torch.Tensor]:
    """The same images on every rank and at every start. Training's random state is restored."""
    failures, state = [], RngState()
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    try:
        for index in (indices := random.sample(range(len(dataset)), min(len(dataset), _SAMPLES))):
            try:
                yield dataset[index]['inputs']
            except Exception as error:  # Training reports a bad tile when it reads it.
                failures.append(error)
    finally:
        state.restore()
    if len(failures) == len(indices):
        raise failures[0]


@cache
def _widen_new_backbones() -> None:
    """A model builds its preprocessor first. Many backbones have no ``in_channels`` to set."""

    def on_new_part(owner: nn.Module, name: str, part: nn.Module | None) -> None:
        preprocessor = getattr(owner, 'data_preprocessor', None) if name == 'backbone' else None
        if part is not None and isinstance(preprocessor, AnyBands):
            widen(part, preprocessor.channels)

    register_module_module_registration_hook(on_new_part)


def widen(backbone: nn.Module, channels: int) -> None:
    if channels == _RGB:
        return
    first = next((module for module in backbone.modules() if isinstance(module, nn.Conv2d)), None)
    is_focused = any(type(module).__name__ == 'Focus' for module in backbone.modules())
    copies = _FOCUSED if is_focused else 1
    accepted = copies * _RGB, copies * channels
    if first is None or first.groups > 1 or first.in_channels not in accepted:
        raise ValueError(
            f'{type(backbone).__name__} begins with {first}, which cannot be widened to '
            f'channels={channels}: leave out its in_channels, or choose three bands'
        )
    if first.in_channels != copies * channels:
        first.in_channels = copies * channels
        first.weight = nn.Parameter(
            first.weight.new_empty(len(first.weight), first.in_channels, *first.kernel_size)
        )
        first.reset_parameters()
    before_loading_weights(first, partial(_extend_stored, channels, copies))
    # The frozen layers stay frozen. Without this, train() would freeze the first one again.
    first.weight.requires_grad_(True)
    if hasattr(backbone, 'frozen_stages'):
        backbone.frozen_stages = -1


def _extend_stored(channels: int, copies: int, weights: dict, prefix: str, *_: object) -> None:
    stored = weights.get(f'{prefix}weight')
    if stored is not None and stored.shape[1] == copies * _RGB:
        widened = extended(stored.unflatten(1, (copies, _RGB)), channels)
        weights[f'{prefix}weight'] = widened.flatten(1, 2)


def extended(rgb: torch.Tensor, channels: int) -> torch.Tensor:
    """Keeps the layer's output: extra bands start at weight 0, and fewer act as a grey image."""
    if channels < _RGB:
        return rgb[:, :, :channels] + rgb[:, :, channels:].sum(dim=2, keepdim=True) / channels
    extra = rgb.new_zeros(*rgb.shape[:2], channels - _RGB, *rgb.shape[3:])
    return torch.cat([rgb, extra], dim=2)
