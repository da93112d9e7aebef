"""Masks in a scene's pixels, each kept only as large as its own box."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
import torch

from mmext.geo.io.geometry import between_grids
from mmext.geo.io.grid import Grid

from .rle import rle_of_polygons, rle_pixels


@dataclass(frozen=True)
class Mask:
    box: tuple[int, int, int, int]
    bits: np.ndarray  # Packed by row.
    area: int

    @classmethod
    def of(cls, pixels: np.ndarray, col: int, row: int) -> 'Mask':
        """``pixels`` begin at that column and row."""
        import cv2

        x, y, width, height = cv2.boundingRect(np.ascontiguousarray(pixels, np.uint8))
        cropped = pixels[y : y + height, x : x + width]
        box = col + x, row + y, col + x + width, row + y + height
        return cls(box, np.packbits(cropped, axis=1), np.count_nonzero(cropped))

    @classmethod
    def of_rings(cls, rings: Sequence[Sequence[float]], col: int, row: int) -> 'Mask':
        """Filled as COCO fills its polygons, which are in a tile at that column and row."""
        corners = [np.reshape(ring, (-1, 2)) for ring in rings]
        low = np.floor(np.vstack(corners).min(axis=0)).astype(int)
        width, height = (np.ceil(np.vstack(corners).max(axis=0)).astype(int) - low + 1).tolist()
        rle = rle_of_polygons([(c - low).ravel().tolist() for c in corners], height, width)
        return cls.of(rle_pixels(rle), *np.add(low, (col, row)).tolist())

    def within(self, box: Sequence[int]) -> np.ndarray:
        """The mask's pixels in ``box``, which must lie within the mask's box."""
        (left, top, *_), (x0, y0, x1, y1) = self.box, box
        return np.unpackbits(self.bits[y0 - top : y1 - top], axis=1)[:, x0 - left : x1 - left]

    def moved(self, source: Grid, target: Grid) -> 'Mask':
        """From the pixels of one scene to those of another."""
        if source == target or not self.area:
            return self
        import cv2

        left, top, right, bottom = self.box
        corners = np.array([(left, top), (right, top), (left, bottom), (right, bottom)], float)
        placed = shapely.get_coordinates(between_grids(shapely.points(corners), source, target))
        low, high = np.floor(placed.min(axis=0) + 1e-3), np.ceil(placed.max(axis=0) - 1e-3)
        # OpenCV counts from the centre of the first pixel.
        before, after = corners[:3] - corners[0] - 0.5, placed[:3] - low - 0.5
        matrix = cv2.getAffineTransform(np.float32(before), np.float32(after))
        size = np.maximum(high - low, 1).astype(int).tolist()
        pixels = cv2.warpAffine(self.within(self.box), matrix, size, flags=cv2.INTER_NEAREST)
        return Mask.of(pixels, *low.astype(int).tolist())

    def shared_area(self, other: 'Mask') -> int:
        x0, y0 = max(self.box[0], other.box[0]), max(self.box[1], other.box[1])
        x1, y1 = min(self.box[2], other.box[2]), min(self.box[3], other.box[3])
        if x1 <= x0 or y1 <= y0:
            return 0
        return np.count_nonzero(self.within((x0, y0, x1, y1)) & other.within((x0, y0, x1, y1)))


def predicted_masks(masks: torch.Tensor | Sequence[dict], col: int, row: int) -> np.ndarray:
    """A tile's masks, from the model's tensor or the run lengths of ``mmext test --out``."""
    pixels = (rle_pixels(m) if isinstance(m, dict) else m.cpu().numpy() for m in masks)
    return np.array([Mask.of(m, col, row) for m in pixels], object)


def union(masks: Sequence[Mask]) -> Mask:
    filled = [mask for mask in masks if mask.area] or masks[:1]
    if len(filled) == 1:
        return filled[0]
    boxes = np.array([mask.box for mask in filled])
    low = boxes[:, :2].min(axis=0)
    pixels = np.zeros((boxes[:, 2:].max(axis=0) - low)[::-1], np.uint8)
    for mask, (x0, y0, x1, y1) in zip(filled, boxes - np.tile(low, 2), strict=True):
        pixels[y0:y1, x0:x1] |= mask.within(mask.box)
    return Mask.of(pixels, *low.tolist())


def boxes_of(masks: Sequence[Mask] | np.ndarray) -> np.ndarray:
    return np.array([mask.box for mask in masks], float).reshape(-1, 4)
