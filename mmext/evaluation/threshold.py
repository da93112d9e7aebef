"""The score threshold that validation has found, as a checkpoint keeps it."""

from collections.abc import Mapping
from typing import NamedTuple

from mmext.core.errors import check_format

_KEY, _VERSION = 'mmext_score_thr', 1


class _Fallback(float):
    """A default that ``is`` tells apart from the same number given by the user."""


DEFAULT_SCORE_THR = _Fallback(0.3)  # For a checkpoint that has none.
WEAKEST = 0.05  # Detections from this score on count for AP, and for finding the best threshold.
LEAST_LEARNED = 0.05  # An F1 or an AP50 below this is what chance gives.


class Threshold(NamedTuple):
    score_thr: float
    step: int  # It was found with the weights of this step.
    f1: float | None = None  # The F1 of that validation.

    @classmethod
    def of(cls, checkpoint: Mapping) -> 'Threshold | None':
        if (stored := checkpoint.get('meta', {}).get(_KEY)) is None:
            return None
        check_format(stored['version'], _VERSION, "the checkpoint's score threshold")
        return cls(stored['score_thr'], stored['step'], stored.get('f1'))

    def put_into(self, checkpoint: dict) -> None:
        checkpoint['meta'][_KEY] = dict(self._asdict(), version=_VERSION)
