"""An mmseg dataset whose samples are tiles of large scenes, with their masks."""

import numpy as np
from mmcv.transforms import BaseTransform

import mmext.compat.object_stores  # noqa: F401  (For weights at hf://, under any Runner.)
from mmext.adapter.raster_dataset import RasterDataset
from mmext.adapter.transforms import MASK_LOADER
from mmext.compat.classes import loaded_classes, mix_in
from mmext.compat.pipelines import all_transforms
from mmext.geo.base_dataset import Tile
from mmext.geo.labels.legend import default_palette
from mmext.geo.mask_tiles import MaskTiles


class CachedRasterSegDataset(RasterDataset, MaskTiles):
    """``CachedRasterDataset`` for mmseg. ``ann_file`` is a label raster or polygons.

    ``metainfo`` has the ``classes``, and may have their ``palette`` and their ``values`` in a raster.
    """

    @classmethod
    def _load_metainfo(cls, metainfo: dict | None = None) -> dict:
        loaded = super()._load_metainfo(metainfo)
        classes = loaded.get('classes') or ()
        for name in ('palette', 'values'):
            if loaded.get(name) is not None and len(loaded[name]) != len(classes):
                raise ValueError(
                    f'metainfo has {name}={loaded[name]} for the {len(classes)} classes {classes}: '
                    'give one for each class'
                )
        return dict(loaded, palette=loaded.get('palette') or default_palette(classes))

    def full_init(self) -> None:
        self._values = self._metainfo.get('values')
        super().full_init()

    def _with_targets(self, record: dict, tile: Tile) -> dict:
        # Each time, since a spawned worker gets the pipeline without its mixins.
        for transform in all_transforms(self.pipeline):
            if isinstance(transform, loaded_classes(MASK_LOADER)):
                mix_in(transform, _LoadsTileMask)
        return dict(record, seg_fields=[], tile_mask=self.mask(tile) if self._labels else None)

    def scene_facts(self, tile: Tile) -> dict[str, object]:
        facts = super().scene_facts(tile)
        if self.is_scored and self._labels:
            first, end = self._index.tile_ends[tile.scene : tile.scene + 2]
            others = np.delete(self._index.windows[first:end], tile.number - first, axis=0)
            is_near = (abs(others[:, :2] - tile.window[:2]) < self.tile_size).all(axis=1)
            facts.update(true_classes=self.mask(tile), other_windows=others[is_near])
        return facts


class _LoadsTileMask(BaseTransform):
    """Before mmseg's ``LoadAnnotations``, which would look for a file."""

    def transform(self, results: dict) -> dict:
        if 'tile_mask' not in results:
            return super().transform(results)
        if self.reduce_zero_label:
            raise ValueError(
                'LoadAnnotations has reduce_zero_label=True, but the classes of tiles come from '
                'metainfo: leave it out, and give the dataset class_map={0: None} to ignore 0'
            )
        if (mask := results.pop('tile_mask')) is not None:
            results['gt_seg_map'] = mask
            results['seg_fields'].append('gt_seg_map')
        return results
