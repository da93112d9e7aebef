"""Lifts the model's caps for the crowded tiles of a validation or a test."""

from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel
from mmengine.runner import Runner

from mmext.compat.patches import Patches
from mmext.compat.runners import Mode, bare_model, built_loops
from mmext.core.protocols import WrapsModelStep
from mmext.det.caps import Caps
from mmext.evaluation.threshold import DEFAULT_SCORE_THR

from .threshold_hook import f1_metrics


class CapsHook(Hook):
    """Is added to every run that scores tiles."""

    def __init__(self) -> None:
        self._patches = Patches()

    def before_val_epoch(self, runner: Runner) -> None:
        self._begin(runner, 'val')

    def before_test_epoch(self, runner: Runner) -> None:
        self._begin(runner, 'test')

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self._patches.close()

    after_test_epoch = after_val_epoch

    def _begin(self, runner: Runner, mode: Mode) -> None:
        self._patches.close()  # An error may have ended the last evaluation with its patches on.
        model, loop = bare_model(runner), built_loops(runner)[mode]
        given = [m.score_thr for m in f1_metrics(runner, mode) if m.score_thr is not None]
        inner = model.module if isinstance(model, BaseTTAModel) else model
        caps = Caps(inner, min([*given, DEFAULT_SCORE_THR]), is_scored=True)
        if inner is model and isinstance(loop, WrapsModelStep):
            self._patches.set(loop, 'step_wrapper', caps.run)
        else:
            self._patches.wrap(inner, f'{mode}_step', caps.run)
