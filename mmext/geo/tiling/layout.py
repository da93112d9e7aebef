"""Decides where a dataset's tiles lie: inside its ``aoi``, and in its part of a ``split``."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely

from mmext.geo.io.geometry import moved, neighbours, whole
from mmext.geo.io.scene import Scene, fingerprint
from mmext.geo.io.surface import Surface
from mmext.geo.labels.aoi import within
from mmext.geo.labels.label_source import Objects

from .jitter import SceneLayout
from .split import Ground, GroundSplit
from .windows import Tiling, as_boxes, by_region, clear_of, meeting

SceneArea = tuple[Scene, shapely.Geometry]  # The area is in the scene's pixels.
_SLIVER = 0.02  # In pixels. An overlap thinner than twice this is a rounding error.
_MOST_UNUSED = 0.05


class Layout:
    """The ground is divided file by file, so joining files moves none of it.

    Args:
        surveyed: An area for each of ``scenes``, in its pixels.
        ground: One to reuse.
        surfaces: What the tiles are cut from. By default each scene is on its own.
    """

    def __init__(
        self,
        scenes: list[Scene],
        surveyed: list[shapely.Geometry] | None,
        split: GroundSplit | None,
        ground: Ground | None = None,
        surfaces: Sequence[Surface] | None = None,
    ) -> None:
        self._surfaces, self._surveyed = surfaces or Surface.lone(scenes), surveyed
        grids = [scene.grid for scene in scenes]
        self.is_limited = surveyed is not None or split is not None
        self._barred: list[shapely.Geometry] | None = None
        self.division = 0  # The same for the two parts of one division of the same ground.
        self.warnings: list[str] = []
        if split:
            ground = ground or Ground(scenes, surveyed)
            settled = ground.settled(split)
            parts = ground.parts(settled)
            usable = parts.train if split.part == 'train' else parts.val
            self._barred = list(shapely.difference(list(map(whole, grids)), usable))
            areas = zip(grids, shapely.to_wkb(parts.val), strict=True)
            self.division = fingerprint(sorted(map(repr, areas)))
            self.warnings = _split_warnings(ground, split, settled)

    def plot(
        self, number: int, objects: Objects, size: int, overlap: int, min_visible: float, cut: bool
    ) -> SceneLayout:
        """With ``cut``, objects are cut at the edge of the surveyed area, like the pixels."""
        surface = self._surfaces[number]
        scene, grid = surface.scene, surface.scene.grid
        tiling = Tiling.of(grid, size, overlap)
        windows = tiling.windows(tiling.on(scene))
        surveyed = surface.united(self._surveyed) if self._surveyed else None
        barred = surface.united(self._barred) if self._barred else None
        if surveyed is not None:
            windows = windows[meeting(windows, surveyed)]
            objects = within(objects, surveyed, min_visible, cut)
        if barred is not None:
            if scene.pieces:
                windows = _clear_on_surface(windows, scene, barred, size, overlap)
            else:
                windows = clear_of(windows, grid, barred)
            windows = windows if surveyed is None else windows[meeting(windows, surveyed)]
        return SceneLayout(grid, objects, windows, surveyed, barred)


def _clear_on_surface(
    windows: np.ndarray, scene: Scene, barred: shapely.Geometry, size: int, overlap: int
) -> np.ndarray:
    """Like ``clear_of``. Ground that is then left out gets the tiles that its file alone has.

    A file that is much smaller than a tile would otherwise be lost between barred neighbours.
    """
    grid, frames = scene.grid, scene.pieces.frames
    regions = by_region(windows, barred)
    windows = np.vstack([clear_of(windows[rows], grid, near) for rows, near in regions])
    files = np.hstack([frames[:, :2], frames[:, 2:] - frames[:, :2]])
    on_files = shapely.STRtree(as_boxes(files)).query(as_boxes(windows))[0]
    found = [windows[np.unique(on_files)]]
    tiles = shapely.STRtree(as_boxes(found[0]))
    for rows, near in by_region(files, barred):
        shapely.prepare(near)
        for file in files[rows][~shapely.covers(near, as_boxes(files[rows]))]:
            (box,) = as_boxes(file[None])
            lacking = box - shapely.union_all(tiles.geometries[tiles.query(box)])
            if not (lacking := (lacking - near).buffer(-1)).is_empty:
                own = Tiling.of(
                    replace(grid, width=file[2], height=file[3]), size, overlap
                ).windows()
                own[:, :2] += file[:2]
                own = clear_of(own, grid, near)
                found.append(own[meeting(own, lacking)])
    windows = np.unique(np.vstack(found), axis=0)
    return windows[np.lexsort(windows[:, :2].T)]


def _split_warnings(ground: Ground, split: GroundSplit, settled: GroundSplit) -> list[str]:
    if settled != split:
        options = ', '.join(f'{name}={value!r}' for name, value in settled.options.items())
        return [
            'The scenes are too few or overlap too much for this split, so it is made with '
            f'{options}. Write those into both splits before you add scenes, and no ground will '
            'move between them.'
        ]
    unused = 0 if isinstance(split.cell, float) else 1 - ground.shares(split).sum()
    if unused > _MOST_UNUSED and ground.cells():
        return [
            f'{unused:.0%} of the ground is in neither part of the split, since scenes that '
            'overlap there divide it in two ways. For a new model, give the splits '
            f'cell={ground.cells()[0]:g}.'
        ]
    return []


def shared_ground(
    first: Sequence[SceneArea], second: Sequence[SceneArea]
) -> tuple[Scene, Scene] | None:
    """A scene from each list such that their areas overlap, if there is such a pair."""
    near = neighbours([scene.grid for scene, _ in (*first, *second)])
    for (scene, area), others in zip(first, near, strict=False):
        for other, other_area in (second[n - len(first)] for n in others if n >= len(first)):
            if not (moved(area, scene.grid, other.grid) & other_area).buffer(-_SLIVER).is_empty:
                return scene, other
    return None
