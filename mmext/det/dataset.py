"""An mmdet dataset whose samples are tiles of large scenes."""

import copy
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Literal, cast

import numpy as np
from mmdet.datasets import BaseDetDataset
from mmdet.datasets.transforms import PackDetInputs
from mmengine.dataset import BaseDataset, Compose, force_full_init
from mmengine.logging import MMLogger
from mmengine.structures import BaseDataElement
from rasterio import __gdal_version__

from mmext.compat.pipelines import all_steps
from mmext.core.index import BuildIndex, Index
from mmext.core.options import positive_number, share, true_or_false, whole_number
from mmext.core.sizes import format_size
from mmext.dist.store import agree
from mmext.geo.cache.cache_config import CacheConfig, check_room
from mmext.geo.cache.prefetch import ReadAhead
from mmext.geo.cache.reader import (
    BLOCK_HEIGHT,
    BLOCK_WIDTH,
    DECODED_BYTES,
    PIXEL_BYTES,
    VERSION,
    Readers,
    SceneReader,
)
from mmext.geo.indexing import MAX_TILES, Indexer, Survey
from mmext.geo.io.encoding import refuse_mixed
from mmext.geo.io.find_scenes import SceneSpec, find_scenes
from mmext.geo.io.grid import Window
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern, join
from mmext.geo.io.view import Band, View
from mmext.geo.labels.label_file import checked_label_crs
from mmext.geo.labels.label_paths import label_patterns
from mmext.geo.stitching.mosaics import mosaic_ids
from mmext.geo.tile_options import check_classes, check_filters, check_names, check_types
from mmext.geo.tiling.jitter import Jitter
from mmext.geo.tiling.layout import SceneArea
from mmext.geo.tiling.split import GroundSplit
from mmext.geo.tiling.tile_index import TileIndex, ignored_pixels

from .hooks.prepare_run import check_every_run
from .pipeline_checks import check_pipeline, whole_scene_error
from .transforms import LoadRasterTile, RescaleBands, stretch_in


class CachedRasterDataset(BaseDetDataset):
    """Tiles read straight from rasters, through a cache that a whole machine shares.

    docs/reference.md has the options. Others are those of mmdet's ``BaseDetDataset``.
    """

    _fully_initialized = False
    view: View
    erases_ignored = False  # For a model that would learn such objects as background.
    _is_scored = False
    _id_offset = 0
    _mosaics: Sequence[int] | None = None

    def __init__(
        self,
        scenes: SceneSpec | Scene,
        ann_file: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
        data_root: str | os.PathLike | None = '',
        data_prefix: dict | None = None,
        label_field: str | None = None,
        label_crs: str | None = None,
        label_layer: str | None = None,
        point_size: float | None = None,
        min_visible: float = 0.3,
        tile_size: int = 512,
        overlap: int = 0,
        bands: Sequence[Band] | None = None,
        crs: str | int | None = None,
        resolution: float | None = None,
        resampling: str = 'nearest',
        cache: dict | None = None,
        class_map: Mapping | None = None,
        aoi: str | os.PathLike | FilePattern | None = None,
        split: Mapping | None = None,
        random_windows: bool = False,
        gsd: float | None = None,
        scale_offset: Sequence | Literal[False] | None = None,
        **kwargs: object,
    ) -> None:
        check_names(kwargs, CachedRasterDataset, BaseDetDataset, BaseDataset)
        check_types(dict(kwargs, ann_file=ann_file, data_root=data_root, data_prefix=data_prefix))
        check_types(dict(label_field=label_field, label_layer=label_layer, class_map=class_map))
        check_types(dict(aoi=aoi, split=split))
        check_filters(cast(dict, kwargs.get('filter_cfg') or {}))
        self.tile_size = whole_number(tile_size, 'tile_size')
        self.overlap = whole_number(overlap, 'overlap', least=0)
        if overlap >= tile_size:
            raise ValueError(f'overlap={overlap} must be smaller than tile_size={tile_size}')

        self.scenes, self.min_visible = scenes, share(min_visible, 'min_visible')
        self.view = View.checked(bands, crs, resolution, resampling, gsd, scale_offset)
        self.bands, self.crs, self.resolution, self.resampling, *_ = self.view
        self.label_field, self.label_layer = label_field, label_layer
        self.label_crs = checked_label_crs(label_crs, 'label_crs')
        self.point_size = None if point_size is None else positive_number(point_size, 'point_size')
        self._cache_config = CacheConfig.parse(cache)
        self._root = join('', os.fspath(data_root or ''))
        self._prefix = (data_prefix or {}).get('img', '')
        self._labels = label_patterns(self._root, ann_file)
        self.class_map = dict(class_map) if class_map else None
        self.aoi = (
            FilePattern.under(self._root, aoi)
            if aoi and not isinstance(aoi, FilePattern)
            else aoi or None
        )
        self.split = None if split is None else GroundSplit.checked(split)
        self.random_windows = true_or_false(random_windows, 'random_windows')
        super().__init__(data_root=self._root, data_prefix=dict(img=self._prefix), **kwargs)
        check_every_run()

    @property
    def pipeline(self) -> Compose:
        return self.__dict__['pipeline']

    @pipeline.setter
    def pipeline(self, pipeline: Compose) -> None:
        """``PipelineSwitchHook`` sets another during training."""
        if self._fully_initialized:  # mmdet's inference API builds a lazy dataset for its classes.
            check_pipeline(pipeline)
        for step in all_steps(pipeline):
            if isinstance(step, LoadRasterTile):
                step.serve(self.view)
        self.__dict__['pipeline'] = pipeline

    def _join_prefix(self) -> None:
        # mmengine would look for a storage backend for a URL, where GDAL needs none.
        self.ann_file = self._labels[0].path if self._labels else ''

    def full_init(self) -> None:
        if self._fully_initialized:
            return
        check_pipeline(self.pipeline)
        check_classes(self._metainfo.get('classes'))
        self._cache = cache = self._cache_config.attach()
        # Every rank must plan the same order, even where machines differ in memory.
        capacity = cache.capacity if cache else 0
        self._budget = int(agree(f'budget/{self._cache_config.given}', str(capacity)))

        indexer, most_open = self._indexer(), self._cache_config.max_open_files
        options = dict(vars(indexer), gdal=__gdal_version__)
        arrays, state = self.obtain_index(options, partial(indexer.build, cache, most_open))
        self.readers = Readers(arrays, cache, most_open)
        if cache:
            check_room(cache, dict(self.readers.facts[:, [VERSION, DECODED_BYTES]].tolist()))
        self._index = TileIndex.among(arrays)
        self._jitter = Jitter(arrays, indexer.reach)
        self.division = state['division']
        # A stretch by each scene's own percentiles makes up for any scale and offset.
        stretch = stretch_in(self.pipeline)
        is_moot = self.view.scale_offset is False or (stretch and stretch.percentiles)
        self.encodings = {} if is_moot else cast(dict, state['encodings'])
        refuse_mixed(self.encodings)
        self._use_tiles(arrays['tiles'])
        self._fully_initialized = True
        if self._indices is not None:
            self.get_subset_(self._indices)
        if not isinstance(self.scenes, Scene):  # `mmext predict` builds a dataset for each scene.
            self._log(*cast(Survey, state['survey']))

    def obtain_index(self, options: dict[str, object], build: BuildIndex) -> Index:
        """``SharedDataset`` takes this method's place."""
        return build(lambda path: None)

    def _indexer(self) -> Indexer:
        own: dict = dict(root=self._root, prefix=self._prefix, filter_cfg=self.filter_cfg or {})
        own['labels'] = self._labels
        moves = self.random_windows and not self.test_mode
        own['reach'] = (self.tile_size - self.overlap + 1) // 2 if moves else 0
        options = dict(vars(self), **own, classes=self._metainfo.get('classes', ()))
        return Indexer(**{field.name: options[field.name] for field in fields(Indexer)})

    def _use_tiles(self, tiles: np.ndarray) -> None:
        self._tiles, cache = tiles, self._cache
        self._tile_counts = np.bincount(self._index.scene_of(np.unique(tiles)))
        self._ahead = ReadAhead(cache, self.readers.facts, self.tile_size) if cache else None

    def _log(self, labels: str, warnings: list[str], kinds: Counter[tuple[int, str]]) -> None:
        logger = MMLogger.get_current_instance()
        cache = format_size(self._cache.size) if self._cache else 'off'
        logger.info(
            f'{len(self)} tiles from {len(self.readers)} scenes ({format_size(self.decoded_bytes)} '
            f'decoded; cache {cache}): {labels}'
        )
        if len(kinds) > 1:
            counts = {f'{channels} x {dtype}': n for (channels, dtype), n in kinds.items()}
            warnings.append(f'Scenes differ in channels or type, {counts}: see `bands`')
        steps = set(map(type, all_steps(self.pipeline)))
        wide = {dtype for _, dtype in kinds} & {'uint16', 'uint32', 'uint64'}
        if wide and PackDetInputs in steps and RescaleBands not in steps:
            warnings.append(f'torch may refuse {min(wide)} tiles: add RescaleBands to the pipeline')
        for warning in warnings:
            logger.warning(warning)

    def will_be_scored(self, place: int, mosaics: Sequence[int]) -> None:
        """As the ``place``-th part of a concat, whose scenes may look just like another part's.

        Args:
            mosaics: A number for each scene, which those of one mosaic share.
        """
        self._is_scored, self._id_offset, self._mosaics = True, place * MAX_TILES, mosaics

    def shows_unsurveyed_ground(self) -> bool:
        """Outside ``test_mode`` such pixels are blank."""
        return bool(self.test_mode) and self._jitter.has_edges

    def scene_paths(self) -> list[str]:
        """Those that ``scenes`` names by now."""
        if isinstance(self.scenes, Scene):
            return [self.scenes.path]
        return find_scenes(self.scenes, self._root, self._prefix, self.bands)

    def covered(self) -> Iterator[SceneArea]:
        """Each scene that has tiles, and their surveyed area in its pixels."""
        tiles = np.unique(self._tiles)
        by_scene = np.split(tiles, tiles.searchsorted(self._index.tile_ends[1:-1]))
        for number, own in enumerate(by_scene):
            if len(own):
                area = self._jitter.covered(own, self._index.windows[own])
                yield self.readers[number].scene, area

    def scene_id(self, reader: SceneReader) -> int:
        return reader.scene.id + self._id_offset

    def _locate(self, idx: int) -> tuple[SceneReader, Window]:
        tile = int(self._tiles[idx])
        window = tuple(self._index.windows[tile].tolist())
        return self.readers[int(self._index.scene_of(tile))], window

    @force_full_init
    def __len__(self) -> int:
        return len(self._tiles)

    @force_full_init
    def get_data_info(self, idx: int) -> dict:
        tile = int(self._tiles[idx])
        number = int(self._index.scene_of(tile))
        reader = self.readers[number]
        window = tuple(self._index.windows[tile].tolist())
        info = dict(
            # Based on the scene's id, since CocoMetric needs ids that differ across a ConcatDataset.
            img_id=self.scene_id(reader) + tile - int(self._index.tile_ends[number]),
            img_path=reader.scene.name,
            width=window[2],
            height=window[3],
            window=window,
            instances=self._index.instances(tile, number),
            reader=reader,
            sample_idx=idx % len(self._tiles),
        )
        if self.return_classes:
            info.update(text=self._metainfo['classes'], custom_entities=True)
        return info

    def prepare_data(self, idx: int) -> dict | None:
        """Adds to the packed sample what metrics need, whatever ``meta_keys`` has left out."""
        info = self.get_data_info(idx)
        if self._ahead:
            self._ahead.before_reading(idx, len(self._tiles), self._locate)
        tile, is_scored = int(self._tiles[idx]), self.test_mode or self._is_scored
        number = int(self._index.scene_of(tile))
        reader = self.readers[number]
        if self._jitter.reach and not is_scored:
            self._move(info, tile, number)
        window, width, height = info['window'], reader.scene.grid.width, reader.scene.grid.height
        if self.aoi and not self.test_mode:
            info['blanks'] = [self._jitter.unsurveyed_pixels(tile, window)]
        if self.erases_ignored and not is_scored:
            info.setdefault('blanks', []).append(ignored_pixels(info['instances'], *window[2:]))
        meta = {key: info[key] for key in (('window', 'instances') if is_scored else ('window',))}
        packed = self.pipeline(info)
        if isinstance(packed, dict) and 'data_samples' in packed:
            meta['scene'] = (self.scene_id(reader), width, height)
            meta['scene_tiles'] = int(self._tile_counts[number])
            meta['scene_objects'] = self._index.whole_objects(tile, number)
            if is_scored:
                meta |= self._for_scoring(number, tile, window)
            for sample in _samples(packed['data_samples']):
                if window[2:] != (width, height) and sample.get('ori_shape') == (height, width):
                    raise whole_scene_error("The pipeline's first step")
                for key, value in meta.items():  # set_metainfo would deep-copy them.
                    sample.set_field(value, key, field_type='metainfo')
        return packed

    def _move(self, info: dict, tile: int, number: int) -> None:
        filters = self.filter_cfg or {}
        # A tile that a filter has kept for its objects must not lose them all.
        is_filtered = filters.get('filter_empty_gt') or filters.get('empty_ratio') is not None
        needs_object = is_filtered and not all(one['ignore_flag'] for one in info['instances'])
        place = tile, number, info['reader'].scene.grid, info['window']
        if moved := self._jitter.moved(*place, self.min_visible, needs_object):
            info['window'], info['instances'] = moved

    def _for_scoring(self, number: int, tile: int, window: Window) -> dict[str, object]:
        reader = self.readers[number]
        if self._mosaics is None:  # No Runner has told it.
            self._mosaics = mosaic_ids([own.scene for own in self.readers])
        meta: dict[str, object] = dict(
            georeference=(reader.scene.grid.transform[:6], reader.scene.grid.crs),
            mosaic=self._mosaics[number],
            object_extents=self._index.object_extents[self._index.objects_of(tile, number)[1]],
        )
        if (valid := reader.valid_pixels(window)) is not None:
            meta['valid_bits'] = np.packbits(valid, axis=1)
        if self.aoi or self.split:
            meta['scored_ground'] = self._jitter.surveyed(tile, window).wkb
        return meta

    @force_full_init
    def get_cat_ids(self, idx: int) -> list[int]:
        tile = int(self._tiles[idx])
        run, objects = self._index.objects_of(tile, int(self._index.scene_of(tile)))
        return self._index.object_labels[objects[~self._index.ignored[run]]].tolist()

    @force_full_init
    def get_subset_(self, indices: int | Sequence[int]) -> None:
        if not isinstance(indices, int):
            if beyond := [i for i in indices if not -len(self._tiles) <= i < len(self._tiles)]:
                raise IndexError(f'indices has {beyond[0]}, but there are {len(self._tiles)} tiles')
            self._use_tiles(self._tiles[list(indices)])
        else:
            self._use_tiles(self._tiles[:indices] if indices >= 0 else self._tiles[indices:])

    @force_full_init
    def get_subset(self, indices: int | Sequence[int]) -> 'CachedRasterDataset':
        subset = copy.copy(self)
        subset.get_subset_(indices)
        return subset

    # What samplers and hooks may ask of a dataset: see core/protocols.py.

    @force_full_init
    def image_sizes(self) -> np.ndarray:
        return self._index.windows[self._tiles, 2:]

    @force_full_init
    def tile_layout(self) -> np.ndarray:
        """For each tile: scene, its window, block width, block height, bytes of a pixel."""
        numbers = self._index.scene_of(self._tiles)
        blocks = self.readers.facts[:, [BLOCK_WIDTH, BLOCK_HEIGHT, PIXEL_BYTES]]
        return np.column_stack([numbers, self._index.windows[self._tiles], blocks[numbers]])

    @property
    @force_full_init
    def cache_budget(self) -> int:
        return self._budget

    @property
    def cache_size_option(self) -> str:
        return str(self._cache_config.given.get('size', ''))

    @property
    @force_full_init
    def decoded_bytes(self) -> int:
        used = np.unique(self._index.scene_of(self._tiles))
        return int(self.readers.facts[used, DECODED_BYTES].sum())

    @force_full_init
    def cache_counters(self) -> dict[str, int] | None:
        """Hits, misses, evictions, bytes held and size, for the whole machine."""
        return self._cache.counters() if self._cache else None

    @force_full_init
    def reads_ahead(self) -> bool:
        return self._ahead is not None and self._ahead.is_useful()

    @force_full_init
    def expect(self, indices: np.ndarray, share: float) -> None:
        if self._ahead:
            self._ahead.order.expect(indices, share)


def _samples(packed: object) -> Iterator[BaseDataElement]:
    """``TestTimeAug`` gives a list of them, and ``MultiBranch`` a dict, with None for other branches."""
    if isinstance(packed, BaseDataElement):
        yield packed
    elif isinstance(packed, dict | list):
        for part in packed.values() if isinstance(packed, dict) else packed:
            yield from _samples(part)
