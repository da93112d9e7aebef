"""Chooses tiles, a split, caps and a schedule that suit the objects."""

import math
from dataclasses import dataclass

import numpy as np
import shapely

from mmext.raster.detections.boxes import centres
from mmext.raster.layout import Layout
from mmext.raster.scenes.scene import Scene
from mmext.raster.tiles.split import GroundSplit
from mmext.raster.tiles.surroundings import Plot
from mmext.raster.tiles.windows import pairs_meeting

from .targets import Targets

VAL, EMPTY_RATIO = 0.2, 0.2
_SEEDS = 10
_TILE_SIZES = (128, 192, 256, 384, 512, 768, 1024)
_OBJECTS_A_SIDE = 4  # A tile is at least this many large objects wide.
# Epochs are chosen so that training sees about this many pixels.
_PIXELS, _EPOCHS = 240_000_000, (12, 100)


@dataclass
class Plan:
    train_tile: int  # Small ones can move about even in small scenes.
    batch_size: int
    tile_size: int  # For validation and for predicting, where large ones waste less on overlap.
    overlap: int
    seed: int
    epochs: int
    steps: int  # In an epoch.
    crowd: int  # The most objects in a tile.
    sizes: tuple[float, float, float]  # Of a small, a usual and a large object.
    objects: tuple[int, int]  # For training and for validation.
    empty_share: float  # Of the tiles, before any is left out.

    @classmethod
    def make(
        cls,
        scenes: list[Scene],
        targets: Targets,
        surveyed: list[shapely.Geometry] | None,
        least_tile: int,
    ) -> 'Plan':
        small, usual, large = np.percentile(targets.sizes, (5, 50, 95)).tolist()
        wanted = max(least_tile, _OBJECTS_A_SIDE * large)
        train_tile = next((size for size in _TILE_SIZES if size >= wanted), _TILE_SIZES[-1])
        tile_size, batch_size = min(2 * train_tile, _TILE_SIZES[-1]), 8 if train_tile < 256 else 4
        overlap = min(tile_size // 2, 16 * math.ceil(1.5 * large / 16))

        def plots(split: GroundSplit | None, size: int) -> list[Plot]:
            layout = Layout(scenes, surveyed, split)
            return [
                layout.plot(n, own, size, 0, 0, cut=False) for n, own in enumerate(targets.objects)
            ]

        everywhere = _per_tile(plots(None, tile_size))
        # Objects gather in places, so some seeds leave validation with hardly any.
        trials = []
        for seed in range(_SEEDS):
            train, val = (
                plots(GroundSplit(part, VAL, seed), size)
                for part, size in (('train', train_tile), ('val', tile_size))
            )
            counts = _objects_in(train), _objects_in(val)
            miss = abs(math.log(counts[1] / sum(counts) / VAL)) if min(counts) else math.inf
            trials.append((miss, seed, counts, _per_tile(train)))
            if miss < math.log(1.5):
                break
        miss, seed, counts, per_tile = min(trials, key=lambda trial: trial[:2])
        if miss == math.inf:
            remedy = 'label more ground'
            if surveyed is None and (empty := (everywhere == 0).mean()):
                remedy = (
                    f'{empty:.0%} of the tiles have no label. If only part of the ground was '
                    f'surveyed, outline that part and give it as --aoi; if not, {remedy}'
                )
            raise ValueError(
                'the labels lie in too small a spot to be divided between training and validation: '
                + remedy
            )
        filled = int((per_tile > 0).sum())
        tiles = min(len(per_tile), int(filled / (1 - EMPTY_RATIO)))
        side = [
            np.median([min(train_tile, getattr(s.grid, n)) for s in scenes])
            for n in ('width', 'height')
        ]
        epochs = int(np.clip(round(_PIXELS / (tiles * math.prod(side))), *_EPOCHS))
        return cls(
            train_tile,
            batch_size,
            tile_size,
            overlap,
            seed,
            epochs,
            math.ceil(tiles / batch_size),
            int(everywhere.max()),
            (small, usual, large),
            counts,
            float((everywhere == 0).mean()),
        )

    @property
    def max_per_img(self) -> int:
        """With room for a more crowded tile elsewhere, and for weak detections."""
        return max(300, 100 * math.ceil(3 * self.crowd / 100))

    @property
    def nms_pre(self) -> int:
        """An object has several candidates before NMS."""
        return 5 * self.max_per_img


def _counted(plot: Plot) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a tile and an object whose centre it has."""
    boxes = plot.objects.boxes[~plot.objects.crowd]
    return pairs_meeting(plot.windows, np.tile(centres(boxes), 2))


def _per_tile(plots: list[Plot]) -> np.ndarray:
    return np.concatenate([np.bincount(_counted(p)[0], minlength=len(p.windows)) for p in plots])


def _objects_in(plots: list[Plot]) -> int:
    return sum(len(np.unique(_counted(plot)[1])) for plot in plots)
