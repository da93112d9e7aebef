"""Opens all scenes before the work starts, and decides which to map, and how."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import shapely

from mmext.adapter.input_check import (
    InputMismatch,
    InputWarning,
    check_values,
    gain_to_8_bits,
    matching_bands,
    matching_size,
    needs_8_bits,
    values_mismatch,
)
from mmext.adapter.trained_imagery import TrainedImagery, levels_of
from mmext.core.atomic_write import atomic_write
from mmext.core.log import get_logger
from mmext.core.tokens import without_tokens
from mmext.geo.indexing import MAX_TILES, count_tiles
from mmext.geo.io.network import AT_ONCE
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern, absolute, is_url, public_name
from mmext.geo.labels.aoi import MissingAoi, OutsideAoi, surveyed_areas

from .detector import Detector
from .request import OnProgress, PredictRequest
from .tasks import Fit, PlannedScene
from .tile_source import TileSource

Value = TypeVar('Value')
_EVERYWHERE = 'to map all of the scenes, give --everywhere (aoi=False)'
_AT_A_TIME = 256
_UNITS = {255: '0 to 1', 1: '0 to 255', 1 / 257: '0 to 65535'}  # By the gain to 8 bits.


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


def survey(
    request: PredictRequest,
    paths: Sequence[str],
    detector: Detector,
    skipped: Skipped,
    progress: OnProgress,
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
        inspected = for_each(list(areas), partial(fitter.inspect, scenes))
        fits = for_each(list(inspected), fitter.fit)
        fitter.warn(list(fits))
    elif not request.as_is:
        get_logger().warning(
            'The checkpoint does not say what imagery it was trained on, so nothing checks that '
            'these scenes are like that in resolution, type and bands'
        )

    def planned(number: int) -> PlannedScene:
        fit, area, native = fits[number], areas[number], scenes[number]
        scene = tiles.describe(native.path, fit) if fit.bands or fit.size else native
        _check_size(scene, tiles)
        if area is not None and fit.size:
            growth = scene.grid.width / native.grid.width, scene.grid.height / native.grid.height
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


class _Inspection(NamedTuple):
    scene: Scene
    fit: Fit
    levels: np.ndarray
    warnings: list[InputWarning | None]


class Fitter:
    """Call ``inspect`` for all scenes before ``fit``: a dark scene takes its gain from others."""

    def __init__(self, trained: TrainedImagery, tiles: TileSource) -> None:
        self._trained, self._tiles = trained, tiles
        self._inspections: dict[int, _Inspection] = {}
        self._gains: dict[np.dtype, set[float]] = defaultdict(set)

    def inspect(self, scenes: Mapping[int, Scene], number: int) -> None:
        scene, trained, options = scenes[number], self._trained, self._tiles.example
        bands, band_warning = matching_bands(scene, trained, bool(options.bands))
        if bands:
            scene = self._tiles.describe(scene.path, Fit(bands, [], None))
        size, size_warning = matching_size(scene, trained)
        if size and (options.resolution or options.view.gsd):
            size = []
        elif size and size_warning:
            size_warning = size_warning._replace(text=f'{size_warning.text}. It is resampled')
        try:
            levels = levels_of(scene)
        except OSError:  # Other tiles may be readable. The damage is reported when it is met.
            levels = np.full((3, scene.channels), np.nan)
        gain = None
        if needs_8_bits(scene, trained, self._tiles.stretch):
            gain = gain_to_8_bits(scene.dtype, levels)
            self._gains[scene.dtype].update([gain] if gain else [])
        warnings = [band_warning, size_warning]
        self._inspections[number] = _Inspection(scene, Fit(bands, size, gain), levels, warnings)

    def fit(self, number: int) -> Fit:
        scene, fit, levels, warnings = self._inspections[number]
        if needs_8_bits(scene, self._trained, self._tiles.stretch):
            gain = fit.gain or self._borrowed_gain(scene, levels)
            fit, unit = fit._replace(gain=gain), _UNITS[gain]
            text = f'is {scene.dtype}, and the model was trained on uint8: {unit} become that'
            warnings.append(InputWarning(text, text))
            levels = levels * gain
        is_8_bits = bool(fit.gain)
        warnings.append(check_values(scene, levels, self._trained, self._tiles.stretch, is_8_bits))
        return fit

    def _borrowed_gain(self, scene: Scene, levels: np.ndarray) -> float:
        gains = self._gains[scene.dtype]
        if not np.nan_to_num(levels).any():  # It is blank, or could not be read.
            return min(gains, default=1)
        if len(gains) == 1 and levels.min() >= 0 and levels.max() * min(gains) <= 255:
            return min(gains)
        raise values_mismatch(
            scene,
            f'has {scene.dtype} values of {levels.min():.5g} to {levels.max():.5g}, and the model '
            'was trained on uint8',
        )

    def warn(self, numbers: list[int]) -> None:
        texts = defaultdict(list)
        for scene, *_, warnings in (self._inspections[number] for number in numbers):
            for warning in filter(None, warnings):
                texts[warning.kind].append(f'{scene.name} {warning.text}.')
        for first, *others in texts.values():
            more = f' Likewise {len(others)} more of the scenes.' if others else ''
            get_logger().warning(first + more)
