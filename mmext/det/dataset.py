"""An mmdet dataset whose samples are tiles of large scenes."""

from importlib import import_module

from mmdet.datasets import BaseDetDataset
from mmengine.dataset import force_full_init

from mmext.adapter.raster_dataset import RasterDataset
from mmext.compat.stock_runner import at_every_run
from mmext.core.errors import naming_missing_packages
from mmext.geo.base_dataset import Tile
from mmext.geo.targets.rotation import corners_around

from .hooks.prepare_detection import prepare_detection


class CachedRasterDataset(RasterDataset, BaseDetDataset):
    """Tiles read straight from rasters, through a cache that a whole machine shares.

    docs/reference.md has the options. Others are those of mmdet's ``BaseDetDataset``.
    """

    def _set_up(self, box_type: str = 'upright', **options: object) -> None:  # type: ignore[override]
        if box_type not in ('upright', 'rotated'):
            raise ValueError(f"box_type={box_type!r} must be 'upright' or 'rotated'")
        if box_type == 'rotated':
            with naming_missing_packages("box_type='rotated'"):
                import_module('mmrotate.structures')  # It tells mmdet of its types of box.
        self.box_type = box_type
        super()._set_up(**options)
        at_every_run('before_run', prepare_detection)

    def _with_targets(self, record: dict, tile: Tile) -> dict:
        if self.box_type == 'rotated':  # Four corners, as mmrotate's own datasets give them.
            record['instances'] = [
                dict(one, bbox=corners_around(one['mask'], *tile.window[2:]))
                for one in tile.instances
            ]
        return record

    def get_data_info(self, idx: int) -> dict:
        record = super().get_data_info(idx)
        if self.return_classes:
            record.update(text=self._metainfo['classes'], custom_entities=True)
        return record

    @force_full_init
    def get_cat_ids(self, idx: int) -> list[int]:
        run, objects = self._index.objects_of(*self.numbers_of(idx))
        return self._index.object_labels[objects[~self._index.ignored[run]]].tolist()
