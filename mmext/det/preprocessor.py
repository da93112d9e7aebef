"""Lets any detector take any number of bands."""

from mmdet.models.data_preprocessors import DetDataPreprocessor

from mmext.adapter.band_preprocessor import AnyBands


class BandPreprocessor(AnyBands, DetDataPreprocessor):
    """mmdet's ``DetDataPreprocessor`` for ``channels`` bands, with a measured normalisation."""

    def forward(self, data: dict, training: bool = False) -> dict:
        return super().forward(self._normalised(data), training)
