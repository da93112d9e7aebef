"""Says when validation or a test has lost objects to the model's caps."""

from collections.abc import Sequence

from mmdet.structures import DetDataSample
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from torch import nn

from mmext.core.threshold import DEFAULT_SCORE_THR

from .detections.crowding import Crowding
from .threshold_hook import f1_metrics


class CrowdingHook(Hook):
    """A run that scores tiles gets it."""

    priority = 'HIGH'  # Before EMAHook takes back the weights that were scored.

    def __init__(self, model: nn.Module) -> None:
        self._crowding = Crowding(model.module if is_model_wrapper(model) else model)

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: Sequence[DetDataSample]
    ) -> None:
        self._crowding.see(data_batch, outputs)

    after_test_iter = after_val_iter

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self._check(runner, 'val')

    def after_test_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self._check(runner, 'test')

    def _check(self, runner: Runner, mode: str) -> None:
        used = [m.used_score_thr for m in f1_metrics(runner, mode) if m.used_score_thr is not None]
        self._crowding.check(min(used, default=DEFAULT_SCORE_THR))
        self._crowding.start_again()
