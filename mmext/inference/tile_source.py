"""Cuts scenes into tiles and prepares those, as the config's ``test_dataloader`` does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from mmengine.config import Config
from mmengine.registry import DATASETS

from mmext.adapter.raster_dataset import RasterDataset
from mmext.adapter.trained_imagery import TrainedImagery, restore_stretch
from mmext.adapter.transforms import stretch_of
from mmext.compat.datasets import leaf_configs
from mmext.core.log import get_logger
from mmext.core.options import whole_number
from mmext.core.sizes import MIB
from mmext.geo.cache.blocks import BlockCache
from mmext.geo.cache.cache_config import CacheConfig
from mmext.geo.cache.reader import SceneReader
from mmext.geo.indexing import kept_apart
from mmext.geo.io.band_stack import describe_scene
from mmext.geo.io.encoding import UNSTATED
from mmext.geo.io.find_scenes import describe_all
from mmext.geo.io.resample import rescaled, with_size
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern
from mmext.geo.io.surface import Surface, is_remote, pieces_of, regridded, surface_of
from mmext.geo.labels.label_paths import label_patterns
from mmext.geo.stitching.mosaics import find_surfaces
from mmext.geo.stretch import scene_range
from mmext.geo.tiling.windows import Tiling

from .tasks import Fit, SurfaceRecipe

# A dataset's options that choose its data. Predicting has other data, and takes all of it.
_DATA_OPTIONS = ('scenes', 'data_root', 'data_prefix', 'ann_file', 'aoi')
_SUBSET_OPTIONS = ('split', 'indices', 'filter_cfg')
_QUICK_DRIVERS = ('GTiff', 'JPEG', 'PNG')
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


def loader_options(config: Config) -> tuple[Mapping, Mapping]:
    """The options of the dataloader, and of its first dataset."""
    loader = config.get('test_dataloader') or config.get('val_dataloader') or {}
    return loader, leaf_configs(loader.get('dataset', {}))[0]


def with_pieces(surface: Scene, numbers: Sequence[int]) -> Scene:
    """On the same grid, with gaps for the other pieces."""
    if len(numbers) == len(pieces_of(surface)):
        return surface
    return surface_of([surface.pieces[n] for n in numbers], surface.grid, surface.native)


def assembled(surface: Surface, kept: Sequence[int], size: Sequence[int]) -> Scene:
    """The ``kept`` members of a surface, resampled as one to a ``size`` if there is one."""
    places = {number: place for place, number in enumerate(surface.members)}
    scene = with_pieces(surface.scene, [places[number] for number in kept])
    if not size:
        return scene
    grid = with_size(scene.grid, *size)
    return regridded(scene, grid, rescaled) if scene.pieces else rescaled(scene, grid)


class TileSource:
    def __init__(self, config: Config) -> None:
        loader, options = loader_options(config)
        self.batch_size = whole_number(loader.get('batch_size', 1), 'batch_size')
        self.workers: int = loader.get('num_workers', 0)
        root, aoi = options.get('data_root'), options.get('aoi')
        self.aoi = FilePattern.under(root, aoi) if aoi else None
        self.labels = label_patterns(root, options.get('ann_file'))
        self.ann_file = next(iter(self.labels), None)
        unused = (*_DATA_OPTIONS, *_SUBSET_OPTIONS, 'cache')
        self.options = {key: value for key, value in options.items() if key not in unused}
        self._cache_options = options.get('cache') or {}
        self._cache: BlockCache | None = None
        # This dataset reads nothing. It shows the options as its class has parsed them.
        self.example = self._build(scenes=[], lazy_init=True, cache=options.get('cache'))
        self.stretch = stretch_of(self.example)
        self._view = self.example.view
        self._imagery: TrainedImagery | None = None
        self._too_small: Scene | None = None

    def follow(self, imagery: TrainedImagery | None) -> None:
        """Give values the scale, the offset and the stretch that they had in training."""
        self._imagery = imagery
        restore_stretch(self.stretch, imagery)
        if imagery and self._view.scale_offset is None and imagery.encoding != UNSTATED:
            self._view = self._view._replace(scale_offset=imagery.encoding)

    @property
    def stretches_as_one(self) -> bool:
        """Whether the values of each tile depend on all files of its surface."""
        return bool(self.stretch and self.stretch.percentiles and not self.stretch.by_file)

    def measure(self, reader: SceneReader) -> None:
        """Reads the sample by which the pipeline stretches a scene, if it has such a stretch."""
        if (stretch := self.stretch) and stretch.percentiles:
            scene_range(reader, tuple(map(float, stretch.percentiles)), stretch.heeds_all_masks)

    def _build(self, **overrides: object) -> RasterDataset:
        return DATASETS.build({**self.options, 'test_mode': True, **overrides})

    def describe(self, path: str, bands: Sequence[int] = ()) -> Scene:
        file = describe_scene(path, self._view._replace(bands=[*bands]) if bands else self._view)
        is_small = min(file.grid.width, file.grid.height) < self.example.least_joined
        if is_small and not file.native.is_plain:
            self._too_small = file
        return file

    def may_join(self) -> bool:
        """Whether the files that have been described may be joined. If not, the log says why."""
        if self._too_small:
            get_logger().warning(kept_apart(self._too_small, self.example.tile_size))
        return self.example.mosaic and not self._too_small

    def rebuilt(self, recipe: SurfaceRecipe, paths: Sequence[str], size: Sequence[int]) -> Scene:
        bands = {paths[number]: own for number, own in recipe.joined}
        listed = [paths[number] for number, _ in recipe.joined]
        files = describe_all(listed, lambda path: self.describe(path, bands[path]))
        surface, *others = find_surfaces(list(files))
        if others:
            raise ValueError(f'{others[0].scene.name} does not lie as on the first machine')
        members = [recipe.joined[place][0] for place in surface.members]
        return assembled(surface._replace(members=members), recipe.kept, size)

    def tiling(self, scene: Scene) -> Tiling:
        return Tiling.of(scene.grid, self.example.tile_size, self.example.overlap)

    def cache_size(self, scenes: Sequence[Scene], on_cpu: bool) -> int:
        """Tiles come row by row, so the cache need only hold a band across one scene.

        Beside a model on a CPU, it costs little to decode small local blocks again for each row.
        """

        def needed(scene: Scene) -> int:
            if scene.sequential:
                return scene.decoded_bytes
            size, width = self.example.tile_size, scene.grid.width
            is_quick = scene.driver in _QUICK_DRIVERS and not (scene.warped or is_remote(scene))
            if on_cpu and is_quick:
                width = min(width, 2 * (size + scene.block[0]))
            return width * (size + scene.block[1]) * scene.pixel_bytes

        return int(np.clip(2.2 * max(map(needed, scenes)), _LEAST_CACHE, _MOST_CACHE))

    def open_cache(self, size: int) -> None:
        """A ``cache.size`` in the config overrides ``size``."""
        self._cache = CacheConfig.parse({'size': size, **self._cache_options}).attach()

    def dataset(self, scene: Scene, fit: Fit) -> RasterDataset:
        most_open = self._cache_options.get('max_open_files')
        cache = dict(size=None if self._cache else 0, max_open_files=most_open)
        dataset = self._build(scenes=scene, cache=cache, lazy_init=False)
        restore_stretch(stretch_of(dataset), self._imagery)
        is_foreign_to_torch = scene.dtype.kind == 'u' and scene.dtype.itemsize > 1
        if fit.gain or (is_foreign_to_torch and self.stretch is None):
            dataset.pipeline.transforms.insert(1, _Convert(fit.gain))
        return dataset
