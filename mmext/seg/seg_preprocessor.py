"""Lets any segmentor take any number of bands."""

from mmseg.models import SegDataPreProcessor
from mmseg.utils import stack_batch

from mmext.adapter.band_preprocessor import AnyBands

_DIVISOR = 32  # The stride of most backbones.


class SegBandPreprocessor(AnyBands, SegDataPreProcessor):
    """mmseg's ``SegDataPreProcessor`` for ``channels`` bands, with a measured normalisation.

    It pads outside training too, since the tiles of small scenes differ in size.
    """

    def __init__(self, channels: int, bgr_to_rgb: bool = False, **kwargs: object) -> None:
        if kwargs.get('size') is None:
            kwargs.setdefault('size_divisor', _DIVISOR)
        super().__init__(channels, bgr_to_rgb, **kwargs)

    def forward(self, data: dict, training: bool = False) -> dict:
        data = self._normalised(data)
        if training:
            return super().forward(data, training)
        samples = self.cast_data(data.get('data_samples'))
        sizes = self.test_cfg or dict(size=self.size, size_divisor=self.size_divisor)
        inputs, paddings = stack_batch(list(data['inputs']), pad_val=self.pad_val, **sizes)
        for sample, padding in zip(samples or (), paddings, strict=False):
            sample.set_metainfo(padding)
        return dict(inputs=inputs, data_samples=samples)
