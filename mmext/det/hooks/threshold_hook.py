"""Carries the best score threshold from validation into the checkpoint, and on into a test."""

from pathlib import Path

from mmengine import fileio
from mmengine.hooks import Hook
from mmengine.runner import Runner, find_latest_checkpoint, save_checkpoint

from mmext.compat.runners import Mode, metrics_of
from mmext.compat.safe_loading import read_checkpoint
from mmext.core.atomic_write import atomic_write
from mmext.core.protocols import AmendsCheckpoints
from mmext.evaluation.scene_f1_metric import SceneF1Metric
from mmext.evaluation.threshold import DEFAULT_SCORE_THR, Threshold


def f1_metrics(runner: Runner, mode: Mode) -> list[SceneF1Metric]:
    return [metric for metric in metrics_of(runner, mode) if isinstance(metric, SceneF1Metric)]


class ThresholdHook(Hook):
    """Is added to every run with a ``SceneF1Metric``. The first of several gives the threshold."""

    priority = 'HIGH'  # CheckpointHook then finds the threshold when it saves the best weights.

    def __init__(self) -> None:
        self._threshold: Threshold | None = None
        self._saved_step: int | None = None
        self._given: list[SceneF1Metric] = []

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._threshold = Threshold.of(checkpoint)

    def before_train(self, runner: Runner) -> None:
        self._saved_step = runner.iter or None
        if not runner.iter:  # Drop the threshold from load_from: it belongs to other weights.
            self._threshold = None

    def after_train(self, runner: Runner) -> None:
        self._saved_step = None

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._saved_step = runner.iter
        if self._threshold:
            self._threshold.put_into(checkpoint)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        first = next(iter(f1_metrics(runner, 'val')), None)
        if metrics != {} and first and first.used_score_thr is not None:  # {} if it has failed.
            self._threshold = Threshold(first.used_score_thr, runner.iter, first.last_f1)
            if runner.rank == 0 and self._saved_step == runner.iter:
                _amend(runner, self._threshold)

    def before_test(self, runner: Runner) -> None:
        """A threshold that is chosen on the test set would flatter the model."""
        self._given = [metric for metric in f1_metrics(runner, 'test') if metric.score_thr is None]
        score_thr = self._threshold.score_thr if self._threshold else float(DEFAULT_SCORE_THR)
        for metric in self._given:
            metric.score_thr = score_thr
        if self._given and self._threshold is None:
            runner.logger.info(
                f'The checkpoint has no score threshold from validation, so it is {score_thr:g}, '
                f'as in `mmext predict`. For another, give SceneF1Metric a score_thr.'
            )

    def after_test(self, runner: Runner) -> None:
        while self._given:
            self._given.pop().score_thr = None


def _amend(runner: Runner, threshold: Threshold) -> None:
    """MMEngine saves an epoch's checkpoint before it validates those weights."""

    def change(checkpoint: dict) -> bool:
        if is_of_that_step := checkpoint['meta'].get('iter') == threshold.step:
            threshold.put_into(checkpoint)
        return is_of_that_step

    if isinstance(checkpoints := getattr(runner, 'checkpoints', None), AmendsCheckpoints):
        checkpoints.amend_newest(change)
    elif (path := find_latest_checkpoint(runner.work_dir)) and fileio.isfile(path):
        with fileio.get_local_path(path) as file:
            content = read_checkpoint(file, is_own=True)
        if not change(content):
            return
        if '://' in path:  # An object store writes atomically by itself.
            save_checkpoint(content, path)
            return
        remedy = 'It is whole, but lacks its score threshold. Make room, and go on with --resume.'
        with atomic_write(Path(path), remedy) as partial:
            save_checkpoint(content, str(partial))
