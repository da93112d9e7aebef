"""Makes a map of a segmentation model's results: a GeoTIFF, or polygons."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache
from itertools import compress
from pathlib import Path

import numpy as np
from rasterio import Affine

from mmext.core.log import get_logger
from mmext.evaluation.threshold import DEFAULT_SCORE_THR
from mmext.geo.io.geometry import is_on_earth, moved, pixel_sides, whole
from mmext.geo.io.grid import Grid
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import scene_stem
from mmext.geo.io.surface import pieces_of
from mmext.geo.labels.class_values import background_of
from mmext.geo.stitching.features import Features, region_features
from mmext.geo.stitching.mosaics import mosaics
from mmext.geo.stitching.seams import Borders
from mmext.geo.stitching.sheets import MappedFile, MapSheet, TooFarApart, layer_path, meeting_groups
from mmext.geo.stitching.tile_votes import Block, blend_in_blocks, cut_to
from mmext.geo.tiling.windows import meeting
from mmext.geo.writers.geotiff import SUFFIXES, place_cog, write_cog, write_layer
from mmext.geo.writers.output import Output, unplaced
from mmext.geo.writers.table import COVER

from .map_maker import Draft, MapMaker, SceneResults
from .map_picture import draw_cover
from .request import PredictRequest
from .segmenter import Segmenter
from .tasks import PlannedScene, connect

_STEM = '{stem}'
_FEW_CLASSES = 16  # Blending a block takes 4 bytes for each pixel and class.
# Overviews take time also where a map is empty. So past this size, the scenes must fill this share.
_ANY_SIZE, _LEAST_FILLED = 2**30, 1 / 50


class CoverMap(MapMaker[Segmenter]):
    def __init__(self, request: PredictRequest) -> None:
        super().__init__(request)
        for_detectors = {
            '--score-thr': request.score_thr is not DEFAULT_SCORE_THR,
            '--boxes': request.boxes_only,
            '--points': request.points,
            '--format coco': request.format == 'coco',
        }
        if given := [flag for flag, is_given in for_detectors.items() if is_given]:
            raise ValueError(
                f'the model gives each pixel a class, and has no objects with scores: leave out '
                f'{" and ".join(given)}'
            )
        path, self._vector = request.output, None
        is_raster = path.suffix.lower() in SUFFIXES
        if not is_raster:
            self._vector = Output(path, request.format, False, COVER, SUFFIXES)
        elif request.format:
            raise ValueError(f'{path} is named as a GeoTIFF: leave out --format {request.format}')
        if _STEM in str(path.parent if is_raster else path):
            raise ValueError(
                f'{path} has {_STEM}, which is only for the name of a GeoTIFF, as in '
                f'maps/{_STEM}.tif: move it there, or leave it out'
            )

    def misfits(self, files: Sequence[Scene]) -> dict[Scene, ValueError]:
        return self._vector.misfits(files) if self._vector else unplaced(files)

    def expect(self, planned: Sequence[PlannedScene], model: Segmenter) -> list[Path]:
        self._planned, self._tiling, self._key = planned, model.tiles.tiling, model.key
        self._scenes, output = [one.scene for one in planned], self._request.output
        files = [file for layer, one in enumerate(planned) for file in _mapped_files(layer, one)]
        self._paths = [output]
        if not (self._request.merge_dates or _STEM in output.name):
            self._check_overlaps()
        if self._vector:
            self._sheets = self._polygon_sheets(files)
            self._vector.expect(self._scenes, model.classes, None)
            return self._paths
        self._key.lookup()  # It raises for values that no GeoTIFF holds.
        if _STEM in output.name:
            self._sheets = [MapSheet(file.file.grid, [file]) for file in files]
            self._paths = _path_of_each(output, [file.file for file in files])
        else:
            self._sheets = [self._one_sheet(files)]
        if folder := next(filter(Path.is_dir, self._paths), None):
            raise IsADirectoryError(f'{folder} is a folder: name a file to write')
        return self._paths

    def _check_overlaps(self) -> None:
        numbers, pairs = mosaics(self._scenes), []
        for one, other in _overlapping(self._scenes):
            names = f'{self._scenes[one].name} and {self._scenes[other].name}'
            if numbers[one] == numbers[other]:
                pairs.append(names)
            elif not self._vector:
                raise ValueError(
                    f'{names} are two dates of the same ground, and a map has room for one: give '
                    f'each date to a run of its own, {self._map_of_each}, or let later scenes fill '
                    'only the gaps of the first, with --merge-dates'
                )
        if pairs and not (self._vector and self.is_by_file):
            more = f' Likewise {len(pairs) - 1} more pairs.' * (len(pairs) > 1)
            get_logger().warning(
                f'{pairs[0]} overlap, and are taken for one date: the map shows the first there.{more}'
            )

    @property
    def _map_of_each(self) -> str:
        output = self._request.output
        return f'write a map of each scene, with -o {output.with_stem(f"{output.stem}_{_STEM}")}'

    def _one_sheet(self, files: list[MappedFile]) -> MapSheet:
        first, *others = self._scenes
        for other in others:
            if not _can_share_a_grid(first.grid, other.grid):
                raise ValueError(
                    f'{first.name} and {other.name} cannot share a map, since their georeference '
                    f'does not say how they lie to each other: {self._map_of_each}'
                )
        with suppress(TooFarApart):
            sheet = MapSheet.around(files)
            filled = sum(file.outline_on(sheet.grid).area for file in files)
            if whole(sheet.grid).area <= max(_ANY_SIZE, filled / _LEAST_FILLED):
                return sheet
        raise ValueError(
            f'the scenes lie so far apart that one map of them would be huge, and over '
            f'{1 - _LEAST_FILLED:.0%} empty: {self._map_of_each}, or polygons to a .gpkg'
        )

    def _polygon_sheets(self, files: list[MappedFile]) -> list[MapSheet]:
        """Polygons are whole within a sheet, so scenes that meet share one."""
        groups: Sequence[int] = range(len(self._scenes))
        if not self.is_by_file:
            dates = None if self._request.merge_dates else mosaics(self._scenes)
            groups = meeting_groups(self._scenes, dates)
        by_group = defaultdict(list)
        for file in files:
            by_group[groups[file.layer]].append(file)
        return sorted(
            map(MapSheet.around, by_group.values()), key=lambda sheet: sheet.files[-1].layer
        )

    def write(self, scratch: Path, results: SceneResults) -> Draft:
        layers, output = self._layers(scratch, results), self._request.output
        done = -1

        def finished_sheets() -> Iterator[MapSheet]:
            nonlocal done
            for sheet in self._sheets:
                while done < sheet.files[-1].layer:
                    done = next(layers)
                yield sheet

        def polygons() -> Iterator[Features]:
            background = background_of(self._key.names)
            wanted = [label for label in range(len(self._key.names)) if label != background]
            for sheet in finished_sheets():
                yield from region_features(sheet, sheet.blocks(scratch), wanted)

        if self._vector:
            path, count = self._vector.write(polygons, scratch)
            return Draft([path], count, f'Wrote {count} polygons to {output}')
        paths, areas = list[Path](), _ClassAreas(self._key.names)
        for sheet in finished_sheets():
            paths.append(scratch / f'map_{len(paths)}.tif')
            blocks = areas.counted(sheet.blocks(scratch), sheet.grid)
            write_cog(paths[-1], sheet.grid, blocks, self._key)
        grid = self._sheets[0].grid
        what = f'a map of {grid.width:,} x {grid.height:,} pixels to {self._paths[0]}'
        what = f'{len(paths)} maps to {output}' if len(paths) > 1 else what
        return Draft(paths, int(areas.pixels.sum()), f'Wrote {what}: {areas}')

    def _layers(self, scratch: Path, results: SceneResults) -> Iterator[int]:
        """Writes each scene's layer, and then yields its number."""
        side = 1024 if len(self._key.names) <= _FEW_CLASSES else 512
        with closing(connect(scratch / 'votes.sqlite')) as file:
            for layer, stored in results:
                scene, area = self._scenes[layer], self._planned[layer].area
                blocks = blend_in_blocks(stored, self._tiling(scene), side, file)
                blocks = blocks if area is None else cut_to(blocks, area)
                write_layer(layer_path(scratch, layer), scene.grid, blocks)
                yield layer

    def put_in_place(self, draft: Draft) -> None:
        for written, path in zip(draft.paths, self._paths, strict=True):
            if self._vector:
                self._vector.put_in_place(written)
            else:
                place_cog(written, path)

    def draw(self, picture: Path, scratch: Path) -> None:
        draw_cover(scratch, self._scenes, self._key, picture)


def _mapped_files(layer: int, planned: PlannedScene) -> list[MappedFile]:
    """A file outside the aoi only gives the tiles their surroundings."""
    scene, area, pieces = planned.scene, planned.area, pieces_of(planned.scene)
    places = zip(pieces.scenes, pieces.frames.tolist(), strict=True)
    files = [MappedFile(layer, scene.grid, file, frame) for file, frame in places]
    if area is None:
        return files
    windows = np.hstack([pieces.frames[:, :2], pieces.frames[:, 2:] - pieces.frames[:, :2]])
    return list(compress(files, meeting(windows, area))) or files[:1]


def _path_of_each(pattern: Path, files: Sequence[Scene]) -> list[Path]:
    owners: dict[Path, Scene] = {}
    for file in files:
        path = pattern.with_name(pattern.name.replace(_STEM, scene_stem(file.path)))
        if path in owners:
            raise ValueError(
                f'{owners[path].name} and {file.name} would both be mapped to {path}: give each '
                'folder to a run of its own, with another output'
            )
        owners[path] = file
    return list(owners)


def _can_share_a_grid(one: Grid, other: Grid) -> bool:
    if one.is_plain or other.is_plain:
        return False
    return one.crs == other.crs or (is_on_earth(one.crs) and is_on_earth(other.crs))


def _overlapping(scenes: Sequence[Scene]) -> Iterator[tuple[int, int]]:
    borders, outline = Borders([s.grid for s in scenes]), cache(lambda s: pieces_of(s).outline())
    for one, place in enumerate(borders.place_of):
        for other in (n for near in borders.near[place] for n in borders.scenes_in[near]):
            if other > one:
                ours, theirs = scenes[one], scenes[other]
                shared = moved(outline(theirs), theirs.grid, ours.grid) & outline(ours)
                if not shared.buffer(-1).is_empty:
                    yield one, other


class _ClassAreas:
    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._are_on_earth = names, True
        self.pixels, self._square_metres = np.zeros((2, len(names)))

    def counted(self, blocks: Iterable[Block], grid: Grid) -> Iterator[Block]:
        self._are_on_earth &= is_on_earth(grid.crs)
        for (col, row, width, height), classes in blocks:
            counts = np.bincount(classes.ravel(), minlength=len(self._names))[: len(self._names)]
            # In degrees or in Web Mercator, a pixel's size changes across the map.
            part = Grid(width, height, grid.transform * Affine.translation(col, row), grid.crs)
            self.pixels += counts
            self._square_metres += counts * pixel_sides(part).prod()
            yield (col, row, width, height), classes

    def __str__(self) -> str:
        amounts, unit, digits = self._square_metres, 'm2', 0
        if not self._are_on_earth:
            amounts, unit = self.pixels, 'pixels'
        elif amounts.sum() >= 100_000:
            amounts, unit, digits = self._square_metres / 10_000, 'ha', 2
        texts = (
            f'{name} {amount:,.{digits}f} {unit} ({amount / amounts.sum():.1%})'
            for name, amount in zip(self._names, amounts, strict=True)
            if amount
        )
        return ', '.join(texts) or 'all of it is nodata'
