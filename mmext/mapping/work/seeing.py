"""Turns the model's output for a tile into what is kept of it."""

import numpy as np
import shapely
from mmdet.structures import DetDataSample

from mmext.mapping.objects.seen import ROW, Seen
from mmext.raster.detections.links import EDGE
from mmext.raster.detections.samples import as_detections, covered_share, on_valid_pixels
from mmext.raster.scenes.geometry import apply_affine, mask_outline
from mmext.raster.tiles.windows import Tiling

_OUTWARD = np.array([-1, -1, 1, 1])


def seen_in(
    sample: DetDataSample, tile: int, tiling: Tiling, score_thr: float, traces: bool
) -> Seen:
    """A weak detection is left out unless it could be part of a strong one."""
    found, valid_bits = as_detections(sample.pred_instances), sample.get('valid_bits')
    col, row, width, height = sample.window
    boxes, is_strong = found.boxes, found.scores >= np.float32(score_thr)
    placed = boxes + np.tile((col, row), 2)
    cut = _reach(placed, (0, 0, *sample.scene[1:]), EDGE)
    if valid_bits is not None:
        blank = 1 - np.unpackbits(valid_bits, axis=1, count=width)
        cut |= covered_share(boxes + _OUTWARD * EDGE, blank) > 0
    matters = is_strong | cut | _reach(placed, tiling.sole_part(tile), 2 * EDGE)
    kept = np.flatnonzero(
        matters & np.isfinite(boxes).all(axis=1) & on_valid_pixels(found, valid_bits)
    )

    rows, outlines = np.empty(len(kept), ROW), np.full(len(kept), None)
    for name, column in dict(box=boxes, score=found.scores, label=found.labels, cut=cut).items():
        rows[name] = column[kept]
    rows['tile'] = tile
    if traces and 'masks' in sample.pred_instances:
        needed = (is_strong | cut | _reach(boxes, (0, 0, width, height), EDGE + 1))[kept]
        masks = sample.pred_instances.masks[kept[needed].tolist()].cpu().numpy()
        shapes = np.array([mask_outline(mask) for mask in masks], object)
        shapes = apply_affine(shapes, (1, 0, col, 0, 1, row))
        outlines[needed] = np.where(
            shapely.is_empty(shapes), np.array(None), shapely.to_wkb(shapely.buffer(shapes, 0))
        )
    return Seen(rows, outlines)


def _reach(boxes: np.ndarray, frame: tuple[int, ...], margin: int) -> np.ndarray:
    """Which boxes come within ``margin`` of the frame's edge, or pass it."""
    return ((frame - boxes) * _OUTWARD <= margin).any(axis=1)
