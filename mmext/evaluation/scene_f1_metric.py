"""Precision, recall and F1 over whole scenes."""

from collections.abc import Sequence

import numpy as np

from mmext.core.log import get_logger, text_table
from mmext.core.options import positive_number, share
from mmext.geo.io.ground import in_metres
from mmext.geo.targets.boxes import centres

from .f1 import Counts, best_threshold, in_crowds, outcomes_of, pairs_by_distance, pairs_by_overlap
from .scene_metric import SceneMetric, tell_if_nothing_learned
from .threshold import DEFAULT_SCORE_THR
from .whole_scenes import WholeScene, joined


class SceneF1Metric(SceneMetric):
    """Precision, recall and F1 over whole scenes, with one detection to one label.

    Args:
        iou_thr: A detection may be paired with a label whose box it overlaps this much.
        max_distance: Instead, with one whose centre is within this many metres of its own.
        score_thr: Only detections with this score count. By default it is the one with the best F1,
            and in a Runner's test the one that validation has left in the checkpoint.
    """

    default_prefix = 'f1'

    def __init__(
        self,
        iou_thr: float = 0.5,
        max_distance: float | None = None,
        score_thr: float | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.iou_thr = share(positive_number(iou_thr, 'iou_thr'), 'iou_thr')
        self.max_distance = (
            None if max_distance is None else positive_number(max_distance, 'max_distance')
        )
        self.score_thr = None if score_thr is None else share(score_thr, 'score_thr')
        self.used_score_thr: float | None = None  # By the last evaluation, on every rank.
        self.last_f1: float | None = None

    def evaluate(self, size: int) -> dict:
        figures = super().evaluate(size)
        lead = f'{self.prefix}/' if self.prefix else ''
        self.used_score_thr, self.last_f1 = figures[f'{lead}score_thr'], figures[f'{lead}f1']
        return figures

    def compute_metrics(self, results: list) -> dict[str, float]:
        apart, threshold, origin = self.scenes_of(results), self.score_thr, 'as given'
        if threshold is None:
            best = self._best(joined(apart))
            threshold = best or float(DEFAULT_SCORE_THR)
            origin = 'the best on these scenes' if best else 'as no other gives a hit either'
        scenes = self.kept(joined(apart, threshold))
        scores, outcomes = self._judged(scenes)
        labels = np.concatenate([scene.found.labels for scene in scenes])
        true = np.concatenate([scene.truth.labels[~scene.truth.crowd] for scene in scenes])
        kept = scores >= np.float32(threshold)  # The type that scores were made in.
        total = Counts.of(outcomes[kept], len(true))
        by_class = [
            (str(name), Counts.of(outcomes[kept & (labels == n)], int((true == n).sum())))
            for n, name in enumerate(self.dataset_meta['classes'])
        ]
        self._log(
            [*by_class, ('all', total)] if len(by_class) > 1 else by_class,
            f'{threshold:g} ({origin})',
        )
        if len(true):
            tell_if_nothing_learned('F1', total.figures()['f1'])
        return dict(total.figures(), score_thr=threshold, **total._asdict())

    def best_score_thr(self, scenes: Sequence[WholeScene]) -> float:
        return self._best(scenes) or float(DEFAULT_SCORE_THR)

    def _best(self, scenes: Sequence[WholeScene]) -> float | None:
        objects = sum(int((~scene.truth.crowd).sum()) for scene in scenes)
        return best_threshold(*self._judged(scenes), objects)

    def _judged(self, scenes: Sequence[WholeScene]) -> tuple[np.ndarray, np.ndarray]:
        """The score and the outcome of each detection."""
        outcomes = [outcomes_of(scene.truth, scene.found, self.pairs(scene)) for scene in scenes]
        return np.concatenate([scene.found.scores for scene in scenes]), np.concatenate(outcomes)

    @property
    def rule(self) -> str:
        distance = self.max_distance
        return f'within {distance:g} m' if distance else f'at IoU {self.iou_thr:g}'

    def pairs(self, scene: WholeScene) -> np.ndarray:
        """Two rows: detections, and the labels that they may be paired with."""
        truth, found = scene.truth, scene.found
        if self.max_distance is None:
            return pairs_by_overlap(truth, found, self.iou_thr)
        if scene.grid.crs is None:
            raise ValueError(
                f'max_distance={self.max_distance:g} is in metres, but {scene.path} has no CRS: '
                'georeference it, or match by iou_thr'
            )
        guesses = np.nan_to_num(centres(found.boxes))
        points = in_metres(scene.grid, guesses), in_metres(scene.grid, scene.centres)
        pairs = [pairs_by_distance(*points, self.max_distance), in_crowds(truth, found)]
        return np.hstack(pairs)

    def _log(self, lines: list[tuple[str, Counts]], threshold: str) -> None:
        header = ['class', 'precision', 'recall', 'F1', 'hits', 'false alarms', 'misses']
        rows = [
            [name, *(f'{value:.3f}' for value in counts.figures().values()), *map(str, counts)]
            for name, counts in lines
        ]
        get_logger().info(
            f'Detections {self.rule}, with score_thr={threshold}:\n{text_table(header, rows)}'
        )
