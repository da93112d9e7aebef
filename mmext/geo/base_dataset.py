"""A dataset of tiles from large scenes. It ties together labels, tiling, cache and prefetch."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Literal, NamedTuple, cast

import numpy as np
from rasterio import __gdal_version__

from mmext.core.options import positive_number, share, true_or_false, whole_number
from mmext.core.protocols import BuildIndex, Index
from mmext.core.sizes import format_size
from mmext.dist.store import job_store

from .cache.cache_config import CacheConfig, check_room
from .cache.prefetch import ReadAhead
from .cache.reader import (
    BLOCK_HEIGHT,
    BLOCK_WIDTH,
    DECODED_BYTES,
    PIXEL_BYTES,
    VERSION,
    Readers,
    SceneReader,
)
from .indexing import MAX_TILES, Indexer, Survey
from .io.encoding import refuse_mixed
from .io.find_scenes import SceneSpec, find_scenes
from .io.grid import Window
from .io.scene import Scene
from .io.scene_names import FilePattern, join, public_name
from .io.surface import file_showing
from .io.view import Band, View
from .labels.label_file import checked_label_crs
from .labels.label_paths import label_patterns
from .stitching.mosaics import mosaic_ids
from .tile_options import TILE_OPTIONS, check_classes, check_filters, check_types
from .tiling.jitter import Jitter
from .tiling.layout import SceneArea
from .tiling.split import GroundSplit
from .tiling.tile_index import TileIndex, ignored_pixels


class Tile(NamedTuple):
    """Where a tile is, and what it shows, without its pixels."""

    number: int  # Among all tiles of the index, including those that the dataset filters out.
    scene: int
    reader: SceneReader
    window: Window
    instances: list[dict]  # See ``TileIndex.instances``.

    @property
    def path(self) -> str:
        """The name of the file that shows most of it."""
        return file_showing(self.reader.scene, self.window).name


class BaseTileDataset:
    """A sample is a dict of ``image`` (H x W x C), ``instances``, ``window`` and ``path``.

    Its options are in docs/reference.md, under its mmdet adapter ``CachedRasterDataset``.
    """

    erases_ignored = False  # For a model that would learn such objects as background.
    _is_open = _is_scored = False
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
        mosaic: bool | None = None,
        **kwargs: object,
    ) -> None:
        check_types(TILE_OPTIONS, dict(locals(), **kwargs))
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
        if aoi and not isinstance(aoi, FilePattern):
            aoi = FilePattern.under(self._root, aoi)
        self.aoi = cast(FilePattern | None, aoi or None)
        self.split = None if split is None else GroundSplit.checked(split)
        self.random_windows = true_or_false(random_windows, 'random_windows')
        # Unless it is stated, a resumed job keeps what it had: see data/kept_tiles.py.
        self.states_mosaic = mosaic is not None
        self.mosaic = mosaic is None or true_or_false(mosaic, 'mosaic')
        self._set_up(**kwargs)  # type: ignore[arg-type]

    def _set_up(
        self, classes: Sequence = (), filter_cfg: Mapping | None = None, test_mode: bool = False
    ) -> None:
        """Takes the remaining options. An adapter overrides this to take its toolbox's options."""
        self._classes, self.filter_cfg, self.test_mode = classes, filter_cfg, test_mode
        self.full_init()

    def full_init(self) -> None:
        """Read the scenes' headers and the labels, unless that has been done."""
        if self._is_open:
            return
        check_classes(self._classes)
        self._cache = cache = self._cache_config.attach()
        # Every rank must plan the same order, even where machines differ in memory.
        capacity = cache.capacity if cache else 0
        self._budget = int(job_store().agree(f'budget/{self._cache_config.given}', str(capacity)))

        indexer, most_open = self._indexer(), self._cache_config.max_open_files
        options = dict(vars(indexer), gdal=__gdal_version__)
        arrays, state = self.obtain_index(options, partial(indexer.build, cache, most_open))
        self.readers = Readers(arrays, cache, most_open)
        if cache:
            check_room(cache, dict(self.readers.facts[:, [VERSION, DECODED_BYTES]].tolist()))
        self._index = TileIndex.among(arrays)
        self._jitter = Jitter(arrays, indexer.reach)
        self._take_targets(arrays)
        self.division = state['division']
        self.encodings = cast(dict, state['encodings']) if self._needs_one_encoding() else {}
        refuse_mixed(self.encodings)
        self._survey = cast(Survey, state['survey'])
        self._use_tiles(arrays['tiles'])
        self._is_open = True

    def _take_targets(self, arrays: dict[str, np.ndarray]) -> None:
        """For a subclass whose indexer adds arrays of its own."""

    def _needs_one_encoding(self) -> bool:
        return self.view.scale_offset is not False

    @property
    def least_joined(self) -> int:
        """The shortest side that a file must have to be joined to others."""
        return 0

    def obtain_index(self, options: dict[str, object], build: BuildIndex) -> Index:
        """``SharedDataset`` replaces this method."""
        return build(lambda path: None)

    def _indexer(self) -> Indexer:
        moves = self.random_windows and not self.test_mode
        options = dict(vars(self), root=self._root, prefix=self._prefix, labels=self._labels)
        options.update(filter_cfg=self.filter_cfg or {}, classes=self._classes or ())
        options['reach'] = (self.tile_size - self.overlap + 1) // 2 if moves else 0
        options['least_joined'] = self.least_joined
        return Indexer(**{field.name: options[field.name] for field in fields(Indexer)})

    def _use_tiles(self, tiles: np.ndarray) -> None:
        self._tiles, cache = tiles, self._cache
        self._tile_counts = np.bincount(self._index.scene_of(np.unique(tiles)))
        self._ahead = ReadAhead(cache, self.readers.facts, self.tile_size) if cache else None

    def summary(self) -> tuple[str, list[str]]:
        """A line for the log, and warnings."""
        labels, warnings, kinds = self._survey
        cache = format_size(self._cache.size) if self._cache else 'off'
        joined = f', joined into {len(self.readers)}' * self.has_surfaces()
        line = (
            f'{len(self)} tiles from {self.readers.files} scenes{joined} '
            f'({format_size(self.decoded_bytes)} decoded; cache {cache}): {labels}'
        )
        counts = {f'{channels} x {dtype}': n for (channels, dtype), n in kinds.items()}
        unlike = [f'Scenes differ in channels or type, {counts}: see `bands`'] * (len(kinds) > 1)
        return line, [*warnings, *unlike]

    def has_surfaces(self) -> bool:
        self.full_init()
        return self.readers.files > len(self.readers)

    def __len__(self) -> int:
        self.full_init()
        return len(self._tiles)

    def __getitem__(self, index: int) -> dict:
        tile, blanks = self.draw(index, self.tile(index))
        image = tile.reader.read(tile.window)
        for blank in blanks:
            image[blank] = 0
        return dict(image=image, instances=tile.instances, window=tile.window, path=tile.path)

    def numbers_of(self, index: int) -> tuple[int, int]:
        """The ``number`` and the ``scene`` of a sample's ``Tile``."""
        number = int(self._tiles[index])
        return number, int(self._index.scene_of(number))

    def tile(self, index: int) -> Tile:
        self.full_init()
        number, scene = self.numbers_of(index)
        window, instances = (
            self._index.windows[number].tolist(),
            self._index.instances(number, scene),
        )
        return Tile(number, scene, self.readers[scene], tuple(window), instances)

    def _locate(self, index: int) -> tuple[SceneReader, Window]:
        number, scene = self.numbers_of(index)
        return self.readers[scene], tuple(self._index.windows[number].tolist())

    @property
    def is_scored(self) -> bool:
        return self.test_mode or self._is_scored

    def draw(self, index: int, tile: Tile) -> tuple[Tile, list[np.ndarray]]:
        """Call before reading a tile. Returns the moved tile, and masks of pixels to blank out."""
        if self._ahead:
            self._ahead.before_reading(index, len(self._tiles), self._locate)
        if self._jitter.reach and not self.is_scored:
            tile = self._moved(tile)
        blanks = []
        if self.aoi and not self.test_mode:
            blanks.append(self._jitter.unsurveyed_pixels(tile.number, tile.window))
        if self.erases_ignored and not self.is_scored:
            blanks.append(ignored_pixels(tile.instances, *tile.window[2:]))
        return tile, [blank for blank in blanks if blank is not None]

    def _moved(self, tile: Tile) -> Tile:
        filters = self.filter_cfg or {}
        # A tile that a filter has kept for its objects must not lose them all.
        is_filtered = filters.get('filter_empty_gt') or filters.get('empty_ratio') is not None
        needs_object = is_filtered and not all(i['ignore_flag'] for i in tile.instances)
        place = tile.number, tile.scene, tile.reader.scene.grid, tile.window
        moved = self._jitter.moved(*place, self.min_visible, needs_object)
        pieces = tile.reader.scene.pieces
        if not moved or (pieces and not len(pieces.meeting(moved[0])[0])):
            return tile
        return tile._replace(window=moved[0], instances=moved[1])

    def scene_facts(self, tile: Tile) -> dict[str, object]:
        """What a metric needs to put the tile's scene together."""
        number, scene, reader, window, instances = tile
        grid = reader.scene.grid
        facts: dict[str, object] = dict(
            window=window,
            scene=(self.scene_id(reader), grid.width, grid.height),
            scene_tiles=int(self._tile_counts[scene]),
            scene_objects=self._index.whole_objects(number, scene),
        )
        if not self.is_scored:
            return facts
        if self._mosaics is None:  # No Runner has called `will_be_scored`.
            self._mosaics = mosaic_ids([other.scene for other in self.readers])
        facts.update(
            instances=instances,
            georeference=(grid.transform[:6], grid.crs),
            mosaic=self._mosaics[scene],
            object_extents=self._index.object_extents[self._index.objects_of(number, scene)[1]],
        )
        if reader.scene.pieces:
            facts['scene_path'] = public_name(reader.scene.path)
            pieces = reader.scene.pieces
            facts['file_frames'] = pieces.frames[pieces.meeting(window)[0]]
        if (valid := reader.valid_pixels(window)) is not None:
            facts['valid_bits'] = np.packbits(valid, axis=1)
        if self.aoi or self.split:
            facts['scored_ground'] = self._jitter.surveyed(number, window).wkb
        return facts

    def will_be_scored(self, place: int, mosaics: Sequence[int]) -> None:
        """Marks this as scored part ``place`` of a concat, whose parts may have identical scenes.

        Args:
            mosaics: A number for each scene. The scenes of one mosaic have the same number.
        """
        self._is_scored, self._id_offset, self._mosaics = True, place * MAX_TILES, mosaics

    def shows_unsurveyed_ground(self) -> bool:
        """Whether tiles show pixels outside the aoi. Outside ``test_mode`` those are blank."""
        return bool(self.test_mode) and self._jitter.has_edges

    def scene_paths(self) -> list[str]:
        """The paths that ``scenes`` matches now."""
        if isinstance(self.scenes, Scene):
            return [self.scenes.path]
        return find_scenes(self.scenes, self._root, self._prefix, self.bands)

    def covered(self) -> Iterator[SceneArea]:
        """Each file that has tiles, and their surveyed area in its pixels."""
        tiles = np.unique(self._tiles)
        by_scene = np.split(tiles, tiles.searchsorted(self._index.tile_ends[1:-1]))
        for number, kept in enumerate(by_scene):
            if len(kept):
                scene, windows = self.readers[number].scene, self._index.windows[kept]
                if scene.pieces:
                    yield from self._jitter.covered_pieces(kept, windows, scene.pieces)
                else:
                    yield scene, self._jitter.covered(kept, windows)

    def scene_id(self, reader: SceneReader) -> int:
        return reader.scene.id + self._id_offset

    # What samplers and hooks may ask of a dataset: see core/protocols.py.

    def image_sizes(self) -> np.ndarray:
        self.full_init()
        return self._index.windows[self._tiles, 2:]

    def tile_layout(self) -> np.ndarray:
        """For each tile: scene, its window, block width, block height, bytes of a pixel."""
        self.full_init()
        numbers = self._index.scene_of(self._tiles)
        blocks = self.readers.facts[:, [BLOCK_WIDTH, BLOCK_HEIGHT, PIXEL_BYTES]]
        return np.column_stack([numbers, self._index.windows[self._tiles], blocks[numbers]])

    @property
    def cache_budget(self) -> int:
        self.full_init()
        return self._budget

    @property
    def cache_size_option(self) -> str:
        return str(self._cache_config.given.get('size', ''))

    @property
    def decoded_bytes(self) -> int:
        self.full_init()
        used = np.unique(self._index.scene_of(self._tiles))
        return int(self.readers.facts[used, DECODED_BYTES].sum())

    def cache_counters(self) -> dict[str, int] | None:
        """Hits, misses, evictions, bytes held and size, for the whole machine."""
        self.full_init()
        return self._cache.counters() if self._cache else None

    def reads_ahead(self) -> bool:
        self.full_init()
        return self._ahead is not None and self._ahead.is_useful()

    def expect(self, indices: np.ndarray, share: float) -> None:
        self.full_init()
        if self._ahead:
            self._ahead.order.expect(indices, share)
