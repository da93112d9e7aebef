"""Chooses tiles, a split and a schedule that suit the classes of a land cover."""

import math
from dataclasses import dataclass
from itertools import islice

import numpy as np
import shapely

from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.scene import Scene
from mmext.geo.mask_source import MaskSource
from mmext.geo.stitching.blending import NO_CLASS
from mmext.geo.tiling.split import Ground, GroundSplit
from mmext.geo.tiling.windows import meeting

from .plan import TRIALS, Division, splits

_CELLS, _CELL_SIDES = 1500, (16, 256)  # Classes are counted in at most twice as many squares.
_TILE_SIZES = (256, 128, 64)
_LEAST_TILES = 16  # With fewer, the tiles are made smaller.


@dataclass
class CoverSample:
    """The pixels of each class, in a sample of squares of the ground that has labels."""

    source: MaskSource
    scenes: list[Scene]
    cells: np.ndarray  # For each: the number of its scene, and its window.
    counts: np.ndarray
    scale: float  # The squares that each stands for.

    @classmethod
    def take(cls, source: MaskSource, scenes: list[Scene], classes: int) -> 'CoverSample':
        side = int(np.clip(math.sqrt(shapely.area(source.ground).sum() / _CELLS), *_CELL_SIDES))
        parts = []
        for number, (scene, ground) in enumerate(zip(scenes, source.ground, strict=True)):
            size = np.array([scene.grid.width, scene.grid.height])
            starts = np.mgrid[: size[0] : side, : size[1] : side].reshape(2, -1).T
            windows = np.hstack([starts, np.minimum(side, size - starts)])
            parts.append(np.insert(windows[meeting(windows, ground)], 0, number, axis=1))
        cells = np.vstack(parts)
        chosen = cells[np.sort(np.random.RandomState(0).permutation(len(cells))[: 2 * _CELLS])]
        masks = (source.masks.read(SceneReader(scenes[n]), tuple(w)) for n, *w in chosen.tolist())
        counts = np.array(
            [np.bincount(mask.ravel(), minlength=NO_CLASS)[:classes] for mask in masks]
        )
        return cls(source, scenes, chosen, counts, len(cells) / len(chosen))

    @property
    def pixels(self) -> np.ndarray:
        return self.counts.sum(axis=0) * self.scale

    @property
    def tile_size(self) -> int:
        fitting = (size for size in _TILE_SIZES if self.pixels.sum() >= _LEAST_TILES * size**2)
        return next(fitting, _TILE_SIZES[-1])

    def beside(self, val: 'CoverSample') -> Division:
        return Division(None, self.pixels, val.pixels, np.empty(0))

    def division(self, earlier: GroundSplit | None) -> Division:
        """Tries several splits: a rare class may lie all in one part."""
        ground, trials = Ground(self.scenes, self.source.ground), []
        centres = self.cells[:, 1:3] + self.cells[:, 3:] / 2
        for split in islice(splits(ground, self.scenes, earlier), TRIALS):
            areas = (np.array(part, object)[self.cells[:, 0]] for part in ground.parts(split))
            train, val = (
                self.counts[shapely.intersects_xy(a, *centres.T)].sum(axis=0) for a in areas
            )
            trials.append(trial := Division(split, train, val, np.empty(0)))
            if trial.is_even and not len(trial.untrained) and not len(unscored(trial)):
                break
        best = min(trials, key=lambda t: (len(t.untrained), len(unscored(t)), t.imbalance))
        if best.imbalance == math.inf:
            raise ValueError(
                'the labels lie in too few places to be divided between training and validation: '
                'label more ground'
            )
        return best


def unscored(division: Division) -> np.ndarray:
    return np.flatnonzero((division.train > 0) & (division.val == 0))
