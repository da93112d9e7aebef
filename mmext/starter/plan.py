"""Chooses tiles, a split, caps and a schedule that suit the objects."""

import math
from dataclasses import dataclass

import numpy as np
import shapely

from mmext.raster.layout import Layout
from mmext.raster.scenes.scene import Scene
from mmext.raster.tiles.split import GroundSplit
from mmext.raster.tiles.surroundings import Plot

from .dividing import Division, best_division, by_class, per_tile
from .targets import Targets

EMPTY_RATIO = 0.2
_TILE_SIZES = (128, 192, 256, 384, 512, 768, 1024)
_OBJECTS_A_SIDE = 4  # A tile is at least this many large objects wide.
# Epochs are chosen so that training sees about this many pixels.
_PIXELS, _EPOCHS = 300_000_000, (12, 100)


@dataclass
class Plan:
    train_tile: int  # Small ones can move about even in small scenes.
    tile_size: int  # For validation and for predicting, where large ones waste less on overlap.
    sizes: tuple[float, float, float]  # Of a small, a usual and a large object.
    counts: np.ndarray  # The objects of each class on surveyed ground.
    per_tile: np.ndarray  # The objects of each tile, before any is left out.
    division: Division
    tile_pixels: float  # Of a usual training tile, which a small scene does not fill.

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
        tile_size, classes = min(2 * train_tile, _TILE_SIZES[-1]), len(targets.classes)

        def plots(split: GroundSplit | None) -> list[Plot]:
            layout = Layout(scenes, surveyed, split)
            size = train_tile if split and split.part == 'train' else tile_size
            return [layout.plot(n, own, size, 0, 0, False) for n, own in enumerate(targets.objects)]

        everywhere = plots(None)
        sides = np.minimum([(scene.grid.width, scene.grid.height) for scene in scenes], train_tile)
        plan = cls(
            train_tile,
            tile_size,
            (small, usual, large),
            by_class(everywhere, classes),
            per_tile(everywhere),
            best_division(plots, classes),
            float(np.median(sides.prod(axis=1))),
        )
        if plan.division.miss == math.inf:
            remedy = 'label more ground'
            if surveyed is None and plan.empty_share:
                remedy = (
                    f'{plan.empty_share:.0%} of the tiles have no label. If only part of the ground '
                    f'was surveyed, outline that part and give it as --aoi; if not, {remedy}'
                )
            raise ValueError(
                f'the labels lie in too few places to be divided between training and validation: {remedy}'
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
        return 8 if self.train_tile < 256 else 4

    @property
    def _tiles(self) -> int:
        objects = self.division.per_tile
        return min(len(objects), int(np.count_nonzero(objects) / (1 - EMPTY_RATIO)))

    @property
    def steps(self) -> int:
        """In an epoch."""
        return math.ceil(self._tiles / self.batch_size)

    @property
    def epochs(self) -> int:
        return int(np.clip(round(_PIXELS / (self._tiles * self.tile_pixels)), *_EPOCHS))

    @property
    def max_per_img(self) -> int:
        """With room for a more crowded tile elsewhere, and for weak detections."""
        return max(300, 100 * math.ceil(3 * self.crowd / 100))

    @property
    def nms_pre(self) -> int:
        """An object has several candidates before NMS."""
        return 5 * self.max_per_img
