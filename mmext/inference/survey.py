"""Opens all scenes before the work starts, and decides which to map, and how to read each."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import shapely
from mmengine.logging import MMLogger

from mmext.geo.indexing import MAX_TILES, count_tiles
from mmext.geo.io.network import AT_ONCE
from mmext.geo.io.patterns import FilePattern
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import is_url
from mmext.geo.labels.aoi import MissingAoi, OutsideAoi, surveyed_areas

from .detector import Detector
from .request import Progress, Request
from .scene_fit import Fitter
from .skipped import Skipped
from .tasks import Fit, PlannedScene
from .tile_source import TileSource

Value = TypeVar('Value')
_EVERYWHERE = 'to map all of the scenes, give --everywhere (aoi=False)'
_AT_A_TIME = 256


def aoi_of(request: Request, tiles: TileSource) -> FilePattern | None:
    if request.aoi is None:
        return tiles.aoi
    return FilePattern.under('', request.aoi) if request.aoi else None


def survey(
    request: Request, paths: Sequence[str], detector: Detector, skipped: Skipped, progress: Progress
) -> list[PlannedScene]:
    tiles = detector.tiles
    threads = AT_ONCE if any(map(is_url, paths)) else min(8, len(os.sched_getaffinity(0)))

    def for_each(numbers: list[int], action: Callable[[int], Value]) -> dict[int, Value]:
        values = {}
        for done, (number, value) in enumerate(_attempts(action, numbers, threads), 1):
            if isinstance(value, OSError | ValueError):
                skipped.add(number, value)
            else:
                values[number] = value
            progress('Scenes', done, len(numbers))
        if not values:
            raise skipped.all_of_them()
        return values

    scenes = for_each(list(range(len(paths))), lambda number: tiles.describe(paths[number]))
    areas = _areas(request, tiles, scenes)
    fits = dict.fromkeys(areas, Fit([], [], None))
    if detector.imagery and not request.as_is:
        fitter = Fitter(detector.imagery, tiles)
        fits = for_each(list(for_each(list(areas), partial(fitter.look, scenes))), fitter.fit)
        fitter.warn(list(fits))
    elif not request.as_is:
        MMLogger.get_current_instance().warning(
            'The checkpoint does not say what imagery it was trained on, so nothing checks that '
            'these scenes are like that in resolution, type and bands'
        )

    def planned(number: int) -> PlannedScene:
        fit, area, own = fits[number], areas[number], scenes[number]
        scene = tiles.describe(own.path, fit) if fit.bands or fit.size else own
        _check_size(scene, tiles)
        if area is not None and fit.size:
            growth = scene.grid.width / own.grid.width, scene.grid.height / own.grid.height
            area = shapely.transform(area, lambda xy: xy * growth)
        return PlannedScene(number, scene, fit, area)

    return list(for_each(list(fits), planned).values())


def _attempts(
    action: Callable[[int], Value], numbers: list[int], threads: int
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


def _areas(
    request: Request, tiles: TileSource, scenes: dict[int, Scene]
) -> dict[int, shapely.Geometry | None]:
    """For each scene that shows any of the aoi."""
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
        MMLogger.get_current_instance().warning(warning)
    return {number: area for number, area in zip(scenes, areas, strict=True) if not area.is_empty}


def _check_size(scene: Scene, tiles: TileSource) -> None:
    width, height, size = scene.grid.width, scene.grid.height, tiles.example.tile_size
    if (count := count_tiles(scene, size, tiles.example.overlap)) > MAX_TILES:
        raise ValueError(
            f'{scene.name} ({width:,} x {height:,} pixels) has {count:,} tiles, past the limit of '
            f'{MAX_TILES:,} for a scene: raise tile_size={size}, or give the scene in parts'
        )
