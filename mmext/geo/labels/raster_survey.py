"""Reads through label rasters in bounded time, for their values and the ground that they label."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import shapely

from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.geometry import NOWHERE, apply_affine, mask_outline, moved, polygonal, whole
from mmext.geo.io.grid import Window
from mmext.geo.io.scene import Scene

from .class_values import MAX_CLASSES, not_classes, runs, untagging
from .label_raster import LabelRaster

MOST_PIXELS = 1 << 28  # Up to this many are all read, which takes some seconds.
_SAMPLED_PIXELS = 1 << 26
_CHUNK = 1 << 20
# Labelled ground is known in cells of a scene's pixels. A large scene has larger cells.
_CELL, _MOST_CELLS = 32, 256


def cell_side(width: int, height: int, scale: float = 1) -> int:
    """``scale`` is the side of a scene's pixel in the pixels that the cells are made of."""
    return max(round(_CELL * scale), math.ceil(math.sqrt(width * height) / _MOST_CELLS), 1)


def cell_area(cells: np.ndarray, side: int, col: int = 0, row: int = 0) -> shapely.Geometry:
    """The outline of the marked cells, which begin at that column and row."""
    return polygonal(apply_affine(mask_outline(cells), (side, 0, col, 0, side, row)))


@dataclass
class RasterSurvey:
    """What the label rasters hold on the scenes."""

    is_whole: bool  # Otherwise it is from a sample.
    counts: dict[str, Counter] = field(default_factory=lambda: defaultdict(Counter))  # By file.
    ground: list[shapely.Geometry] = field(default_factory=list)  # In each scene's pixels.
    hides_zeros: str = ''  # A file whose nodata is 0, and that has some.

    @classmethod
    def of(
        cls,
        scenes: Sequence[Scene],
        rasters: Sequence[Sequence[LabelRaster]],
        areas: Sequence[shapely.Geometry] | None = None,
        ignored: Sequence[int] = (),
    ) -> 'RasterSurvey':
        """Reads within ``areas``. Ground with one of the ``ignored`` values has no label."""
        areas = areas or [whole(scene.grid) for scene in scenes]
        windows = [
            [_window(moved(area, scene.grid, raster.grid)) for raster in own]
            for scene, own, area in zip(scenes, rasters, areas, strict=True)
        ]
        pixels = sum(width * height for own in windows for *_, width, height in own)
        survey = cls(pixels <= MOST_PIXELS)
        picks = _picks(1 if survey.is_whole else _SAMPLED_PIXELS / pixels)
        for scene, own, own_windows in zip(scenes, rasters, windows, strict=True):
            pairs = zip(own, own_windows, strict=True)
            parts = [survey.read(scene, *pair, picks, ignored) for pair in pairs]
            survey.ground.append(polygonal(shapely.union_all(parts)) if parts else NOWHERE)
        if len(survey.values) == 1 and survey.hides_zeros:
            raise ValueError(
                f'{survey.hides_zeros} has only the class {survey.values[0]:g}, since its 0 is '
                f'tagged as nodata and so is ignored. If 0 is the background, '
                f'{untagging(survey.hides_zeros)}'
            )
        return survey

    @property
    def values(self) -> list[float]:
        return sorted({value for counts in self.counts.values() for value in counts})

    def read(
        self,
        scene: Scene,
        raster: LabelRaster,
        window: Window,
        picks: Iterator[bool],
        ignored: Sequence[int],
    ) -> shapely.Geometry:
        """Returns the labelled ground, to within a cell. From a sample, the raster's extent."""
        col, row, width, height = window
        extent = moved(shapely.box(col, row, col + width, row + height), raster.grid, scene.grid)
        if not width * height or extent.is_empty:
            return NOWHERE
        side = cell_side(width, height, math.sqrt(width * height / extent.area))
        cells = np.zeros((-(-height // side), -(-width // side)), bool)
        reader = SceneReader(raster.file)
        for chunk in (chunk for chunk in _chunks(raster, window) if next(picks)):
            values, valid = raster.read(reader, chunk)
            self._count(raster, values if (is_full := valid.all()) else values[valid])
            if not is_full and raster.nodata == 0:
                self.hides_zeros = raster.name
            if len(ignored):
                valid &= ~np.isin(values, ignored)
            _mark(cells, valid, side, chunk[0] - col, chunk[1] - row)
        if not self.is_whole or cells.all():
            return extent
        return polygonal(moved(cell_area(cells, side, col, row), raster.grid, scene.grid) & extent)

    def _count(self, raster: LabelRaster, values: np.ndarray) -> None:
        distinct, places, lengths = runs(values)
        if len(fractions := distinct[distinct != distinct.round()]):
            raise ValueError(not_classes(raster.name, f'the value {fractions[0]:g}'))
        counts, found = self.counts[raster.name], np.bincount(places, lengths).astype(np.int64)
        counts.update(dict(zip(distinct.tolist(), found.tolist(), strict=True)))
        if len(counts) > MAX_CLASSES:
            raise ValueError(not_classes(raster.name, f'over {MAX_CLASSES} different values'))


def _picks(share: float) -> Iterator[bool]:
    """Picks that share of the chunks, from the first on, at steps that follow no row or column."""
    place = 0.0
    while True:
        yield place < share
        place = (place + (math.sqrt(5) - 1) / 2) % 1


def _window(area: shapely.Geometry) -> Window:
    if area.is_empty:
        return 0, 0, 0, 0
    left, top = map(math.floor, area.bounds[:2])
    right, bottom = map(math.ceil, area.bounds[2:])
    return left, top, right - left, bottom - top


def _chunks(raster: LabelRaster, window: Window) -> Iterator[Window]:
    """Parts of the window that share no block of the file, from the top down."""
    (col, row, width, height), (across, down) = window, raster.file.block
    across *= max(1, _CHUNK // (across * down))
    for top in range(row - row % down, row + height, down):
        for left in range(col - col % across, col + width, across):
            x, y = max(left, col), max(top, row)
            yield x, y, min(left + across, col + width) - x, min(top + down, row + height) - y


def _mark(cells: np.ndarray, valid: np.ndarray, side: int, col: int, row: int) -> None:
    """Marks the cells that have a valid pixel. ``valid`` begins at that column and row."""
    for axis, start in enumerate((row, col)):
        borders = np.arange(-(start % side), valid.shape[axis], side).clip(0)
        valid = np.logical_or.reduceat(valid, borders, axis)
    cells[row // side :, col // side :][: len(valid), : valid.shape[1]] |= valid
