"""Chooses the split's seed and cells. Objects gather in places, so some seeds starve a part or a class."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from mmext.geo.io.scene import Scene
from mmext.geo.targets.boxes import centres
from mmext.geo.tiling.jitter import SceneLayout
from mmext.geo.tiling.split import BY_SCENE, Ground, GroundSplit
from mmext.geo.tiling.windows import pairs_meeting

VAL = 0.2
_SEEDS, _TRIALS = 20, 15
_TOLERANCE = math.log(1.5)


class Division(NamedTuple):
    split: GroundSplit  # Of its part 'train'.
    train: np.ndarray  # The objects of each class.
    val: np.ndarray
    per_tile: np.ndarray  # The objects of each training tile.

    @property
    def miss(self) -> float:
        """How far validation's share of the objects is from ``VAL``."""
        train, val = self.train.sum(), self.val.sum()
        return abs(math.log(val / (train + val) / VAL)) if train and val else math.inf

    @property
    def is_even(self) -> bool:
        return self.miss < _TOLERANCE

    @property
    def untrained(self) -> np.ndarray:
        return np.flatnonzero((self.train == 0) & (self.val > 0))


def splits(
    ground: Ground, scenes: list[Scene], earlier: GroundSplit | None
) -> Iterator[GroundSplit]:
    """Those worth trying. Each keeps its ground, whatever scenes are added later.

    Args:
        earlier: That of the config which the new one replaces. If it can be used, no other is tried.
    """
    if earlier and ground.is_usable(earlier := ground.settled(earlier)):
        yield _pinned(earlier)
        return
    seeds = [GroundSplit('train', VAL, seed, BY_SCENE) for seed in range(_SEEDS)]
    if not any(map(ground.is_cut, scenes)):  # Small scenes are best kept whole.
        yield from filter(ground.is_good, seeds)
    for cell in ground.cells():
        yield from filter(ground.is_good, (split._replace(cell=cell) for split in seeds))
    yield _pinned(ground.settled(GroundSplit('train', VAL)))


def _pinned(split: GroundSplit) -> GroundSplit:
    return split._replace(cell=split.cell or BY_SCENE)


def best_division(
    plots: Callable[[GroundSplit], list[SceneLayout]],
    candidates: Iterable[GroundSplit],
    classes: int,
) -> Division:
    trials = []
    for split in islice(candidates, _TRIALS):
        train, val = (plots(split._replace(part=part)) for part in ('train', 'val'))
        trial = Division(split, by_class(train, classes), by_class(val, classes), per_tile(train))
        trials.append(trial)
        if trial.is_even and not len(trial.untrained):
            break
    return min(trials, key=lambda one: (one.miss == math.inf, len(one.untrained), one.miss))


def _counted(plot: SceneLayout) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a tile and an object whose centre it has. One on a border goes to one side."""
    tiles, rows = pairs_meeting(plot.windows, np.tile(centres(plot.objects.boxes) + 1e-5, 2))
    counts = ~plot.objects.crowd[rows]
    return tiles[counts], rows[counts]


def per_tile(plots: list[SceneLayout]) -> np.ndarray:
    return np.concatenate([np.bincount(_counted(p)[0], minlength=len(p.windows)) for p in plots])


def by_class(plots: list[SceneLayout], classes: int) -> np.ndarray:
    labels = [plot.objects.labels[np.unique(_counted(plot)[1])] for plot in plots]
    return np.bincount(np.concatenate(labels), minlength=classes)
