"""An mmdet dataset whose samples are tiles of large scenes."""

from mmdet.datasets import BaseDetDataset
from mmengine.dataset import force_full_init

from mmext.adapter.raster_dataset import RasterDataset
from mmext.compat.stock_runner import at_every_run

from .hooks.prepare_detection import prepare_detection


class CachedRasterDataset(RasterDataset, BaseDetDataset):
    """Tiles read straight from rasters, through a cache that a whole machine shares.

    docs/reference.md has the options. Others are those of mmdet's ``BaseDetDataset``.
    """

    def _set_up(self, **options: object) -> None:  # type: ignore[override]
        super()._set_up(**options)
        at_every_run('before_run', prepare_detection)

    def get_data_info(self, idx: int) -> dict:
        record = super().get_data_info(idx)
        if self.return_classes:
            record.update(text=self._metainfo['classes'], custom_entities=True)
        return record

    @force_full_init
    def get_cat_ids(self, idx: int) -> list[int]:
        run, objects = self._index.objects_of(*self.numbers_of(idx))
        return self._index.object_labels[objects[~self._index.ignored[run]]].tolist()
