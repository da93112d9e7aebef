"""A picture of the detections on their scenes. Scenes that meet make one panel."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import shapely
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from rasterio import Affine
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mmext.adapter.pictures import as_picture, class_key, colour, save, show
from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.geometry import between_grids, moved, whole
from mmext.geo.io.grid import Grid
from mmext.geo.io.resample import resampled
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import file_name
from mmext.geo.stitching.features import Features
from mmext.geo.stitching.seams import Borders

_MOST_PANELS = 9
_LEAST_SIDE, _MOST_SIDE = 900, 3000  # Of the whole picture, in pixels.
_SHIFT = 3  # OpenCV takes coordinates with this many bits after the point.


def draw_map(
    features: Callable[[], Iterator[Features]],
    scenes: Sequence[Scene],
    classes: Sequence[str],
    path: Path,
) -> None:
    groups = _adjoining(scenes)
    group_of = {scene: number for number, group in enumerate(groups) for scene in group}
    counts = Counter(dict.fromkeys(range(len(groups)), 0))
    for batch in features():
        counts[group_of[batch.scene]] += len(batch.shapes)
    chosen = [number for number, _ in counts.most_common(_MOST_PANELS)]
    columns = math.ceil(math.sqrt(len(chosen)))
    panels = {number: _Panel(groups[number], columns) for number in chosen}
    shown: set[int] = set()
    for batch in features():
        if panel := panels.get(group_of[batch.scene]):
            shown.update(batch.labels.tolist())
            panel.draw(batch)

    height, width = np.max([panel.pixels.shape[:2] for panel in panels.values()], axis=0)
    rows = math.ceil(len(chosen) / columns)
    figure = Figure((max(6, columns * (width + 30) / 100), rows * (height + 50) / 100 + 0.7))
    for place, (number, panel) in enumerate(panels.items(), 1):
        first, *others = groups[number]
        name = file_name(first.path).name + f' and {len(others)} more' * bool(others)
        axes = figure.add_subplot(rows, columns, place)
        show(axes, panel.pixels, f'{counts[number]:,} detections in {name}')
    title = f'The {len(chosen)} of {len(groups)} areas that have the most detections'
    save(figure, class_key(classes, shown), path, title * (len(groups) > len(chosen)))


def _adjoining(scenes: Sequence[Scene]) -> list[list[Scene]]:
    borders = Borders([scene.grid for scene in scenes])
    grids, pairs = borders.grids, []
    for number, place in enumerate(borders.place_of):
        frame = whole(grids[place]).buffer(8)
        near = (o for o in borders.near[place] if not moved(frame, grids[place], grids[o]).is_empty)
        pairs += [(number, number), *((number, borders.scenes_in[other][-1]) for other in near)]
    meetings = coo_array((np.ones(len(pairs)), tuple(np.transpose(pairs))))
    count, numbers = connected_components(meetings, directed=False)
    groups: list[list[Scene]] = [[] for _ in range(count)]
    for scene, number in zip(scenes, numbers, strict=True):
        groups[number].append(scene)
    return groups


class _Panel:
    """One area of the picture, in the CRS and orientation of its first scene."""

    def __init__(self, scenes: list[Scene], columns: int) -> None:
        home = scenes[0].grid
        frames = [between_grids(np.array([whole(s.grid)]), s.grid, home)[0] for s in scenes]
        left, top, right, bottom = shapely.total_bounds(frames)
        side = max(right - left, bottom - top)
        scale = side / np.clip(2 * side, max(500, _LEAST_SIDE / columns), _MOST_SIDE / columns)
        width, height = (max(1, round(length / scale)) for length in (right - left, bottom - top))
        transform = home.transform * Affine.translation(left, top) * Affine.scale(scale)
        self._grid = Grid(width, height, transform, home.crs)
        self.pixels = np.full((height, width, 3), 255, np.uint8)
        for scene in scenes:
            with suppress(OSError):  # A scene that is damaged stays white.
                self._paint(scene)

    def _paint(self, scene: Scene) -> None:
        grid = self._grid
        frame = between_grids(np.array([whole(scene.grid)]), scene.grid, grid)
        bounds = shapely.bounds(frame)[0].round().clip(0, (grid.width, grid.height) * 2)
        left, top, right, bottom = bounds.astype(int).tolist()
        if right > left and bottom > top:
            width, height = right - left, bottom - top
            origin = grid.transform * Affine.translation(left, top)
            reader = SceneReader(resampled(scene, Grid(width, height, origin, grid.crs)))
            pixels = reader.read((0, 0, width, height))
            valid = reader.scene.valid(pixels)[..., None]
            shown = as_picture(pixels, SceneReader(scene))
            np.copyto(self.pixels[top:bottom, left:right], shown, where=valid)

    def draw(self, features: Features) -> None:
        shapes = between_grids(features.shapes, features.scene.grid, self._grid)
        for label in np.unique(features.labels).tolist():
            rings = shapely.get_rings(shapely.get_parts(shapes[features.labels == label]))
            lines = [
                np.rint((shapely.get_coordinates(ring) - 0.5) * 2**_SHIFT).astype(np.int32)
                for ring in rings
            ]
            blue_first = [255 * share for share in to_rgb(colour(label))[::-1]]
            cv2.polylines(self.pixels, lines, True, blue_first, 1, cv2.LINE_AA, _SHIFT)
