"""Decides where a dataset's tiles lie: inside its ``aoi``, and in its part of a ``split``."""

from collections.abc import Sequence

import shapely

from mmext.geo.io.geometry import moved, neighbours, whole
from mmext.geo.io.scene import Scene, fingerprint
from mmext.geo.labels.aoi import within
from mmext.geo.labels.label_source import Objects

from .jitter import SceneLayout
from .split import Ground, GroundSplit
from .windows import Tiling, clear_of, meeting

SceneArea = tuple[Scene, shapely.Geometry]  # The area is in the scene's pixels.
_SLIVER = 0.02  # In pixels. An overlap thinner than twice this is a rounding error.
_MOST_UNUSED = 0.05


class Layout:
    """``surveyed`` has an area for each scene, in its pixels. Pass ``ground`` to reuse one."""

    def __init__(
        self,
        scenes: list[Scene],
        surveyed: list[shapely.Geometry] | None,
        split: GroundSplit | None,
        ground: Ground | None = None,
    ) -> None:
        self._grids, self._surveyed = [scene.grid for scene in scenes], surveyed
        self.is_limited = surveyed is not None or split is not None
        self._barred: list[shapely.Geometry] | None = None
        self.division = 0  # The same for the two parts of one division of the same ground.
        self.warnings: list[str] = []
        if split:
            ground = ground or Ground(scenes, surveyed)
            settled = ground.settled(split)
            parts = ground.parts(settled)
            usable = parts.train if split.part == 'train' else parts.val
            self._barred = list(shapely.difference(list(map(whole, self._grids)), usable))
            areas = zip(self._grids, shapely.to_wkb(parts.val), strict=True)
            self.division = fingerprint(sorted(map(repr, areas)))
            self.warnings = _split_warnings(ground, split, settled)

    def plot(
        self, number: int, objects: Objects, size: int, overlap: int, min_visible: float, cut: bool
    ) -> SceneLayout:
        """With ``cut``, objects are cut at the edge of the surveyed area, like the pixels."""
        grid = self._grids[number]
        windows = Tiling.of(grid, size, overlap).windows()
        surveyed = self._surveyed[number] if self._surveyed else None
        barred = self._barred[number] if self._barred else None
        if surveyed is not None:
            windows = windows[meeting(windows, surveyed)]
            objects = within(objects, surveyed, min_visible, cut)
        if barred is not None:
            windows = clear_of(windows, grid, barred)
            windows = windows if surveyed is None else windows[meeting(windows, surveyed)]
        return SceneLayout(grid, objects, windows, surveyed, barred)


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
