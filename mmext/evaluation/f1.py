"""Pairs detections with labels, one to one, and finds the threshold with the best F1.

The pairing has as many pairs as is possible, at every threshold. Giving each detection its nearest
label would not: in a row of trees, one may take the only label that its neighbour could have.
"""

from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from mmext.geo.stitching.merge import Detections
from mmext.geo.targets.boxes import centres, touching

from .average_precision import FALSE, IGNORED, TRUE, GroundTruth, overlaps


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


def pairs_by_overlap(truth: GroundTruth, found: Detections, least_iou: float) -> np.ndarray:
    """Two rows: detections, and the labels that they may be paired with."""
    pairs, iou = overlaps(truth, found)
    return pairs[:, iou >= least_iou]


def pairs_by_distance(found: np.ndarray, true: np.ndarray, most: float) -> np.ndarray:
    """Likewise, from points."""
    near = KDTree(found).sparse_distance_matrix(KDTree(true), most + 1e-6, output_type='ndarray')
    return np.array([near['i'], near['j']], int)


def in_crowds(truth: GroundTruth, found: Detections) -> np.ndarray:
    """Likewise: detections, and the ignored labels whose box has their centre."""
    crowds = np.flatnonzero(truth.crowd)
    guess, crowd = touching(np.tile(centres(found.boxes), 2), truth.boxes[crowds])
    return np.array([guess, crowds[crowd]])


def outcomes_of(truth: GroundTruth, found: Detections, pairs: np.ndarray) -> np.ndarray:
    """For each detection. One that finds only an ignored label is neither a hit nor a false alarm."""
    return outcomes_and_misses(truth, found, pairs)[0]


def outcomes_and_misses(
    truth: GroundTruth, found: Detections, pairs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The second says which labels have no detection."""
    guess, real = pairs[:, found.labels[pairs[0]] == truth.labels[pairs[1]]]
    outcomes = np.full(len(found.scores), FALSE, np.int8)
    outcomes[guess[truth.crowd[real]]] = IGNORED
    choices = defaultdict(list)
    for one, label in zip(
        *(row[~truth.crowd[real]].tolist() for row in (guess, real)), strict=True
    ):
        choices[one].append(label)
    pairing = _Pairing(choices)
    for one in np.argsort(-found.scores, kind='stable').tolist():
        if one in choices and pairing.add(one):
            outcomes[one] = TRUE
    missed = ~truth.crowd
    missed[list(pairing.holder)] = False
    return outcomes, missed


class _Pairing:
    """A detection that has a label keeps one, but may have to take another to make room."""

    def __init__(self, choices: dict[int, list[int]]) -> None:
        self._choices = choices
        self.holder: dict[int, int] = {}  # By label.
        self._settled: set[int] = set()  # Labels whose holders can never make room.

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
    """The highest with the best F1, in as few decimals as keep the same detections. None if no hit."""
    if not (outcomes == TRUE).any():
        return None
    order = np.argsort(-scores, kind='stable')
    scores, outcomes = scores[order], outcomes[order]
    f1 = np.cumsum(outcomes == TRUE) / (np.cumsum(outcomes != IGNORED) + objects)
    f1[:-1][scores[:-1] == scores[1:]] = 0  # No threshold parts equal scores.
    last = int(f1.argmax())
    lowest, below = float(scores[last]), scores[last + 1] if last + 1 < len(scores) else 0
    rounded = (float(np.floor(lowest * 10**n + 1e-4) / 10**n) for n in range(2, 8))
    return next((value for value in rounded if below < np.float32(value) <= lowest), lowest)
