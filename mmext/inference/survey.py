"""Opens all scenes before the work starts, and decides which to map, and how."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TypeVar

import numpy as np
import shapely

from mmext.adapter.input_check import InputMismatch
from mmext.core.atomic_write import atomic_write
from mmext.core.log import get_logger
from mmext.core.tokens import without_tokens
from mmext.geo.cache.reader import SceneReader
from mmext.geo.indexing import MAX_TILES, count_tiles
from mmext.geo.io.geometry import NOWHERE
from mmext.geo.io.network import AT_ONCE
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern, absolute, is_url, public_name
from mmext.geo.io.surface import Surface
from mmext.geo.labels.aoi import MissingAoi, OutsideAoi, surveyed_areas
from mmext.geo.stitching.mosaics import find_surfaces
from mmext.geo.tiling.windows import Tiling

from .fitter import Fitter
from .request import OnProgress, PredictRequest
from .tasks import Fit, PlannedScene, SurfaceRecipe
from .tile_source import TileSource, assembled
from .trained_model import TrainedModel

Value = TypeVar('Value')
Misfits = Callable[[Sequence[Scene]], dict[Scene, ValueError]]
_EVERYWHERE = 'to map all of the scenes, give --everywhere (aoi=False)'
_AT_A_TIME, _READ_SIDE = 256, 2048


class Skipped:
    def __init__(self, paths: Sequence[str], is_allowed: bool) -> None:
        self._paths, self._is_allowed = paths, is_allowed
        self.reasons: dict[int, str] = {}  # By the scene's number.

    def add(self, number: int, error: OSError | ValueError) -> None:
        """Raises, unless skipping is allowed."""
        if not self._is_allowed:
            also = ', and --as-is takes them as they are' * isinstance(error, InputMismatch)
            kind = OSError if isinstance(error, OSError) else ValueError
            reason = str(error).removesuffix('.')
            raise kind(f'{reason}. (--skip-bad goes on without such scenes{also}.)') from error
        if number not in self.reasons:
            get_logger().warning(without_tokens(f'Skipped: {error}'))
        self.reasons[number] = str(error)

    def all_of_them(self) -> ValueError:
        first = self.reasons[min(self.reasons)]
        return ValueError(f'no scene can be mapped, so nothing is written. The first: {first}')

    def write(self, listing: Path) -> None:
        """Writes a list that ``scenes`` accepts, with each reason as a comment."""
        if not self.reasons:
            listing.unlink(missing_ok=True)
            return
        lines = (
            f'# {" ".join(without_tokens(reason).split())}\n'
            f'{public_name(absolute(self._paths[number]))}\n'
            for number, reason in sorted(self.reasons.items())
        )
        with atomic_write(listing, 'Make room, and go on with --resume.') as partial:
            partial.write_text(''.join(lines), 'utf-8', 'backslashreplace')


def aoi_of(request: PredictRequest, tiles: TileSource) -> FilePattern | None:
    if request.aoi is None:
        return tiles.aoi
    return FilePattern.under('', request.aoi) if request.aoi else None


class SceneSurvey:
    """Checks each file by itself, and converts the files of a surface together."""

    def __init__(
        self,
        request: PredictRequest,
        paths: Sequence[str],
        model: TrainedModel,
        skipped: Skipped,
        progress: OnProgress,
    ) -> None:
        self._tiles, self._skipped, self._progress = model.tiles, skipped, progress
        cores = min(8, len(os.sched_getaffinity(0)))
        self._threads = AT_ONCE if any(map(is_url, paths)) else cores
        self._files = self._for_each(range(len(paths)), lambda n: model.tiles.describe(paths[n]))
        self._areas = _areas(request, model.tiles, self._files)
        self._bands = defaultdict[int, list[int]](list)  # Where they are not the config's.
        self._fitter = None
        if model.imagery and not request.as_is:
            self._fitter = Fitter(model.imagery, model.tiles)
        elif not request.as_is:
            get_logger().warning(
                'The checkpoint does not say what imagery it was trained on, so nothing checks that '
                'these scenes are like that in resolution, type and bands'
            )

    def plan(self, joins: bool, misfits: Misfits) -> list[PlannedScene]:
        """A file that is left out still counts for its surface's grid, so that no tile moves."""
        surfaces = self._surfaces(joins)
        needed = sorted(number for surface in surfaces for number in self._near_the_aoi(surface))
        fits = dict.fromkeys(needed, Fit([], [], None))
        if fitter := self._fitter:
            inspected = self._for_each(needed, partial(fitter.inspect, self._files))
            fits = self._for_each(list(inspected), fitter.fit)
            fitter.warn(list(fits))
        errors = misfits([self._files[number] for number in fits])
        for number in [number for number in fits if self._files[number] in errors]:
            self._skipped.add(number, errors[self._files[number]])
            del fits[number]

        planned = self._assemble(surfaces, fits)
        if damaged := {number for one in planned for number in self._damaged(one)}:
            planned = self._assemble(surfaces, {n: fits[n] for n in fits.keys() - damaged})
        return planned

    def _assemble(self, surfaces: list[Surface], fits: dict[int, Fit]) -> list[PlannedScene]:
        groups: dict[int, tuple[Surface, list[int]]] = {}
        for surface in surfaces:
            by_gain = defaultdict(list)  # A tile is converted as a whole.
            for number in (number for number in surface.members if number in fits):
                by_gain[fits[number].gain].append(number)
            for kept in by_gain.values():
                if any(number in self._areas for number in kept):
                    groups[kept[0]] = surface, kept
        planned = self._for_each(list(groups), lambda n: self._planned(*groups[n], fits[n]))
        return list(planned.values())

    def _surfaces(self, joins: bool) -> list[Surface]:
        numbers, files = list(self._files), []
        for number, file in self._files.items():
            if self._fitter:
                with suppress(OSError, ValueError):  # It is reported if the file is needed.
                    file, self._bands[number], _ = self._fitter.with_bands(file)
            files.append(file)
        found = find_surfaces(files) if joins else Surface.lone(files)
        return [one._replace(members=[numbers[n] for n in one.members]) for one in found]

    def _size(self, scene: Scene) -> list[int]:
        with suppress(InputMismatch):  # Its files are refused one by one.
            return self._fitter.size(scene)[0] if self._fitter else []
        return []

    def _near_the_aoi(self, surface: Surface) -> list[int]:
        """The files that show the aoi, or that the tiles along its edge may reach."""
        (scene, members, _), shown = surface, [n for n in surface.members if n in self._areas]
        if len(shown) in (0, len(members)):
            return shown
        shrinking = scene.grid.width / (self._size(scene) or [scene.grid.width])[0]
        frames, reach = shapely.box(*scene.pieces.frames.T), self._tiles.example.tile_size
        near = shapely.dwithin(frames, self._area(surface, shown), 1.5 * reach * shrinking)
        return list(compress(members, near))

    def _area(self, surface: Surface, numbers: list[int]) -> shapely.Geometry | None:
        """The aoi within some files of a surface, in its pixels."""
        areas = {number: self._areas.get(number, NOWHERE) for number in numbers}
        if any(area is None for area in areas.values()):
            return None
        by_piece = [areas.get(number, NOWHERE) for number in surface.members]
        return surface._replace(members=list(range(len(by_piece)))).united(by_piece)

    def _planned(self, surface: Surface, kept: list[int], fit: Fit) -> PlannedScene:
        if surface.scene.pieces:
            fit = fit._replace(size=self._size(surface.scene))
        scene, area = assembled(surface, kept, fit.size), self._area(surface, kept)
        _check_size(scene, self._tiles)
        if area is not None and fit.size:
            growth = np.divide(fit.size, (surface.scene.grid.width, surface.scene.grid.height))
            area = shapely.transform(area, lambda xy: xy * growth)
        recipe = SurfaceRecipe([(number, self._bands[number]) for number in surface.members], kept)
        return PlannedScene(scene, recipe, fit, area)

    def _damaged(self, planned: PlannedScene) -> list[int]:
        """One file's damage could keep a surface from being stretched, and so fail every tile."""
        with suppress(OSError):
            if planned.scene.pieces and self._tiles.stretches_as_one:
                self._tiles.measure(SceneReader(planned.scene))
            return []
        files = dict(zip(planned.recipe.kept, planned.scene.pieces.scenes, strict=True))
        damaged = []
        for number, error in _attempts(lambda n: _read_all(files[n]), list(files), self._threads):
            if error:
                self._skipped.add(number, error)
                damaged.append(number)
        return damaged

    def _for_each(self, numbers: Sequence[int], action: Callable[[int], Value]) -> dict[int, Value]:
        values = {}
        for done, (number, value) in enumerate(_attempts(action, numbers, self._threads), 1):
            if isinstance(value, OSError | ValueError):
                self._skipped.add(number, value)
            else:
                values[number] = value
            self._progress('Scenes', done, len(numbers))
        if not values:
            raise self._skipped.all_of_them()
        return values


def _attempts(
    action: Callable[[int], Value], numbers: Sequence[int], threads: int
) -> Iterator[tuple[int, Value | OSError | ValueError]]:
    def attempt(number: int) -> Value | OSError | ValueError:
        try:
            return action(number)
        except (OSError, ValueError) as error:
            return error

    with ThreadPoolExecutor(threads, 'mmext-survey') as pool:
        for start in range(0, len(numbers), _AT_A_TIME):
            some = numbers[start : start + _AT_A_TIME]
            yield from zip(some, pool.map(attempt, some), strict=True)


def _read_all(file: Scene) -> None:
    reader = SceneReader(file)
    for window in Tiling.of(file.grid, _READ_SIDE, 0).windows().tolist():
        reader.valid_pixels(tuple(window), reader.read(tuple(window)))


def _areas(
    request: PredictRequest, tiles: TileSource, scenes: dict[int, Scene]
) -> dict[int, shapely.Geometry | None]:
    """The area to map, for each scene that shows any of the aoi."""
    if (aoi := aoi_of(request, tiles)) is None:
        return dict.fromkeys(scenes)
    try:
        areas, warnings = surveyed_areas(aoi, list(scenes.values()), tiles.example.label_crs)
    except (OutsideAoi, MissingAoi) as error:
        if request.aoi:
            raise
        raise ValueError(f"{error}. That aoi is the config's: {_EVERYWHERE}.") from None
    if not request.aoi:
        warnings.append(f"Only the config's aoi is mapped: {_EVERYWHERE}")
    for warning in warnings:
        get_logger().warning(warning)
    return {number: area for number, area in zip(scenes, areas, strict=True) if not area.is_empty}


def _check_size(scene: Scene, tiles: TileSource) -> None:
    width, height, size = scene.grid.width, scene.grid.height, tiles.example.tile_size
    if (count := count_tiles(scene, size, tiles.example.overlap)) > MAX_TILES:
        raise ValueError(
            f'{scene.name} ({width:,} x {height:,} pixels) has {count:,} tiles, past the limit of '
            f'{MAX_TILES:,} for a scene: raise tile_size={size}, or give the scene in parts'
        )
