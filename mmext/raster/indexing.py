"""Reads a dataset's scenes and labels into its index. Of a machine's ranks, only one need do so."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mmext.core.index import DependsOn, Index

from .cache.blocks import BlockCache
from .cache.reader import SceneReader, check_tile_bytes
from .cache.readers import scene_arrays
from .labels.source import LabelSource, Objects
from .scenes.grid import Grid
from .scenes.names import file_name, public_name
from .scenes.paths import SceneSpec, find_scenes
from .scenes.scene import Scene, describe, fingerprint
from .scenes.survey import WithSidecars, describe_all
from .tiles.instances import TileIndex
from .tiles.limits import check_limits
from .tiles.windows import tile_count

MAX_TILES = 20_000_000


class Survey(NamedTuple):
    """What the log says of the data at every start."""

    labels: str
    warnings: list[str]
    kinds: Counter[tuple[int, str]]  # Scenes, by their channels and type.


@dataclass(frozen=True)
class Indexer:
    """Its fields are the options of ``CachedRasterDataset`` on which the index depends."""

    scenes: SceneSpec
    root: str
    prefix: str
    bands: Sequence[int] | None
    crs: str | None
    resolution: float | None
    resampling: str
    ann_file: str
    classes: Sequence[object]
    label_field: str | None
    point_size: float | None
    label_crs: str | None
    label_layer: str | None
    tile_size: int
    overlap: int
    min_visible: float
    filter_cfg: Mapping
    test_mode: bool

    def build(self, cache: BlockCache | None, max_open_files: int, depends_on: DependsOn) -> Index:
        """The arrays are a ``TileIndex``'s, the ``scene_arrays``, and the numbers of kept 'tiles'."""
        will_open = WithSidecars(depends_on)
        scenes = self._describe_scenes(will_open)
        source = None
        if self.ann_file:
            options = (self.label_field, self.point_size, self.label_crs, self.label_layer)
            source = LabelSource(self.ann_file, self.classes, *options, scenes)
            for path in dict.fromkeys(map(source.path_for, scenes)):
                will_open(path)
        labelled = self._labelled(scenes, source)
        index = TileIndex.build(labelled, self.tile_size, self.overlap, self.min_visible)
        labels, warnings = source.conclude() if source else ('no labels', [])

        scenes = [self._identified(scene, number, index) for number, scene in enumerate(scenes)]
        for scene in scenes:  # A VRT has its pixels elsewhere.
            for path in scene.parts.paths if scene.parts else ():
                depends_on(path)
        tiles = self._kept(index, [SceneReader(scene, cache, max_open_files) for scene in scenes])
        kinds = Counter((scene.channels, str(scene.dtype)) for scene in scenes)
        arrays = dict(vars(index), **scene_arrays(scenes), tiles=tiles)
        return Index(arrays, dict(survey=Survey(labels, warnings, kinds)))

    def _labelled(
        self, scenes: list[Scene], source: LabelSource | None
    ) -> Iterator[tuple[Grid, Objects]]:
        for scene in scenes:
            objects = source.objects(scene) if source else Objects.none()
            if source:
                label_file = public_name(source.path_for(scene))
                check_limits(scene, objects, label_file, self.tile_size, self.overlap)
            yield scene.grid, objects

    def _identified(self, scene: Scene, number: int, index: TileIndex) -> Scene:
        """Two datasets of a concat may cut or label one file in two ways, and those are two scenes.

        Nothing here may differ between machines, as a folder or a computed coordinate could.
        """
        labels = index.object_labels[slice(*index.object_ends[number : number + 2])]
        labelling = (
            file_name(self.ann_file).name,
            self.label_layer,
            self.point_size,
            labels.tobytes(),
        )
        cutting = self.tile_size, self.overlap, self.min_visible
        return replace(scene, id=fingerprint(scene.id, number, labelling, cutting))

    def _describe_scenes(self, will_open: DependsOn) -> list[Scene]:
        paths = find_scenes(self.scenes, self.root, self.prefix)
        for path in paths:
            will_open(path)
        view = partial(
            describe,
            bands=self.bands,
            crs=self.crs,
            resolution=self.resolution,
            resampling=self.resampling,
        )
        scenes, tiles, grid = [], 0, (self.tile_size, self.overlap)
        for scene in describe_all(paths, view):
            scenes.append(scene)
            width, height = scene.grid.width, scene.grid.height
            check_tile_bytes(scene, min(width, self.tile_size), min(height, self.tile_size))
            tiles += tile_count(width, *grid) * tile_count(height, *grid)
            if tiles > MAX_TILES:
                raise ValueError(
                    f'{scene.name} ({width:,} x {height:,} pixels) brings the dataset to {tiles:,} '
                    f'tiles, past the limit of {MAX_TILES:,}: check tile_size={self.tile_size}, '
                    f'overlap={self.overlap} and resolution={self.resolution} (in the unit of the '
                    'CRS), or split the scenes over a ConcatDataset'
                )
        return scenes

    def _kept(self, index: TileIndex, readers: list[SceneReader]) -> np.ndarray:
        options = self.filter_cfg
        keep = np.ones(len(index.windows), bool)
        if not self.test_mode:
            keep &= index.windows[:, 2:].min(axis=1) >= options.get('min_size', 0)
            if options.get('filter_empty_gt'):
                targets_before = np.concatenate([[0], np.cumsum(~index.ignored)])
                keep &= np.diff(targets_before[index.instance_ends]) > 0
        if options.get('filter_nodata'):
            for tile in np.flatnonzero(keep):
                reader = readers[index.scene_of(tile)]
                keep[tile] = reader.has_valid_pixel(tuple(index.windows[tile].tolist()))
        if not keep.any():
            raise ValueError(
                f'filter_cfg={options} leaves none of the {len(keep)} tiles of '
                f'{readers[0].scene.name}{" and the other scenes" * (len(readers) > 1)}: loosen it, '
                'or check ann_file and tile_size'
            )
        return np.flatnonzero(keep)
