"""Cuts scenes into tiles and prepares those, as the config's ``test_dataloader`` does."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from mmdet.registry import DATASETS
from mmengine.config import Config

from mmext.adapter.trained_imagery import TrainedImagery
from mmext.adapter.transforms import stretch_of
from mmext.compat.datasets import leaf_configs
from mmext.core.options import whole_number
from mmext.core.sizes import MIB
from mmext.det.dataset import CachedRasterDataset
from mmext.geo.cache.blocks import BlockCache
from mmext.geo.cache.cache_config import CacheConfig
from mmext.geo.io.band_stack import describe_scene
from mmext.geo.io.encoding import UNSTATED
from mmext.geo.io.resample import resampled, with_size
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern
from mmext.geo.labels.label_paths import label_patterns
from mmext.geo.tiling.windows import Tiling

from .tasks import Fit

# A dataset's options that choose its data. Predicting has other data, and takes all of it.
_DATA_OPTIONS = ('scenes', 'data_root', 'data_prefix', 'ann_file', 'aoi')
_SUBSET_OPTIONS = ('split', 'indices', 'filter_cfg')
_LEAST_CACHE, _MOST_CACHE = 32 * MIB, 256 * MIB


@dataclass
class _Convert:
    """A transform: to uint8 by ``gain``, or to float32 without a gain."""

    gain: float | None

    def __call__(self, results: dict) -> dict:
        image = results['img'].astype(np.float32)
        if self.gain:
            image = np.rint(np.nan_to_num(image.clip(0, 255 / self.gain)) * self.gain)
        results['img'] = image.astype(np.uint8) if self.gain else image
        return results


class TileSource:
    def __init__(self, config: Config) -> None:
        loader = config.get('test_dataloader') or config.get('val_dataloader') or {}
        options = leaf_configs(loader.get('dataset', {}))[0]
        kind = options.get('type')
        kind = DATASETS.get(kind) if isinstance(kind, str) else kind
        if not (isinstance(kind, type) and issubclass(kind, CachedRasterDataset)):
            raise ValueError(
                f"the config's test_dataloader has the dataset {options.get('type')!r}: predicting "
                'needs a CachedRasterDataset there, to say how scenes are cut into tiles'
            )
        self.batch_size = whole_number(loader.get('batch_size', 1), 'batch_size')
        self.workers: int = loader.get('num_workers', 0)
        root, aoi = options.get('data_root'), options.get('aoi')
        self.aoi = FilePattern.under(root, aoi) if aoi else None
        self.ann_file = next(iter(label_patterns(root, options.get('ann_file'))), None)
        unused = (*_DATA_OPTIONS, *_SUBSET_OPTIONS, 'cache')
        self.options = {key: value for key, value in options.items() if key not in unused}
        self._cache_options = options.get('cache') or {}
        self._cache: BlockCache | None = None
        # This dataset reads nothing. It shows the options as its class has parsed them.
        self.example = self._build(scenes=[], lazy_init=True, cache=options.get('cache'))
        self.stretch = stretch_of(self.example)
        self._view = self.example.view
        self._imagery: TrainedImagery | None = None

    def follow(self, imagery: TrainedImagery) -> None:
        """Give values the scale, the offset and the stretch that they had in training."""
        self._imagery = imagery
        if self._view.scale_offset is None and imagery.encoding != UNSTATED:
            self._view = self._view._replace(scale_offset=imagery.encoding)

    def _build(self, **overrides: object) -> CachedRasterDataset:
        return DATASETS.build({**self.options, 'test_mode': True, **overrides})

    def describe(self, path: str, fit: Fit | None = None) -> Scene:
        view = self._view._replace(bands=[*fit.bands]) if fit and fit.bands else self._view
        scene = describe_scene(path, view)
        return resampled(scene, with_size(scene.grid, *fit.size)) if fit and fit.size else scene

    def tiling(self, scene: Scene) -> Tiling:
        return Tiling.of(scene.grid, self.example.tile_size, self.example.overlap)

    def cache_size(self, scenes: Sequence[Scene]) -> int:
        """Tiles come row by row, so the cache need only hold a band across one scene."""
        bands = (
            s.decoded_bytes
            if s.sequential
            else s.grid.width * (self.example.tile_size + s.block[1]) * s.pixel_bytes
            for s in scenes
        )
        return int(np.clip(2.2 * max(bands), _LEAST_CACHE, _MOST_CACHE))

    def open_cache(self, size: int) -> None:
        """A ``cache.size`` in the config overrides ``size``."""
        self._cache = CacheConfig.parse({'size': size, **self._cache_options}).attach()

    def dataset(self, scene: Scene, fit: Fit) -> CachedRasterDataset:
        most_open = self._cache_options.get('max_open_files')
        cache = dict(size=None if self._cache else 0, max_open_files=most_open)
        dataset = self._build(scenes=scene, cache=cache, lazy_init=False)
        if self._imagery:
            self._imagery.restore(stretch_of(dataset))
        is_foreign_to_torch = scene.dtype.kind == 'u' and scene.dtype.itemsize > 1
        if fit.gain or (is_foreign_to_torch and self.stretch is None):
            dataset.pipeline.transforms.insert(1, _Convert(fit.gain))
        return dataset
