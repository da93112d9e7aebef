"""A model of mmdet, whose result for a tile is its detections."""

from collections.abc import Iterable
from functools import partial

import mmdet.models  # noqa: F401  (A helper imports it while it waits for the leader.)
import numpy as np
import shapely
from mmdet.structures import DetDataSample
from mmengine.model import BaseModel

from mmext.det.caps import Caps
from mmext.evaluation.threshold import DEFAULT_SCORE_THR, Threshold
from mmext.geo.io.geometry import apply_affine, mask_outline
from mmext.geo.stitching.merge import EDGE, as_detections, cut_by_scene, on_valid_pixels, reaching
from mmext.geo.stitching.tile_results import ROW, TileResults
from mmext.geo.tiling.windows import Tiling

from .request import PredictRequest
from .trained_model import TestStep, TrainedModel


class Detector(TrainedModel):
    scope, sample_type = 'mmdet', DetDataSample

    def __init__(self, request: PredictRequest) -> None:
        super().__init__(request)
        given, self._boxes_only = request.score_thr, request.boxes_only
        self.validated = Threshold.of(dict(meta=self.meta))
        self.kept_threshold = self.validated if given is DEFAULT_SCORE_THR else None
        self.score_thr = float(self.kept_threshold.score_thr if self.kept_threshold else given)
        self.settings |= {'--score-thr': str(self.score_thr), '--boxes': str(self._boxes_only)}

    def step_of(self, replica: BaseModel) -> TestStep:
        return partial(Caps(replica, self.score_thr, is_scored=False).run, replica.test_step)

    def postprocess(self, samples: Iterable[tuple[int, DetDataSample]], tiling: Tiling) -> bytes:
        rules = tiling, self.score_thr, not self._boxes_only
        results = [_detections(sample, tile, *rules) for tile, sample in samples]
        return TileResults.joined(results).to_bytes()


def _detections(
    sample: DetDataSample, tile: int, tiling: Tiling, score_thr: float, with_outlines: bool
) -> TileResults:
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
    if with_outlines and 'masks' in sample.pred_instances:
        needed = (is_strong | cut | reaching(boxes, (0, 0, width, height), EDGE + 1))[kept]
        masks = sample.pred_instances.masks[kept[needed].tolist()].cpu().numpy()
        shapes = np.array([mask_outline(mask) for mask in masks], object)
        shapes = apply_affine(shapes, (1, 0, col, 0, 1, row))
        outlines[needed] = np.where(
            shapely.is_empty(shapes), np.array(None), shapely.to_wkb(shapely.buffer(shapes, 0))
        )
    return TileResults(rows, outlines)
