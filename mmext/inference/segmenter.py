"""A model of mmseg, whose result for a tile is its votes for each pixel's class."""

from collections.abc import Iterable, Sequence

import mmseg.models  # noqa: F401  (A helper imports it while it waits for the leader.)
import numpy as np
from mmseg.structures import SegDataSample

from mmext.geo.labels.legend import default_palette
from mmext.geo.stitching.blending import Votes, class_probabilities, common_part
from mmext.geo.stitching.tile_votes import pack_votes
from mmext.geo.tiling.windows import Tiling
from mmext.geo.writers.geotiff import MapKey

from .trained_model import TrainedModel


class Segmenter(TrainedModel):
    scope, sample_type = 'mmseg', SegDataSample

    @property
    def key(self) -> MapKey:
        values = self._for_each_class('values')
        if not values or any(str(value).startswith('#') for value in values):  # Those are colours.
            values = range(len(self.classes))
        palette = self._for_each_class('palette') or default_palette(self.classes)
        return MapKey(self.classes, list(map(int, values)), np.array(palette, int)[:, :3].tolist())

    def _for_each_class(self, name: str) -> Sequence:
        """From the config, or else from the checkpoint. Empty if neither has it."""
        for metainfo in (self.tiles.example.metainfo, self.meta.get('dataset_meta') or {}):
            if (found := metainfo.get(name)) is not None and len(found) == len(self.classes):
                return list(found)
        return []

    def postprocess(self, samples: Iterable[tuple[int, SegDataSample]], tiling: Tiling) -> bytes:
        return pack_votes((tile, self._votes(sample, tile, tiling)) for tile, sample in samples)

    def _votes(self, sample: SegDataSample, tile: int, tiling: Tiling) -> Votes:
        *_, width, height = window = sample.window
        shares = class_probabilities(sample.seg_logits.data, sample.pred_sem_seg.data)
        if shares.shape != (len(self.classes), height, width):
            raise ValueError(
                f'the model gives {" x ".join(map(str, shares.shape))} scores for a tile of '
                f'{height} x {width} pixels and {len(self.classes)} classes: correct num_classes, '
                "or the dataset's metainfo"
            )
        left, top, right, bottom = tiling.sole_part(tile)
        alone = np.zeros((height, width), bool)
        alone[common_part(window, (left, top, right - left, bottom - top))[0]] = True
        bits = sample.get('valid_bits')
        valid = None if bits is None else np.unpackbits(bits, axis=1, count=width).view(bool)
        return Votes.of(shares, window, valid, alone)
