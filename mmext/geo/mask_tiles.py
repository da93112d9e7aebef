"""Tiles with a class for each pixel, from a label raster or from polygons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import shapely

from mmext.core.protocols import DependsOn, Index

from .base_dataset import BaseTileDataset, Tile
from .cache.blocks import BlockCache
from .cache.reader import DECODED_BYTES, PIXEL_BYTES, FilePart, Readers, SceneReader
from .class_masks import SceneMasks
from .indexing import Indexer, Survey, surplus_empty
from .io.find_scenes import SceneSpec
from .io.geometry import whole
from .io.grid import Window
from .io.scene import Scene
from .labels.class_values import background_of
from .labels.label_source import LabelSource
from .labels.raster_matching import without_labels
from .mask_source import MaskOptions, MaskSource
from .stitching.blending import NO_CLASS
from .tiling.tile_index import TileIndex


def _has_target(mask: np.ndarray, ignored: int, background: int | None) -> bool:
    return bool(
        ((mask != ignored) & (mask != (ignored if background is None else background))).any()
    )


def _background(classes: Sequence[str | int]) -> int | None:
    return background_of(classes) if len(classes) else 0


@dataclass(frozen=True)
class MaskIndexer(Indexer):
    """Its index has no objects, and has the arrays of ``SceneMasks`` instead."""

    masks: MaskOptions = field(kw_only=True)
    empty_ratio: float | None = field(kw_only=True)
    _sources: list[MaskSource] = field(default_factory=list, kw_only=True)

    def build(self, cache: BlockCache | None, max_open_files: int, depends_on: DependsOn) -> Index:
        arrays, state = super().build(cache, max_open_files, depends_on)
        source, survey = self._sources.pop(), cast(Survey, state['survey'])
        # Masks share the cache with the imagery, so a sweep must leave room for them.
        facts, size = arrays['scene_facts'], source.masks.dtype.itemsize
        facts[:, DECODED_BYTES] += facts[:, DECODED_BYTES] // facts[:, PIXEL_BYTES] * size
        facts[:, PIXEL_BYTES] += size
        if self.empty_ratio is not None and self.empty_ratio < 1:
            readers = Readers(arrays, cache, max_open_files)
            arrays['tiles'] = self._few_empty(arrays, readers, source.masks, self.empty_ratio)
        survey = survey._replace(labels=source.summary)
        return Index(arrays | source.arrays, dict(state, survey=survey))

    def _paths(self, scenes: SceneSpec) -> list[str]:
        return without_labels(super()._paths(scenes), self.masks.labels)

    def _surveyed(
        self, files: list[Scene], will_open: DependsOn
    ) -> tuple[list[shapely.Geometry] | None, list[str]]:
        aoi, warnings = super()._surveyed(files, will_open)
        self._sources.append(source := MaskSource(self.masks, files, aoi, will_open))
        is_all = not aoi and shapely.covers(source.ground, [whole(f.grid) for f in files]).all()
        return None if is_all else source.ground, warnings + source.warnings

    def _is_labelled(self, file: Scene, source: LabelSource | None) -> bool:
        return file.path not in self._sources[-1].unlabelled

    def _few_empty(
        self, arrays: dict[str, np.ndarray], readers: Readers, masks: SceneMasks, ratio: float
    ) -> np.ndarray:
        """A tile is empty if it has no class but the background."""
        index, tiles = TileIndex.among(arrays), arrays['tiles']
        places = zip(index.scene_of(tiles).tolist(), index.windows[tiles].tolist(), strict=True)
        read = (masks.read(readers[scene], tuple(window)) for scene, window in places)
        background = _background(self.masks.classes)
        is_empty = np.array([not _has_target(mask, masks.ignored, background) for mask in read])
        if is_empty.all():
            raise ValueError(
                f'filter_cfg leaves none of the {len(tiles)} tiles, since they have only '
                'background: check the labels, or leave out empty_ratio and filter_empty_gt'
            )
        return np.delete(tiles, surplus_empty(is_empty, np.ones_like(is_empty), ratio))


@dataclass(frozen=True, eq=False)
class _WithMasks(SceneReader):
    """Has a scene's masks read ahead along with its imagery."""

    masks: SceneMasks = field(kw_only=True)

    def file_parts(self, window: Window) -> list[FilePart]:
        parts = SceneReader(self.scene, self.cache, self.max_open_files).file_parts(window)
        return parts + [part._replace(reader=self.masks.reader(part.reader)) for part in parts]


class MaskTiles(BaseTileDataset):
    """A sample also has a ``mask``. docs/dataloader.md has the rules.

    An adapter sets ``_classes``, and ``_values`` if a raster does not number them from 0, before
    ``full_init``.
    """

    _values: Sequence[int | str] | None = None
    _ignored = NO_CLASS
    _masks: SceneMasks | None = None

    def _set_up(self, **options: object) -> None:  # type: ignore[override]
        self._values = cast(Sequence | None, options.pop('values', None))
        super()._set_up(**options)  # type: ignore[arg-type]

    @property
    def has_masks(self) -> bool:
        return bool(self._labels)

    def scene_paths(self) -> list[str]:
        return without_labels(super().scene_paths(), self._labels)

    def _take_targets(self, arrays: dict[str, np.ndarray]) -> None:
        self._masks = SceneMasks(arrays) if self.has_masks else None

    def _indexer(self) -> Indexer:
        plain = super()._indexer()
        if not self.has_masks:
            return plain
        naming = plain.classes, self._values, self.class_map, self.label_field
        masks = MaskOptions(plain.labels, *naming, self.label_crs, self.label_layer, self._ignored)
        filters = {k: v for k, v in plain.filter_cfg.items() if k in ('min_size', 'filter_nodata')}
        options = dict(vars(plain), labels=(), filter_cfg=filters)
        return MaskIndexer(**options, masks=masks, empty_ratio=self._empty_ratio)

    @property
    def _empty_ratio(self) -> float | None:
        filters: Mapping = {} if self.test_mode else self.filter_cfg or {}
        return 0 if filters.get('filter_empty_gt') else filters.get('empty_ratio')

    def mask(self, tile: Tile) -> np.ndarray:
        """The class number of each pixel, or ``NO_CLASS`` where it has no label or no imagery."""
        if self._masks is None:
            return np.full(tile.window[:1:-1], NO_CLASS, np.uint8)
        return self._masks.read(tile.reader, tile.window)

    def __getitem__(self, index: int) -> dict:
        sample = super().__getitem__(index)
        return dict(sample, mask=self.mask(self.tile(index)._replace(window=sample['window'])))

    def draw(self, index: int, tile: Tile) -> tuple[Tile, list[np.ndarray]]:
        tile, blanks = super().draw(index, tile)
        if blanks and self._masks:  # Imagery in the aoi is context, even where it has no label.
            blanks = [self._masks.outside_aoi(tile.reader, tile.window)]
        return tile, blanks

    def _moved(self, tile: Tile) -> Tile:
        """A tile must not lose all its labels, nor the classes for which a filter has kept it."""
        moved = super()._moved(tile)
        if self._masks is None:
            return moved
        background = None if self._empty_ratio is None else _background(self._classes)
        if _has_target(mask := self.mask(moved), self._ignored, background):
            return moved
        was_empty = not _has_target(self.mask(tile), self._ignored, background)
        return moved if was_empty and _has_target(mask, self._ignored, None) else tile

    def _locate(self, index: int) -> tuple[SceneReader, Window]:
        reader, window = super()._locate(index)
        if self._masks:
            reader = _WithMasks(
                reader.scene, reader.cache, reader.max_open_files, masks=self._masks
            )
        return reader, window
