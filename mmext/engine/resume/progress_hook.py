"""Tells a loop's tracker of each step, validation and checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.compat.loop_counters import mute_lost_gradient_warning
from mmext.engine.checkpoint.rank_state import SavedRank
from mmext.engine.resilience import HasResilience

from .progress import KEY
from .restore import Loaded
from .tracker import Tracker


class ProgressHook(Hook):
    """A resumable loop adds this hook to its runner. No config names it."""

    # The position must have moved on before any other hook can save a checkpoint.
    priority = 'HIGHEST'

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._ranks: list[SavedRank] | None = None

    @contextmanager
    def saving(self, ranks: list[SavedRank] | None) -> Iterator[None]:
        """A checkpoint that is saved in this block gets the ranks' states."""
        self._ranks = ranks
        try:
            yield
        finally:
            self._ranks = None

    def after_train_iter(self, runner: Runner, **_: object) -> None:
        self.tracker.count_step()

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self.tracker.progress.validated = True

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        progress, bad_samples = self.tracker.progress, self.tracker.bad_samples
        listed = bad_samples.as_records() if bad_samples else []
        checkpoint[KEY] = dict(progress.as_record(), ranks=self._ranks, bad_samples=listed)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        loaded = self.tracker.loaded = Loaded.of(checkpoint)
        fits = loaded.fits(self.tracker.by_epoch, checkpoint.get('meta', {}).get('iter', 0))
        if fits and loaded.has_gradients and isinstance(runner, HasResilience):
            mute_lost_gradient_warning(runner)
