"""Lets any detector take any number of bands."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from mmdet.models.data_preprocessors import DetDataPreprocessor

from mmext.core.options import true_or_false, whole_number
from mmext.core.protocols import Samples

from .stem import widen_when_attached

_SAMPLES = 64
_UNSTATED = ('mean', 'std', 'rgb_to_bgr')


class BandPreprocessor(DetDataPreprocessor):
    """mmdet's ``DetDataPreprocessor`` for ``channels`` bands, with a normalisation that is measured.

    The backbone of the detector that has it gets a first layer for that many bands.

    Args:
        bgr_to_rgb: Reverse the first three channels, as most pretrained weights need.
    """

    def __init__(self, channels: int, bgr_to_rgb: bool = False, **kwargs: object) -> None:
        if given := [name for name in _UNSTATED if kwargs.get(name)]:
            raise ValueError(
                f'BandPreprocessor measures the mean and std, and takes no {given}: leave those '
                "out, or add _delete_=True if they come from the config's base"
            )
        super().__init__(**kwargs)
        self.channels = whole_number(channels, 'channels')
        swaps = true_or_false(bgr_to_rgb, 'bgr_to_rgb') and channels >= 3
        self._order = [2, 1, 0, *range(3, channels)] if swaps else list(range(channels))
        # In the order of the tiles' channels. A checkpoint has them, and a std of 0 means unknown.
        self.register_buffer('band_mean', torch.zeros(channels))
        self.register_buffer('band_std', torch.zeros(channels))
        self._is_measured = False
        widen_when_attached(BandPreprocessor)

    def measure_once(self, dataset: Samples) -> None:
        """From samples as the pipeline gives them. Pixels that are 0 in every band are blank."""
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
                'BandPreprocessor found only blank tiles to measure: look at them with '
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
                f'BandPreprocessor has channels={self.channels}, but a tile has {len(image)}: '
                "correct it, or the dataset's bands"
            )

    def forward(self, data: dict, training: bool = False) -> dict:
        # Asked only until it holds, since reading a GPU's tensor waits for that GPU.
        self._is_measured = self._is_measured or bool(self.band_std.all())
        if not self._is_measured:
            raise ValueError(
                'BandPreprocessor has no normalisation, which is measured when training on a '
                'CachedRasterDataset starts: load a checkpoint that was trained with this config'
            )
        mean, std = (values[self._order, None, None] for values in (self.band_mean, self.band_std))
        images = []
        for image in self.cast_data(data['inputs']):
            self._check(image)
            images.append((image.float()[self._order] - mean) / std)
        is_stacked = isinstance(data['inputs'], torch.Tensor)
        return super().forward(
            dict(data, inputs=torch.stack(images) if is_stacked else images), training
        )


def _images(dataset: Samples) -> Iterator[torch.Tensor]:
    failures = []
    with _own_random_numbers():
        for index in (indices := random.sample(range(len(dataset)), min(len(dataset), _SAMPLES))):
            try:
                yield dataset[index]['inputs']
            except Exception as error:  # Training reports a bad tile when it comes to it.
                failures.append(error)
    if len(failures) == len(indices):
        raise failures[0]


@contextmanager
def _own_random_numbers() -> Iterator[None]:
    """The same on every rank and at every start, and without a trace on those of training."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
