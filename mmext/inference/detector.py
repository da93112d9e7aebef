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
from mmext.geo.stitching.merge import (
    EDGE,
    as_detections,
    cut_by_scene,
    kind_of,
    on_valid_pixels,
    reaching,
)
from mmext.geo.stitching.tile_results import ROW, TileResults
from mmext.geo.targets.shapes import or_boxes
from mmext.geo.tiling.windows import Tiling

from .request import PredictRequest
from .trained_model import TestStep, TrainedModel


class Detector(TrainedModel):
    scope, sample_type = 'mmdet', DetDataSample

    def __init__(self, request: PredictRequest) -> None:
        super().__init__(request)
        given, self._boxes_only = request.score_thr, request.boxes_only
        self.is_rotated = vars(self.tiles.example)['box_type'] == 'rotated'
        self.validated = Threshold.of(dict(meta=self.meta))
        self.kept_threshold = self.validated if given is DEFAULT_SCORE_THR else None
        self.score_thr = float(self.kept_threshold.score_thr if self.kept_threshold else given)
        self.settings |= {'--score-thr': str(self.score_thr), '--boxes': str(self._boxes_only)}

    def step_of(self, replica: BaseModel) -> TestStep:
        return partial(Caps(replica, self.score_thr, is_scored=False).run, replica.test_step)

    def postprocess(self, samples: Iterable[tuple[int, DetDataSample]], tiling: Tiling) -> bytes:
        results = []
        for tile, sample in samples:
            if (kind_of(sample.pred_instances) == 'rotated') != self.is_rotated:
                kind = 'upright' if self.is_rotated else 'rotated'
                raise ValueError(
                    f'the model gives {kind} boxes: set test_dataloader.dataset.box_type={kind!r}'
                )
            results.append(_detections(sample, tile, tiling, self.score_thr, not self._boxes_only))
        return TileResults.joined(results).to_bytes()


def _detections(
    sample: DetDataSample, tile: int, tiling: Tiling, score_thr: float, with_outlines: bool
) -> TileResults:
    """A weak detection is left out unless it could be part of a strong one."""
    found = as_detections(sample.pred_instances, sample.window, with_outlines)
    (col, row, *_), valid_bits = sample.window, sample.get('valid_bits')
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
    if found.outlines is not None:
        outlines[:] = shapely.to_wkb(or_boxes(found.outlines[kept], placed[kept]))
    return TileResults(rows, outlines)
