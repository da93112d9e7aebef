"""Decides where a dataset's tiles lie: inside its ``aoi``, and in its part of a ``split``."""

from collections.abc import Sequence

import numpy as np
import shapely

from .labels.aoi import within
from .labels.source import Objects
from .scenes.grid import Grid
from .scenes.ground import moved, neighbours, whole
from .scenes.names import file_name
from .scenes.scene import Scene, fingerprint
from .tiles.fitting import as_boxes, clear_of, meeting
from .tiles.split import GroundSplit, val_ground
from .tiles.surroundings import Plot
from .tiles.windows import Tiling

Covered = Sequence[tuple[Grid, np.ndarray]]  # Scenes, each with the windows of its tiles.


class Layout:
    """``surveyed`` has an area for each scene, in its pixels."""

    def __init__(
        self,
        scenes: list[Scene],
        surveyed: list[shapely.Geometry] | None,
        split: GroundSplit | None,
    ) -> None:
        self._grids, self._surveyed = [scene.grid for scene in scenes], surveyed
        self._barred: list[shapely.Geometry] | None = None
        # The same for the two parts of one division of the same ground.
        self.division = 0
        if split:
            wholes, names = list(map(whole, self._grids)), [file_name(s.path).name for s in scenes]
            val = val_ground(self._grids, names, surveyed or wholes, split)
            self._barred = val if split.part == 'train' else list(shapely.difference(wholes, val))
            self.division = fingerprint(
                sorted(map(repr, zip(self._grids, shapely.to_wkb(val), strict=True)))
            )

    def plot(
        self, number: int, objects: Objects, size: int, overlap: int, min_visible: float, cut: bool
    ) -> Plot:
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
        return Plot(grid, objects, windows, surveyed, barred)


def shared_ground(first: Covered, second: Covered) -> tuple[int, int] | None:
    """A scene of each whose tiles have a pixel in common."""
    near = neighbours([grid for grid, _ in (*first, *second)])
    for one, (grid, windows) in enumerate(first):
        others = [other - len(first) for other in near[one] if other >= len(first)]
        covered = shapely.union_all(as_boxes(windows)) if others else None
        for other in others:
            target, their_windows = second[other]
            if meeting(their_windows, moved(covered, grid, target)).any():
                return one, other
    return None
