"""The checkpoints that the runner writes itself: by the clock, and when the job is stopped."""

import os
import time
from collections.abc import Callable
from functools import partial

import torch
from mmengine.runner import Runner

from mmext.compat.patches import Patches
from mmext.compat.runners import as_on_rank_0, done_on_rank_0
from mmext.core.errors import SpoiltWeights

from .checkpoint_hook import checkpoint_hooks
from .choosing import STEP_NAME, CheckpointNames, step_of
from .manager import Checkpoints
from .rank_state import SavedRank


class Saver:
    """Writes ``step_N.pth``, and removes it once two newer checkpoints of any kind are safe.

    Args:
        moment: Tells the points of training apart. The same point is not saved twice.
        resumed: The checkpoint that the run goes on from.
    """

    def __init__(
        self,
        runner: Runner,
        minutes: float | None,
        moment: Callable[[], tuple],
        resumed: str | None,
    ) -> None:
        self._runner, self._minutes, self._moment = runner, minutes, moment
        self._checkpoints: Checkpoints = runner.checkpoints
        self._checkpoints.on_complete_save = self._has_saved
        self._saved_moment: tuple | None = None
        self._saved_time = time.monotonic()
        self._newest, self._before_newest = resumed or '', ''
        self.on_save: Callable[[str], None] | None = None  # Hears of each complete checkpoint.

    @property
    def has_unsaved_steps(self) -> bool:
        saved = self._saved_moment[0] if self._saved_moment else self._runner.first_step
        return self._runner.iter != saved

    def is_due(self) -> bool:
        # Only rank 0's clock counts: the other ranks do not wait while it writes.
        if self._runner.rank != 0:
            return False
        waited = time.monotonic() - self._saved_time
        is_late = self._minutes is not None and waited >= 60 * self._minutes
        return is_late or self._checkpoints.has_failed  # Saving then ends the job with the error.

    def save(self) -> str | None:
        """Call this on every rank, between steps. Returns the checkpoint's path, if there is one."""
        runner, checkpoints = self._runner, self._checkpoints
        # A run that was started wrongly, and stopped at once, must not take the earlier run's place.
        if runner.iter == runner.first_step and as_on_rank_0(checkpoints.are_anothers()):
            return None
        if self._moment() != self._saved_moment:
            self.write()
        return self._newest

    def write(self, ranks: list[SavedRank] | None = None) -> str:
        """Call this on every rank, or on rank 0 alone with the states of all ``ranks``."""
        runner, folder = self._runner, self._checkpoints.saving[0]
        name = STEP_NAME.format(runner.iter)
        runner.logger.info(f'Saving checkpoint {folder.path(name)}')
        with Patches() as patches:
            patches.set(runner, 'rank_states', ranks)
            save_between_steps(runner, folder.location, name)
        self._checkpoints.mark_newest(folder, folder.path(name))
        return self._newest

    def set_later_aside(self) -> None:
        """After a rollback, those past this step go into the run's folder. The best by a score stays."""
        runner, names = self._runner, CheckpointNames(checkpoint_hooks(self._runner))
        now, self._before_newest = dict(epoch=runner.epoch, iter=runner.iter), ''
        for folder in self._checkpoints.saving if runner.rank == 0 else ():
            for name in self._checkpoints.names_in(folder):
                if (parsed := names.parse(name)) and parsed.is_after(now) and not parsed.is_best:
                    move = partial(folder.move, name, f'{runner.timestamp}/rolled_back')
                    runner.storage.call(move, folder.path(name))

    def wait(self) -> None:
        """Call this on every rank. It returns once all checkpoints have reached their stores."""
        done_on_rank_0(self._checkpoints.wait)

    def _has_saved(self, path: str) -> None:
        if path != self._newest:
            self._before_newest, self._newest = self._newest, path
        self._saved_moment, self._saved_time = self._moment(), time.monotonic()
        if self.on_save:
            self.on_save(path)
        kept = os.path.basename(self._newest), os.path.basename(self._before_newest)
        # A filename_tmpl may give CheckpointHook the same names, and then the hook removes files.
        hooks_names = (hook.filename_tmpl.format(0) for hook in checkpoint_hooks(self._runner))
        if self._runner.rank == 0 and all(step_of(name) is None for name in hooks_names):
            folder = self._checkpoints.saving[0]
            for name in self._checkpoints.names_in(folder) - set(kept):
                # One from a later step is another run's.
                if (step := step_of(name)) is not None and step <= self._runner.iter:
                    self._checkpoints.remove(folder, name)


def save_between_steps(runner: Runner, location: str, name: str) -> None:
    has_schedules, meta = (
        runner.param_schedulers is not None,
        dict(epoch=runner.epoch, iter=runner.iter),
    )
    runner.save_checkpoint(location, name, save_param_scheduler=has_schedules, meta=meta)


def refuse_spoilt_weights(model: torch.nn.Module, step: int) -> None:
    """An update can overflow although its gradients were finite."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trained:
        return
    finite = torch.stack([parameter.isfinite().all() for parameter in trained.values()]).tolist()
    if not all(finite):
        raise SpoiltWeights(
            f'{list(trained)[finite.index(False)]} is not finite by step {step + 1}'
        )
