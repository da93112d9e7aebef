"""Turns the model's output for a tile into what is kept of it."""

import numpy as np
import shapely
from mmdet.structures import DetDataSample

from mmext.geo.io.geometry import apply_affine, mask_outline
from mmext.geo.stitching.links import EDGE
from mmext.geo.stitching.tile_edges import as_detections, cut_by_scene, on_valid_pixels, reaching
from mmext.geo.stitching.tile_results import ROW, Seen
from mmext.geo.tiling.windows import Tiling


def seen_in(
    sample: DetDataSample, tile: int, tiling: Tiling, score_thr: float, traces: bool
) -> Seen:
    """A weak detection is left out unless it could be part of a strong one."""
    found, valid_bits = as_detections(sample.pred_instances), sample.get('valid_bits')
    col, row, width, height = sample.window
    boxes, is_strong = found.boxes, found.scores >= np.float32(score_thr)
    placed = boxes + np.tile((col, row), 2)
    cut = cut_by_scene(boxes, sample.window, sample.scene[1:], valid_bits)
    matters = is_strong | cut | reaching(placed, tiling.sole_part(tile), 2 * EDGE)
    kept = np.flatnonzero(
        matters & np.isfinite(boxes).all(axis=1) & on_valid_pixels(found, valid_bits)
    )

    rows, outlines = np.empty(len(kept), ROW), np.full(len(kept), None)
    for name, column in dict(box=boxes, score=found.scores, label=found.labels, cut=cut).items():
        rows[name] = column[kept]
    rows['tile'] = tile
    if traces and 'masks' in sample.pred_instances:
        needed = (is_strong | cut | reaching(boxes, (0, 0, width, height), EDGE + 1))[kept]
        masks = sample.pred_instances.masks[kept[needed].tolist()].cpu().numpy()
        shapes = np.array([mask_outline(mask) for mask in masks], object)
        shapes = apply_affine(shapes, (1, 0, col, 0, 1, row))
        outlines[needed] = np.where(
            shapely.is_empty(shapes), np.array(None), shapely.to_wkb(shapely.buffer(shapes, 0))
        )
    return Seen(rows, outlines)
