"""Chooses tiles, a split, caps and a schedule that suit the objects."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import shapely

from mmext.evaluation.whole_scenes import same_labels
from mmext.geo.io.geometry import whole
from mmext.geo.io.scene import Scene
from mmext.geo.labels.label_source import Objects
from mmext.geo.stitching.merge import on_ground
from mmext.geo.stitching.mosaics import find_surfaces, mosaics
from mmext.geo.stitching.seams import Borders, Sightings
from mmext.geo.surface_labels import surface_objects
from mmext.geo.targets.boxes import centres, iou, touching
from mmext.geo.targets.rotation import rectangles
from mmext.geo.targets.shapes import shape_iou
from mmext.geo.tiling.jitter import SceneLayout
from mmext.geo.tiling.layout import Layout
from mmext.geo.tiling.split import BY_SCENE, Ground, GroundSplit
from mmext.geo.tiling.windows import pairs_meeting

from .label_stats import Targets

VAL = 0.2
_SEEDS, TRIALS = 20, 15
_TOLERANCE = math.log(1.5)
EMPTY_RATIO = 0.2
_TILE_SIZES = (128, 192, 256, 384, 512, 768, 1024)
_OBJECTS_A_SIDE = 4  # A tile is at least this many large objects wide.
_REGIONS_A_SIDE = 1.5
# Epochs are chosen so that training sees about this many pixels.
_PIXELS, _EPOCHS = 300_000_000, (12, 100)
_KEPT_BY_NMS, _NMS_MARGIN = 99.5, 0.05  # The percentile of objects to keep, and a margin of IoU.
_DUPLICATE_IOU = 0.9  # Labels with this IoU are one object, labelled twice.


class Division(NamedTuple):
    split: GroundSplit | None  # With part='train'. None beside the user's own validation set.
    train: np.ndarray  # The objects of each class.
    val: np.ndarray
    per_tile: np.ndarray  # The objects of each training tile.

    @property
    def imbalance(self) -> float:
        """How far validation's share of the objects is from ``VAL``."""
        train, val = self.train.sum(), self.val.sum()
        return abs(math.log(val / (train + val) / VAL)) if train and val else math.inf

    @property
    def is_even(self) -> bool:
        return self.imbalance < _TOLERANCE

    @property
    def untrained(self) -> np.ndarray:
        return np.flatnonzero((self.train == 0) & (self.val > 0))


def splits(
    ground: Ground, scenes: list[Scene], earlier: GroundSplit | None
) -> Iterator[GroundSplit]:
    """The splits that are worth trying. Each keeps its ground, whatever scenes are added later.

    Args:
        earlier: The split of the config that is being replaced. If usable, no other is tried.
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


def epochs_for(pixels: float) -> int:
    """``pixels`` are those of an epoch."""
    return int(np.clip(round(_PIXELS / pixels), *_EPOCHS))


def _tile_for(side: float) -> int:
    return next((size for size in _TILE_SIZES if size >= side), _TILE_SIZES[-1])


def _pinned(split: GroundSplit) -> GroundSplit:
    return split._replace(cell=split.cell or BY_SCENE)


def best_division(
    layouts: Callable[[GroundSplit], list[SceneLayout]],
    candidates: Iterable[GroundSplit],
    classes: int,
) -> Division:
    """Tries several splits: objects cluster, so some seeds starve a part or a class."""
    trials = []
    for split in islice(candidates, TRIALS):
        train, val = (layouts(split._replace(part=part)) for part in ('train', 'val'))
        trial = Division(split, by_class(train, classes), by_class(val, classes), per_tile(train))
        trials.append(trial)
        if trial.is_even and not len(trial.untrained):
            break
    return min(trials, key=lambda t: (t.imbalance == math.inf, len(t.untrained), t.imbalance))


def _counted(layout: SceneLayout) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a tile and an object whose centre it has. A centre on a border counts once."""
    tiles, rows = pairs_meeting(layout.windows, np.tile(centres(layout.objects.boxes) + 1e-5, 2))
    counts = ~layout.objects.crowd[rows]
    return tiles[counts], rows[counts]


def per_tile(layouts: list[SceneLayout]) -> np.ndarray:
    return np.concatenate([np.bincount(_counted(p)[0], minlength=len(p.windows)) for p in layouts])


def by_class(layouts: list[SceneLayout], classes: int) -> np.ndarray:
    labels = [layout.objects.labels[np.unique(_counted(layout)[1])] for layout in layouts]
    return np.bincount(np.concatenate(labels), minlength=classes)


@dataclass
class TrainingPlan:
    train_tile: int  # Small tiles can shift at random even in small scenes.
    tile_size: int  # For validation and predicting, where large tiles waste less on overlap.
    sizes: tuple[float, float, float]  # Of a small, a usual and a large object.
    counts: np.ndarray  # The objects of each class on surveyed ground.
    per_tile: np.ndarray  # The objects of each tile, before any is left out.
    division: Division
    tile_pixels: float  # Of a usual training tile, which a small scene or a split may cut down.
    nms: float  # The least IoU at which NMS keeps neighbours.
    rotated_nms: float
    by_regions: bool  # For a model that learns from a sample of regions, and not from all pixels.
    for_points: bool  # For mmext's own model of boxes, where every label is a point.

    @classmethod
    def make(
        cls,
        scenes: list[Scene],
        targets: Targets,
        surveyed: list[shapely.Geometry] | None,
        least_tile: int,
        earlier: GroundSplit | None = None,
        by_regions: bool = False,
        for_points: bool = False,
        is_rotated: bool = False,
        val: np.ndarray | None = None,
    ) -> 'TrainingPlan':
        """``val`` has the objects of each class in the user's own validation set, if there is one."""
        surfaces = find_surfaces(scenes, lambda scene: scene.path in targets.labelled)
        joined = [
            surface_objects(s, [targets.objects[n] for n in s.members], 0)[0] for s in surfaces
        ]
        targets, tiled = replace(targets, objects=joined), [surface.scene for surface in surfaces]
        small, usual, large = np.percentile(targets.sizes, (5, 50, 95)).tolist()
        wanted = max(least_tile, _OBJECTS_A_SIDE * large)
        train_tile = _tile_for(wanted)
        tile_size, classes = min(2 * train_tile, _TILE_SIZES[-1]), len(targets.classes)
        if by_regions:  # It needs many steps, and a step of small tiles costs little.
            train_tile, tile_size = _tile_for(_REGIONS_A_SIDE * large), max(train_tile, 256)

        ground = Ground(scenes, surveyed)

        def layouts(
            split: GroundSplit | None, objects: list[Objects], trains: bool = False
        ) -> list[SceneLayout]:
            tiling = Layout(scenes, surveyed, split, ground, surfaces)
            size = train_tile if trains else tile_size
            return [tiling.plot(n, part, size, 0, 0, False) for n, part in enumerate(objects)]

        once = _each_once(tiled, targets.objects)
        counts = by_class(layouts(None, once), classes)
        if val is None:
            candidates = splits(ground, scenes, earlier)
            division = best_division(
                lambda s: layouts(s, once, s.part == 'train'), candidates, classes
            )
        else:
            division = Division(None, counts, val, np.empty(0))
        trained = layouts(division.split, targets.objects, True)
        division = division._replace(per_tile=per_tile(trained))
        sides = np.vstack([layout.windows[:, 2:] for layout in trained])
        plan = cls(
            train_tile,
            tile_size,
            (small, usual, large),
            counts,
            per_tile(layouts(None, targets.objects)),
            division,
            float(np.median(sides.prod(axis=1))) if len(sides) else 0,
            _least_nms(targets.objects, False),
            _least_nms(targets.objects, True) if is_rotated else 0,
            by_regions,
            for_points,
        )
        if plan.division.imbalance == math.inf:
            remedy = 'label more ground'
            if surveyed is None and plan.empty_share:
                remedy = (
                    f'{plan.empty_share:.0%} of the tiles have no label. If only part of the '
                    f'ground was surveyed, outline that part and give it as --aoi; if not, {remedy}'
                )
            raise ValueError(
                f'the labels lie in too few places to be divided between training and validation: '
                f'{remedy}'
            )
        return plan

    @property
    def empty_share(self) -> float:
        return float((self.per_tile == 0).mean())

    @property
    def crowd(self) -> int:
        """The most objects in a tile."""
        return int(self.per_tile.max())

    @property
    def overlap(self) -> int:
        return min(self.tile_size // 2, 16 * math.ceil(1.5 * self.sizes[2] / 16))

    @property
    def batch_size(self) -> int:
        if self.for_points:  # More and smaller steps learn them better.
            return 4
        return (8 if self.train_tile < 256 else 4) // (2 if self.by_regions else 1)

    @property
    def _tiles(self) -> int:
        objects = self.division.per_tile
        return min(len(objects), int(np.count_nonzero(objects) / (1 - EMPTY_RATIO)))

    @property
    def steps(self) -> int:
        """The steps of an epoch."""
        return math.ceil(self._tiles / self.batch_size)

    @property
    def epochs(self) -> int:
        return epochs_for(self._tiles * self.tile_pixels)

    @property
    def max_per_img(self) -> int:
        """Allows for a more crowded tile elsewhere, and for weak detections."""
        return max(300, 100 * math.ceil(3 * self.crowd / 100))

    @property
    def nms_pre(self) -> int:
        """An object has several candidates before NMS."""
        return 10 * self.max_per_img


def _each_once(scenes: list[Scene], objects: list[Objects]) -> list[Objects]:
    """Where several scenes label one object, keeps the label of the scene that has its centre."""
    borders = Borders([scene.grid for scene in scenes], mosaics(scenes))
    labels = [
        Sightings(o.boxes, o.labels, np.zeros_like(o.crowd) if o.clipped is None else o.clipped)
        for o in objects
    ]
    kept = [np.ones(len(part.labels), bool) for part in objects]

    def is_elsewhere(number: int, row: int) -> bool:
        return not on_ground(centres(objects[number].boxes[[row]]), whole(scenes[number].grid))[0]

    for group in same_labels(borders, labels):
        for number, row in sorted(group, key=lambda one: is_elsewhere(*one))[1:]:
            kept[number][row] = False
    return [part.take(rows) for part, rows in zip(objects, kept, strict=True)]


def _least_nms(objects: list[Objects], is_rotated: bool) -> float:
    """An IoU, with a margin, that all but a few objects stay below with their neighbours."""
    nearest = []
    for part in objects:
        # Points are left out: their boxes are made up, and an overlap is more often a duplicate.
        part = part.take(~part.crowd & shapely.is_geometry(part.outlines))
        one, other = pairs = touching(part.boxes, part.boxes)
        one, other = pairs[:, part.labels[one] == part.labels[other]]
        overlaps = iou(part.boxes[one], part.boxes[other])
        if is_rotated:
            turned = rectangles(part.outlines)
            overlaps = shape_iou(turned[one], turned[other])
        nearest.append(np.zeros(len(part.labels)))
        np.maximum.at(nearest[-1], one, np.where(overlaps < _DUPLICATE_IOU, overlaps, 0))
    worst = np.percentile(np.concatenate([*nearest, [0]]), _KEPT_BY_NMS, method='higher')
    return min(_DUPLICATE_IOU, round(math.ceil((worst + _NMS_MARGIN) * 20) / 20, 2))


def counts_of(targets: Targets, classes: int) -> np.ndarray:
    """The objects of each of the first ``classes``, with no regard to tiles or to other scenes."""
    labels = np.concatenate([part.labels[~part.crowd] for part in targets.objects])
    return np.bincount(labels, minlength=classes)[:classes]
