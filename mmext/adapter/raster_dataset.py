"""Tiles of large scenes as one of MMEngine's datasets."""

import copy
from collections.abc import Mapping, Sequence
from inspect import signature

import numpy as np
from mmengine.config import Config
from mmengine.dataset import BaseDataset, Compose, force_full_init
from mmengine.structures import BaseDataElement

from mmext.compat.classes import loaded_classes
from mmext.compat.pipelines import all_transforms, refuse_to_drop_bands_in_any_model
from mmext.compat.stock_runner import at_every_run, needs_patches
from mmext.core.log import get_logger
from mmext.core.nested import flatten
from mmext.data.kept_tiles import keep_tiles_of_every_run
from mmext.geo.base_dataset import BaseTileDataset, Tile
from mmext.geo.io.scene import Scene
from mmext.geo.tile_options import OptionTypes, check_types

from .prepare_run import prepare_run, refuse_rescaled_surfaces
from .transforms import (
    LoadRasterTile,
    RescaleBands,
    check_pipeline,
    resizes_to_a_size,
    stretch_of,
    whole_scene_error,
)

_PACKERS = 'mmdet.datasets.transforms.PackDetInputs', 'mmseg.datasets.PackSegInputs'
_MMENGINE_OPTIONS: OptionTypes = dict(
    metainfo=((Mapping, Config), "a dict, as in dict(classes=('tree',))"),
    pipeline=((list, tuple), "a list, as in [dict(type='LoadRasterTile')]"),
    indices=((int, list, tuple, range, np.ndarray), 'a number or a list of numbers'),
    test_mode=((int,), 'True or False'),
    lazy_init=((int,), 'True or False'),
    max_refetch=((int,), 'a whole number'),
)


class RasterDataset(BaseTileDataset, BaseDataset):
    """Takes ``BaseDataset``'s options too, and those of a toolbox's class that follows it."""

    _fully_initialized = False
    __getitem__ = BaseDataset.__getitem__

    def _set_up(self, **options: object) -> None:  # type: ignore[override]
        self._check_names(options)
        check_types(_MMENGINE_OPTIONS, options)
        prefix = dict(img=self._prefix)
        super(BaseTileDataset, self).__init__(data_root=self._root, data_prefix=prefix, **options)
        at_every_run('before_run', prepare_run)
        at_every_run('before_train', refuse_rescaled_surfaces)
        keep_tiles_of_every_run()
        if needs_patches():
            refuse_to_drop_bands_in_any_model()

    def _check_names(self, options: Mapping) -> None:
        """Refuse a misspelt option here: MMEngine's base class would blame itself for it."""
        bases = type(self).__mro__
        owners = bases[bases.index(RasterDataset) : bases.index(BaseDataset) + 1]
        known = {name for owner in owners for name in signature(owner).parameters}
        known |= set(signature(self._set_up).parameters)
        known -= {'args', 'kwargs', 'options'}
        if unknown := sorted(set(options) - known):
            raise ValueError(
                f'{type(self).__name__} has no option {unknown}: choose from {sorted(known)}'
            )

    @property
    def pipeline(self) -> Compose:
        return self.__dict__['pipeline']

    @pipeline.setter
    def pipeline(self, pipeline: Compose) -> None:
        """``PipelineSwitchHook`` sets another pipeline during training."""
        if self._fully_initialized:  # mmdet's inference API builds a lazy dataset for its classes.
            check_pipeline(pipeline)
        for transform in all_transforms(pipeline):
            if isinstance(transform, LoadRasterTile):
                transform.serve(self.view)
        self.__dict__['pipeline'] = pipeline

    def _join_prefix(self) -> None:
        # mmengine would look for a storage backend for a URL, where GDAL needs none.
        self.ann_file = self._labels[0].path if self._labels else ''

    def full_init(self) -> None:
        if self._fully_initialized:
            return
        check_pipeline(self.pipeline)
        self._classes = self._metainfo.get('classes', ())
        super().full_init()
        self._fully_initialized = True
        if self._indices is not None:
            self.get_subset_(self._indices)
        if not isinstance(self.scenes, Scene):  # `mmext predict` builds a dataset for each scene.
            self._log()

    def _needs_one_encoding(self) -> bool:
        """A stretch by each scene's own percentiles makes up for any scale and offset."""
        stretch = stretch_of(self)
        return super()._needs_one_encoding() and not (stretch and stretch.percentiles)

    @property
    def least_joined(self) -> int:
        """Joined, small files would give larger tiles, which such a pipeline enlarges less."""
        resizes = resizes_to_a_size(self.pipeline)
        return self.tile_size if resizes and not self.states_mosaic else 0

    def _log(self) -> None:
        line, warnings = self.summary()
        kinds = set(map(type, all_transforms(self.pipeline)))
        wide = {dtype for _, dtype in self._survey.kinds} & {'uint16', 'uint32', 'uint64'}
        if wide and RescaleBands not in kinds and kinds & set(loaded_classes(*_PACKERS)):
            warnings.append(f'torch may refuse {min(wide)} tiles: add RescaleBands to the pipeline')
        get_logger().info(line)
        for warning in warnings:
            get_logger().warning(warning)

    def get_data_info(self, idx: int) -> dict:
        tile = self.tile(idx)
        in_scene = tile.number - int(self._index.tile_ends[tile.scene])
        return dict(
            # From the scene's id, since CocoMetric needs ids that differ across a ConcatDataset.
            img_id=self.scene_id(tile.reader) + in_scene,
            img_path=tile.path,
            width=tile.window[2],
            height=tile.window[3],
            window=tile.window,
            instances=tile.instances,
            reader=tile.reader,
            sample_idx=idx % len(self._tiles),
        )

    def prepare_data(self, idx: int) -> dict | None:
        """Adds to the packed sample what metrics need, whatever ``meta_keys`` has left out."""
        record = self.get_data_info(idx)  # A subclass may change it.
        tile = Tile(*self.numbers_of(idx), record['reader'], record['window'], record['instances'])
        tile, record['blanks'] = self.draw(idx, tile)
        record['window'], record['instances'] = tile.window, tile.instances
        if tile.reader.scene.pieces:
            record['img_path'] = tile.path  # The tile may have moved.
        packed = self.pipeline(self._with_targets(record, tile))
        if isinstance(packed, dict) and 'data_samples' in packed:
            grid, facts = tile.reader.scene.grid, self.scene_facts(tile)
            is_part = tile.window[2:] != (grid.width, grid.height)
            samples = flatten(packed['data_samples'])  # MultiBranch has None for other branches.
            for sample in (one for one in samples if isinstance(one, BaseDataElement)):
                if is_part and sample.get('ori_shape') == (grid.height, grid.width):
                    raise whole_scene_error("The pipeline's first step")
                for key, value in facts.items():  # set_metainfo would deep-copy them.
                    sample.set_field(value, key, field_type='metainfo')
        return packed

    def _with_targets(self, record: dict, tile: Tile) -> dict:
        """Adds the targets that are too costly for ``get_data_info``."""
        return record

    @force_full_init
    def get_subset_(self, indices: int | Sequence[int]) -> None:
        if not isinstance(indices, int):
            if beyond := [i for i in indices if not -len(self._tiles) <= i < len(self._tiles)]:
                raise IndexError(f'indices has {beyond[0]}, but there are {len(self._tiles)} tiles')
            self._use_tiles(self._tiles[list(indices)])
        else:
            self._use_tiles(self._tiles[:indices] if indices >= 0 else self._tiles[indices:])

    @force_full_init
    def get_subset(self, indices: int | Sequence[int]) -> 'RasterDataset':
        subset = copy.copy(self)
        subset.get_subset_(indices)
        return subset
