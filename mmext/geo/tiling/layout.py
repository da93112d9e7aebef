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
_HAIR = 0.02  # In pixels.
_MOST_UNUSED = 0.05


class Layout:
    """``surveyed`` has an area for each scene, in its pixels. ``ground`` saves making that anew."""

    def __init__(
        self,
        scenes: list[Scene],
        surveyed: list[shapely.Geometry] | None,
        split: GroundSplit | None,
        ground: Ground | None = None,
    ) -> None:
        self._grids, self._surveyed = [scene.grid for scene in scenes], surveyed
        self._barred: list[shapely.Geometry] | None = None
        self.division = 0  # The same for the two parts of one division of the same ground.
        self.doubts: list[str] = []
        if split:
            ground = ground or Ground(scenes, surveyed)
            settled = ground.settled(split)
            parts = ground.parts(settled)
            own = parts.train if split.part == 'train' else parts.val
            self._barred = list(shapely.difference(list(map(whole, self._grids)), own))
            self.division = fingerprint(
                sorted(map(repr, zip(self._grids, shapely.to_wkb(parts.val), strict=True)))
            )
            self.doubts = _doubts(ground, split, settled)

    def plot(
        self, number: int, objects: Objects, size: int, overlap: int, min_visible: float, cut: bool
    ) -> SceneLayout:
        """``cut`` says that objects end at the edge of the surveyed area, as its pixels will."""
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


def _doubts(ground: Ground, split: GroundSplit, settled: GroundSplit) -> list[str]:
    if settled != split:
        options = ', '.join(f'{name}={value!r}' for name, value in settled.options.items())
        return [
            f'The scenes are too few or overlap too much for this split, so it is made with {options}. '
            'Write those into both splits before you add scenes, and no ground will move between them.'
        ]
    unused = 0 if isinstance(split.cell, float) else 1 - ground.shares(split).sum()
    if unused > _MOST_UNUSED and ground.cells():
        return [
            f'{unused:.0%} of the ground is in neither part of the split, since scenes that overlap '
            f'there divide it in two ways. For a new model, give the splits cell={ground.cells()[0]:g}.'
        ]
    return []


def shared_ground(
    first: Sequence[SceneArea], second: Sequence[SceneArea]
) -> tuple[Scene, Scene] | None:
    """A scene of each whose areas have a pixel in common."""
    near = neighbours([scene.grid for scene, _ in (*first, *second)])
    for (scene, area), others in zip(first, near, strict=False):
        for other, theirs in (
            second[number - len(first)] for number in others if number >= len(first)
        ):
            if not (moved(area, scene.grid, other.grid) & theirs).buffer(-_HAIR).is_empty:
                return scene, other
    return None
