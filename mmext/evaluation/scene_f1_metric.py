"""Precision, recall and F1 over whole scenes, with detections paired one to one with labels.

The pairing has as many pairs as is possible, at every threshold. Giving each detection its nearest
label would not: in a row of trees, a detection may take its neighbour's only possible label.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from mmext.core.log import get_logger, text_table
from mmext.core.options import positive_number, share
from mmext.geo.io.geometry import in_metres
from mmext.geo.stitching.merge import Detections
from mmext.geo.targets.boxes import centres, touching

from .average_precision import FALSE, IGNORED, TRUE, GroundTruth, overlaps
from .scene_metric import SceneMetric, tell_if_nothing_learned
from .threshold import DEFAULT_SCORE_THR, WEAKEST
from .whole_scenes import WholeScene, joined


class Counts(NamedTuple):
    hits: int
    false_alarms: int
    misses: int

    @classmethod
    def of(cls, outcomes: np.ndarray, objects: int) -> 'Counts':
        hits = int((outcomes == TRUE).sum())
        return cls(hits, int((outcomes == FALSE).sum()), objects - hits)

    def figures(self) -> dict[str, float]:
        hits, false_alarms, misses = self
        return dict(
            precision=hits / max(1, hits + false_alarms),
            recall=hits / max(1, hits + misses),
            f1=2 * hits / max(1, 2 * hits + false_alarms + misses),
        )


def pairs_by_distance(found: np.ndarray, true: np.ndarray, most: float) -> np.ndarray:
    """Two rows of indices: the found and the true points that are at most ``most`` apart."""
    near = KDTree(found).sparse_distance_matrix(KDTree(true), most + 1e-6, output_type='ndarray')
    return np.array([near['i'], near['j']], int)


def in_crowds(truth: GroundTruth, found: Detections) -> np.ndarray:
    """Two rows of indices: detections, and the ignored labels whose box has their centre."""
    crowds = np.flatnonzero(truth.crowd)
    guess, crowd = touching(np.tile(centres(found.boxes), 2), truth.boxes[crowds])
    return np.array([guess, crowds[crowd]])


def outcomes_of(truth: GroundTruth, found: Detections, pairs: np.ndarray) -> np.ndarray:
    """Each detection's outcome. It is IGNORED if the detection finds only an ignored label."""
    return outcomes_and_misses(truth, found, pairs)[0]


def outcomes_and_misses(
    truth: GroundTruth, found: Detections, pairs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each detection's outcome, and a mask of the labels that have no detection."""
    guess, real = pairs[:, found.labels[pairs[0]] == truth.labels[pairs[1]]]
    outcomes = np.full(len(found.scores), FALSE, np.int8)
    outcomes[guess[truth.crowd[real]]] = IGNORED
    choices = defaultdict(list)
    counted = ~truth.crowd[real]
    for detection, label in zip(guess[counted].tolist(), real[counted].tolist(), strict=True):
        choices[detection].append(label)
    pairing = _Pairing(choices)
    for detection in np.argsort(-found.scores, kind='stable').tolist():
        if detection in choices and pairing.add(detection):
            outcomes[detection] = TRUE
    missed = ~truth.crowd
    missed[list(pairing.holder)] = False
    return outcomes, missed


class _Pairing:
    """A paired detection stays paired, but may move to another label to free its current one."""

    def __init__(self, choices: dict[int, list[int]]) -> None:
        self._choices = choices
        self.holder: dict[int, int] = {}  # Label -> its detection.
        self._settled: set[int] = set()  # Labels whose detections can never move.

    def add(self, detection: int) -> bool:
        """Searches for a chain of moves that ends at a free label."""
        came_from: dict[int, int | None] = {}
        queue = deque[tuple[int, int | None]]([(detection, None)])
        while queue:
            asker, held = queue.popleft()
            for label in self._choices[asker]:
                if label in came_from or label in self._settled:
                    continue
                came_from[label] = held
                if label in self.holder:
                    queue.append((self.holder[label], label))
                    continue
                while (given_up := came_from[label]) is not None:
                    self.holder[label], label = self.holder[given_up], given_up
                self.holder[label] = detection
                return True
        self._settled.update(came_from)
        return False


def best_threshold(scores: np.ndarray, outcomes: np.ndarray, objects: int) -> float | None:
    """A threshold with the best F1 and few decimals, or None if there is no hit.

    Of the hundredths that keep the same detections, it is the middle one. The highest would drop
    every object on other ground that scores a little under the weakest hit here.
    """
    if not (outcomes == TRUE).any():
        return None
    order = np.argsort(-scores, kind='stable')
    scores, outcomes = scores[order], outcomes[order]
    f1 = np.cumsum(outcomes == TRUE) / (np.cumsum(outcomes != IGNORED) + objects)
    f1[:-1][scores[:-1] == scores[1:]] = 0  # No threshold separates equal scores.
    last = int(f1.argmax())
    lowest, below = float(scores[last]), scores[last + 1] if last + 1 < len(scores) else 0
    hundredths = (n / 100 for n in range(round(100 * WEAKEST), 101))
    if alike := [value for value in hundredths if below < np.float32(value) <= lowest]:
        return alike[len(alike) // 2]
    rounded = (float(np.floor(lowest * 10**n + 1e-4) / 10**n) for n in range(2, 8))
    return next((value for value in rounded if below < np.float32(value) <= lowest), lowest)


class SceneF1Metric(SceneMetric):
    """Precision, recall and F1 over whole scenes, with one detection to one label.

    Args:
        iou_thr: A detection may be paired with a label that it overlaps this much. The shapes are
            those of the model's map: upright boxes, rotated ones or outlines.
        max_distance: Instead, with a label whose centre is within this many metres of its centre.
        score_thr: Only detections from this score on count. The default is the threshold with the
            best F1, or in a Runner's test the threshold that validation stored in the checkpoint.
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
        self.used_score_thr: float | None = None  # Of the last evaluation. It is set on every rank.
        self.last_f1: float | None = None

    def evaluate(self, size: int) -> dict:
        figures = super().evaluate(size)
        lead = f'{self.prefix}/' if self.prefix else ''
        self.used_score_thr, self.last_f1 = figures[f'{lead}score_thr'], figures[f'{lead}f1']
        return figures

    def compute_metrics(self, results: list) -> dict[str, float]:
        apart, threshold, origin = self.scenes_of(results), self.score_thr, 'as given'
        if threshold is None:
            best = self._best(joined(apart, as_footprints=True))
            threshold = best or float(DEFAULT_SCORE_THR)
            origin = 'the best on these scenes' if best else 'as no other gives a hit either'
        scenes = self.kept(joined(apart, threshold, as_footprints=True))
        scores, outcomes = self._scores_and_outcomes(scenes)
        labels = np.concatenate([scene.found.labels for scene in scenes])
        true = np.concatenate([scene.truth.labels[~scene.truth.crowd] for scene in scenes])
        kept = scores >= np.float32(threshold)  # The type that scores were made in.
        total = Counts.of(outcomes[kept], len(true))
        by_class = [
            (str(name), Counts.of(outcomes[kept & (labels == n)], int((true == n).sum())))
            for n, name in enumerate(self.dataset_meta['classes'])
        ]
        lines = [*by_class, ('all', total)] if len(by_class) > 1 else by_class
        self._log(lines, f'{threshold:g} ({origin})')
        if len(true):
            tell_if_nothing_learned('F1', total.figures()['f1'])
        return dict(total.figures(), score_thr=threshold, **total._asdict())

    def best_score_thr(self, scenes: Sequence[WholeScene]) -> float:
        return self._best(scenes) or float(DEFAULT_SCORE_THR)

    def _best(self, scenes: Sequence[WholeScene]) -> float | None:
        objects = sum(int((~scene.truth.crowd).sum()) for scene in scenes)
        return best_threshold(*self._scores_and_outcomes(scenes), objects)

    def _scores_and_outcomes(self, scenes: Sequence[WholeScene]) -> tuple[np.ndarray, np.ndarray]:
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
            overlapping, iou = overlaps(truth, found)
            return overlapping[:, iou >= self.iou_thr]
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
