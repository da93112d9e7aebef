"""A picture of a map, with its imagery. Scenes that meet make one panel."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import shapely
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from rasterio import Affine

from mmext.adapter.pictures import as_picture, class_key, colour, save, show
from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.geometry import between_grids, whole
from mmext.geo.io.grid import Grid
from mmext.geo.io.resample import resampled
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import file_name
from mmext.geo.io.surface import pieces_of
from mmext.geo.stitching.blending import NO_CLASS, Slices
from mmext.geo.stitching.features import Features
from mmext.geo.stitching.mosaics import mosaics
from mmext.geo.stitching.sheets import layer_on, meeting_groups
from mmext.geo.writers.geotiff import MapKey

_MOST_PANELS = 9
_LEAST_SIDE, _MOST_SIDE = 900, 3000  # Of the whole picture, in pixels.
_SHIFT = 3  # OpenCV takes coordinates with this many bits after the point.


def draw_objects(
    features: Callable[[], Iterator[Features]],
    scenes: Sequence[Scene],
    classes: Sequence[str],
    path: Path,
) -> None:
    groups = meeting_groups(scenes)
    group_of = {f: g for s, g in zip(scenes, groups, strict=True) for f in pieces_of(s).scenes}
    counts = Counter(dict.fromkeys(groups, 0))
    for batch in features():
        counts[group_of[batch.files[0]]] += len(batch.shapes)
    panels = _panels(scenes, groups, counts)
    shown: set[int] = set()
    for batch in features():
        if panel := panels.get(group_of[batch.files[0]]):
            shown.update(batch.labels.tolist())
            panel.draw(batch)
    views = {
        group: [(panel.pixels, f'{counts[group]:,} detections in {panel.name}')]
        for group, panel in panels.items()
    }
    title = f'The {len(panels)} of {len(counts)} areas that have the most detections'
    _save(
        list(views.values()), class_key(classes, shown), path, title * (len(counts) > len(panels))
    )


def draw_cover(layers: Path, scenes: Sequence[Scene], key: MapKey, path: Path) -> None:
    """``layers`` is the folder of the scenes' maps. Each date has a panel of its own."""
    groups, sizes = meeting_groups(scenes, mosaics(scenes)), Counter[int]()
    for scene, group in zip(scenes, groups, strict=True):
        sizes[group] += scene.decoded_bytes
    palette = np.full((NO_CLASS + 1, 3), 255, np.uint8)
    palette[: len(key.colours)] = np.fliplr(key.colours)
    views, shown = [], set[int]()
    for group, panel in _panels(scenes, groups, sizes, views=2).items():
        classes = np.full(panel.pixels.shape[:2], NO_CLASS, np.uint8)
        for layer in (layer for layer, own in enumerate(groups) if own == group):
            if part := panel.part_for(scenes[layer].grid):
                (grid, place), home = part, scenes[layer].grid
                own = layer_on(layers, layer, home, grid).read((0, 0, grid.width, grid.height))
                np.copyto(classes[place], own[..., 0], where=classes[place] == NO_CLASS)
        shown.update(np.unique(classes).tolist())
        views.append([(panel.pixels, panel.name), (palette[classes], 'Its map')])
    colours = {
        key.names[n]: to_hex(np.divide(key.colours[n], 255)) for n in sorted(shown - {NO_CLASS})
    }
    title = f'The {len(views)} largest of {len(sizes)} areas'
    _save(views, colours, path, title * (len(sizes) > len(views)))


def _panels(
    scenes: Sequence[Scene], groups: list[int], weights: Counter[int], views: int = 1
) -> dict[int, '_Panel']:
    """Those of the heaviest groups. Each will be shown ``views`` times, side by side."""
    chosen = [group for group, _ in weights.most_common(_MOST_PANELS // views)]
    columns = views * math.ceil(math.sqrt(len(chosen)))
    return {
        group: _Panel([s for s, own in zip(scenes, groups, strict=True) if own == group], columns)
        for group in chosen
    }


def _save(
    panels: list[list[tuple[np.ndarray, str]]], key: dict[str, str], path: Path, title: str
) -> None:
    views = [view for panel in panels for view in panel]
    height, width = np.max([pixels.shape[:2] for pixels, _ in views], axis=0)
    columns = len(panels[0]) * math.ceil(math.sqrt(len(panels)))
    rows = math.ceil(len(views) / columns)
    figure = Figure((max(6, columns * (width + 30) / 100), rows * (height + 50) / 100 + 0.7))
    for place, view in enumerate(views, 1):
        show(figure.add_subplot(rows, columns, place), *view)
    save(figure, key, path, title)


class _Panel:
    """One area of the picture, in the CRS and orientation of its first scene."""

    def __init__(self, scenes: list[Scene], columns: int) -> None:
        home, files = scenes[0].grid, [f for scene in scenes for f in pieces_of(scene).scenes]
        frames = [between_grids(np.array([whole(s.grid)]), s.grid, home)[0] for s in files]
        left, top, right, bottom = shapely.total_bounds(frames)
        side = max(right - left, bottom - top)
        scale = side / np.clip(2 * side, max(500, _LEAST_SIDE / columns), _MOST_SIDE / columns)
        width, height = (max(1, round(length / scale)) for length in (right - left, bottom - top))
        transform = home.transform * Affine.translation(left, top) * Affine.scale(scale)
        self._grid = Grid(width, height, transform, home.crs)
        self.pixels = np.full((height, width, 3), 255, np.uint8)
        self.name = file_name(files[0].path).name + f' and {len(files) - 1} more' * (len(files) > 1)
        for reader in map(SceneReader, scenes):
            for file in pieces_of(reader.scene).scenes:
                with suppress(OSError):  # A file that is damaged stays white.
                    self._paint(file, reader)

    def part_for(self, other: Grid) -> tuple[Grid, Slices] | None:
        """The pixels that ``other`` covers: their grid, and their rows and columns."""
        grid = self._grid
        frame = between_grids(np.array([whole(other)]), other, grid)
        bounds = shapely.bounds(frame)[0].round().clip(0, (grid.width, grid.height) * 2)
        left, top, right, bottom = bounds.astype(int).tolist()
        if right == left or bottom == top:
            return None
        origin = grid.transform * Affine.translation(left, top)
        return Grid(right - left, bottom - top, origin, grid.crs), np.s_[top:bottom, left:right]

    def _paint(self, file: Scene, stretched_by: SceneReader) -> None:
        if part := self.part_for(file.grid):
            grid, place = part
            reader = SceneReader(resampled(file, grid))
            pixels = reader.read((0, 0, grid.width, grid.height))
            valid = reader.scene.valid(pixels)[..., None]
            np.copyto(self.pixels[place], as_picture(pixels, stretched_by), where=valid)

    def draw(self, features: Features) -> None:
        shapes = between_grids(features.shapes, features.grid, self._grid)
        for label in np.unique(features.labels).tolist():
            rings = shapely.get_rings(shapely.get_parts(shapes[features.labels == label]))
            lines = [
                np.rint((shapely.get_coordinates(ring) - 0.5) * 2**_SHIFT).astype(np.int32)
                for ring in rings
            ]
            blue_first = [255 * share for share in to_rgb(colour(label))[::-1]]
            cv2.polylines(self.pixels, lines, True, blue_first, 1, cv2.LINE_AA, _SHIFT)
