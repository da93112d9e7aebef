"""Builds a dataset's index from its scenes and labels. Only one rank of a machine need do so."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import shapely

from mmext.core.options import option
from mmext.core.protocols import DependsOn, Index

from .cache.blocks import BlockCache
from .cache.reader import SceneReader, check_tile_bytes, scene_arrays
from .io.band_stack import describe_scene
from .io.find_scenes import SceneSpec, WithSidecars, describe_all, find_scenes
from .io.geometry import unit_metres
from .io.scene import Scene, fingerprint
from .io.scene_names import BAND, FilePattern, file_name, public_name
from .io.surface import Surface
from .io.view import View, band_file
from .labels.aoi import surveyed_areas
from .labels.label_file import LabelOptions
from .labels.label_source import LabelSource, Objects
from .labels.yolo import name_files
from .stitching.mosaics import find_surfaces, mosaics
from .surface_labels import surface_objects
from .tiling.jitter import jitter_arrays
from .tiling.layout import Layout
from .tiling.split import GroundSplit
from .tiling.tile_index import TileIndex, index_scene, joined
from .tiling.windows import Tiling, tile_count

MAX_TILES = 20_000_000
_MOST_LISTED = 2 * MAX_TILES
MAX_TILES_AN_OBJECT = 100_000
MAX_VERTICES_TIMES_TILES = 500_000_000  # Clipping goes through all vertices for each tile.
MAX_INSTANCES_A_SCENE = 20_000_000


def count_tiles(scene: Scene, size: int, overlap: int) -> int:
    """The number of a scene's tiles. Raises if a tile would be too large."""
    width, height = scene.grid.width, scene.grid.height
    check_tile_bytes(scene, min(width, size), min(height, size))
    if not scene.pieces:
        return tile_count(width, size, overlap) * tile_count(height, size, overlap)
    tiling = Tiling.of(scene.grid, size, overlap)
    *_, across, down = tiling.reach(scene.pieces.frames)
    most = int(across @ down)  # A tile counts for each piece in it.
    return most if most > _MOST_LISTED else len(tiling.on(scene))


def kept_apart(example: Scene, tile_size: int) -> str:
    return (
        f'Files smaller than tile_size={tile_size}, such as {example.name}, are not joined, since '
        'the pipeline resizes each tile to a given size, and would show them at another scale. To '
        'join them all the same, give the dataset mosaic=True.'
    )


class Survey(NamedTuple):
    """What the log says of the data at every start."""

    labels: str
    warnings: list[str]
    kinds: Counter[tuple[int, str]]  # Scenes, by their channels and type.


@dataclass(frozen=True)
class Indexer:
    """Its fields are the options of ``CachedRasterDataset`` on which the index depends."""

    scenes: SceneSpec | Scene
    root: str
    prefix: str
    view: View
    labels: Sequence[FilePattern]
    classes: Sequence[str | int]
    label_field: str | None
    point_size: float | None
    label_crs: str | None
    label_layer: str | None
    tile_size: int
    overlap: int
    min_visible: float
    filter_cfg: Mapping
    test_mode: bool
    class_map: Mapping | None
    aoi: FilePattern | None
    split: GroundSplit | None
    reach: int  # How far a tile may move.
    mosaic: bool
    least_joined: int  # A file with a shorter side stays apart.

    def build(self, cache: BlockCache | None, max_open_files: int, depends_on: DependsOn) -> Index:
        """The arrays of ``TileIndex``, ``Jitter`` and ``Readers``, plus the kept 'tiles'."""
        will_open = WithSidecars(depends_on)
        scenes = self._describe_scenes(will_open)
        source = None
        if self.labels:
            options = LabelOptions(self.label_field, False, self.label_crs, self.label_layer)
            source = LabelSource(
                self.labels, scenes, self.classes, options, mosaics, self.point_size, self.class_map
            )
            for path in source.files:
                will_open(path)
            for file in dict.fromkeys(file for path in source.files for file in name_files(path)):
                depends_on(str(file))
        surveyed, aoi_warnings = self._surveyed(scenes, will_open)
        surfaces, notes = self._surfaces(scenes, source)
        if len(surfaces) < len(scenes):
            self._within_limit(surface.scene for surface in surfaces)
        layout = Layout(scenes, surveyed, self.split, surfaces=surfaces)
        objects = (self._objects(surface, scenes, source) for surface in surfaces)
        cut = enumerate(zip(surfaces, objects, strict=True))
        arrays = joined([self._cut(n, surface.scene, own, layout) for n, (surface, own) in cut])
        if self.point_size is None:  # Without points, the boxes give the centres.
            arrays['object_centres'] = np.empty((0, 2))
        index = TileIndex.among(arrays)
        labels, warnings = source.conclude() if source else ('no labels', [])
        if self.aoi or self.split:
            labels += self._account_for_ground(index)

        for scene in scenes:  # A VRT has its pixels elsewhere.
            for path in scene.parts.paths if scene.parts else ():
                depends_on(path)
        tiled = [self._identified(surface, n, index) for n, surface in enumerate(surfaces)]
        tiles = self._kept(index, [SceneReader(scene, cache, max_open_files) for scene in tiled])
        kinds = Counter((scene.channels, str(scene.dtype)) for scene in scenes)
        survey = Survey(labels, warnings + aoi_warnings + notes + layout.warnings, kinds)
        encodings = {scene.encoding: scene.name for scene in reversed(scenes)}
        state = dict(survey=survey, division=layout.division, encodings=encodings)
        return Index(dict(arrays, **scene_arrays(tiled), tiles=tiles), state)

    def _surveyed(
        self, files: list[Scene], will_open: DependsOn
    ) -> tuple[list[shapely.Geometry] | None, list[str]]:
        """The ground that has labels, in each file's pixels, or None for all. And warnings."""
        if not self.aoi:
            return None, []
        for path in dict.fromkeys(self.aoi.for_scene(scene.path) for scene in files):
            will_open(path)
        return surveyed_areas(self.aoi, files, self.label_crs)

    def _surfaces(
        self, files: list[Scene], source: LabelSource | None
    ) -> tuple[list[Surface], list[str]]:
        """And warnings. Joined to a labelled file, one without labels would be taught as empty."""
        small = []

        def kind_of(file: Scene) -> bool | int:
            if min(file.grid.width, file.grid.height) >= self.least_joined:
                return self._is_labelled(file, source)
            small.append(file)
            return -len(small)

        surfaces = find_surfaces(files, kind_of) if self.mosaic else Surface.lone(files)
        return surfaces, [kept_apart(file, self.tile_size) for file in small[:1]]

    def _is_labelled(self, file: Scene, source: LabelSource | None) -> bool:
        return source is not None and source.is_labelled(file)

    def _objects(self, surface: Surface, files: list[Scene], source: LabelSource | None) -> Objects:
        if source is None:
            return Objects.none()
        by_file = []
        for file in (files[number] for number in surface.members):
            by_file.append(source.objects(file))
            label_file = ', '.join(map(public_name, source.paths[file.path][:3]))
            check_limits(file, by_file[-1], label_file, self.tile_size, self.overlap)
        objects, hidden = surface_objects(surface, by_file, self.min_visible)
        source.hidden += hidden
        if len(by_file) > 1:
            label_file = public_name(self.labels[0].path)
            check_limits(surface.scene, objects, label_file, self.tile_size, self.overlap)
        return objects

    def _cut(
        self, number: int, scene: Scene, objects: Objects, layout: Layout
    ) -> dict[str, np.ndarray]:
        cutting = self.tile_size, self.overlap, self.min_visible
        if not (layout.is_limited or self.reach):
            tiling = Tiling.of(scene.grid, self.tile_size, self.overlap)
            windows = tiling.windows(tiling.on(scene)) if scene.pieces else None
            return index_scene(scene.grid, objects, *cutting, windows)
        placed = layout.plot(number, objects, *cutting, cut=not self.test_mode)
        arrays = index_scene(scene.grid, placed.objects, *cutting, placed.windows)
        return arrays | jitter_arrays(placed, self.reach)

    def _account_for_ground(self, index: TileIndex) -> str:
        """Text for the log. Raises if the aoi or split leaves no tile, or no object."""
        limits = ['the aoi'] * bool(self.aoi)
        remedy = 'check the aoi'
        if self.split:
            limits.append(f'the {self.split.part} part of the split')
            remedy = f'try another split.seed than {self.split.seed}, or another split.val'
        ground = ' and '.join(limits)
        if not len(index.windows):
            raise ValueError(f'no tile fits in {ground}: {remedy}')
        tile_of = np.repeat(np.arange(len(index.windows)), np.diff(index.instance_ends))
        scene_of = index.scene_of(tile_of)
        count = len(np.unique((index.objects + index.object_ends[scene_of])[~index.ignored]))
        if self.labels and not count:
            raise ValueError(
                f'no label of {public_name(self.labels[0].path)} lies in {ground}: {remedy}'
            )
        return f'; {count} objects are in {ground}' if self.labels else ''

    def _identified(self, surface: Surface, number: int, index: TileIndex) -> Scene:
        """Gives the scene a new id: two datasets of a concat may tile or label a file differently.

        Nothing here may differ between machines, as a folder or a computed coordinate could.
        """
        labels = index.object_labels[slice(*index.object_ends[number : number + 2])]
        names = ' '.join(file_name(pattern.path).name for pattern in self.labels)
        labelling = names, self.label_layer, self.point_size, labels.tobytes()
        cutting: tuple = self.tile_size, self.overlap, self.min_visible
        if self.aoi or self.split:
            cutting += (self.aoi and file_name(self.aoi.path).name, self.split)
        scene, first = surface.scene, min(surface.members)
        return replace(scene, id=fingerprint(scene.id, first, labelling, cutting))

    def _paths(self, scenes: SceneSpec) -> list[str]:
        return find_scenes(scenes, self.root, self.prefix, self.view.bands)

    def _described(self, will_open: DependsOn) -> Iterable[Scene]:
        if isinstance(self.scenes, Scene):
            return [self.scenes]
        bands = self.view.bands
        paths = self._paths(self.scenes)
        for path in paths:
            for file in (band_file(path, band) for band in bands or ()) if BAND in path else [path]:
                will_open(file)
        return describe_all(paths, lambda path: describe_scene(path, self.view))

    def _describe_scenes(self, will_open: DependsOn) -> list[Scene]:
        scenes = self._within_limit(self._described(will_open))
        if self.view.resolution:
            _refuse_mixed_units(scenes, self.view.resolution)
        return scenes

    def _within_limit(self, described: Iterable[Scene]) -> list[Scene]:
        scenes, tiles = [], 0
        for scene in described:
            scenes.append(scene)
            tiles += count_tiles(scene, self.tile_size, self.overlap)
            if tiles > MAX_TILES:
                width, height = scene.grid.width, scene.grid.height
                raise ValueError(
                    f'{scene.name} ({width:,} x {height:,} pixels) brings the dataset to {tiles:,} '
                    f'tiles, past the limit of {MAX_TILES:,}: check tile_size={self.tile_size}, '
                    f'overlap={self.overlap} and resolution={self.view.resolution} (in the unit of '
                    'the CRS), or split the scenes over a ConcatDataset'
                )
        return scenes

    def _kept(self, index: TileIndex, readers: list[SceneReader]) -> np.ndarray:
        options = self.filter_cfg
        keep = np.ones(len(index.windows), bool)
        targets_before = np.concatenate([[0], np.cumsum(~index.ignored)])
        is_empty = np.diff(targets_before[index.instance_ends]) == 0
        if not self.test_mode:
            keep &= index.windows[:, 2:].min(axis=1) >= options.get('min_size', 0)
            if options.get('filter_empty_gt'):
                keep &= ~is_empty
        if options.get('filter_nodata'):
            for tile in np.flatnonzero(keep):
                reader = readers[index.scene_of(tile)]
                keep[tile] = reader.has_valid_pixel(tuple(index.windows[tile].tolist()))
        if not self.test_mode and (ratio := options.get('empty_ratio')) is not None and ratio < 1:
            keep[surplus_empty(is_empty, keep, ratio)] = False
        if not keep.any():
            raise ValueError(
                f'filter_cfg={options} leaves none of the {len(keep)} tiles of '
                f'{readers[0].scene.name}{" and the other scenes" * (len(readers) > 1)}: '
                f'loosen it, or check {option("ann_file")} and tile_size'
            )
        return np.flatnonzero(keep)


def surplus_empty(is_empty: np.ndarray, keep: np.ndarray, ratio: float) -> np.ndarray:
    """The tiles to drop from ``keep``, so that at most ``ratio`` of the rest are empty."""
    allowed = int((keep & ~is_empty).sum() * ratio / (1 - ratio) + 1e-9)
    # numpy keeps the stream of RandomState the same in all its versions.
    return np.random.RandomState(0).permutation(np.flatnonzero(keep & is_empty))[allowed:]


def _refuse_mixed_units(scenes: list[Scene], resolution: float) -> None:
    units = {unit_metres(scene.grid.crs): scene for scene in scenes}
    if max(units) > 1.01 * min(units):
        one, other = units[min(units)], units[max(units)]
        raise ValueError(
            f'resolution={resolution:g} is in the unit of the CRS, in which {one.name} and '
            f'{other.name} differ: give {option("gsd")}=METRES instead'
        )


def check_limits(scene: Scene, objects: Objects, label_file: str, size: int, overlap: int) -> None:
    *_, across, down = Tiling.of(scene.grid, size, overlap).reach(objects.boxes)
    tiles, vertices = across * down, shapely.get_num_coordinates(objects.outlines)
    too_large = (tiles > MAX_TILES_AN_OBJECT) | (tiles * vertices > MAX_VERTICES_TIMES_TILES)
    if too_large.any():
        worst = too_large.argmax()
        raise ValueError(
            f'{label_file} has a label at {objects.boxes[worst].round().tolist()} in the pixels of '
            f'{scene.name} that meets {tiles[worst]:,} tiles and has {vertices[worst]:,} vertices. '
            f'The limits are {MAX_TILES_AN_OBJECT:,} tiles, and {MAX_VERTICES_TIMES_TILES:,} for '
            'tiles times vertices: remove it if it outlines an area and not an object, '
            'simplify it, or check point_size and tile_size'
        )
    if tiles.sum() > MAX_INSTANCES_A_SCENE * max(1, len(scene.pieces)):
        raise ValueError(
            f'the labels of {label_file} meet the tiles of {scene.name} {tiles.sum():,} times, '
            f'past the limit of {MAX_INSTANCES_A_SCENE:,}: check tile_size={size}, '
            f'overlap={overlap} and point_size, or split the scene'
        )
