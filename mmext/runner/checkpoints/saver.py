"""The checkpoints that the runner writes itself: by the clock, and when the job is stopped."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from mmext.upstream.checkpoint_hook import after_each_save, checkpoint_hooks, local_folder
from mmext.upstream.patches import Patches
from mmext.upstream.runners import as_on_rank_0

from .writing import OWN_NAME, POINTER, remove_partial_files, whole_or_absent


class Saver:
    """Writes ``step_N.pth``, and removes it once two newer checkpoints of any kind are safe.

    Args:
        moment: Tells the points of training apart. The same point is not saved twice.
        resumed: The checkpoint that the run goes on from.
    """

    def __init__(
        self,
        runner: Runner,
        patches: Patches,
        minutes: float | None,
        moment: Callable[[], tuple],
        resumed: str | None,
    ) -> None:
        self._runner, self._minutes, self._moment = runner, minutes, moment
        self._folder, self._pointer = Path(local_folder(runner)), Path(runner.work_dir, POINTER)
        self._saved_moment: tuple | None = None
        self._saved_time = time.monotonic()
        self._newest, self._before_newest = resumed or '', ''
        for hook in checkpoint_hooks(runner):
            after_each_save(patches, hook, partial(self._hook_has_saved, hook))
        if runner.rank == 0:
            remove_partial_files(self._folder)

    def is_due(self) -> bool:
        waited = time.monotonic() - self._saved_time
        # Only rank 0's clock counts: the other ranks do not wait while it writes.
        return self._runner.rank == 0 and self._minutes is not None and waited >= 60 * self._minutes

    def save(self) -> str | None:
        """Call this on every rank, between steps. Returns the checkpoint's path, if there is one."""
        runner = self._runner
        # A run that was started without --resume by mistake must not take the earlier run's place.
        if not (runner.iter or self._newest) and as_on_rank_0(self._pointer.exists()):
            return None
        if self._moment() != self._saved_moment:
            path = self._folder / f'step_{runner.iter}.pth'
            runner.logger.info(f'Saving checkpoint {path}')
            runner.save_checkpoint(
                str(self._folder),
                path.name,
                save_param_scheduler=runner.param_schedulers is not None,
                meta=dict(epoch=runner.epoch, iter=runner.iter),
            )
            if runner.rank == 0:
                with whole_or_absent(self._pointer) as pointer:
                    pointer.write_text(str(path))
            self._has_saved(str(path))
        return self._newest

    def _hook_has_saved(self, hook: CheckpointHook) -> None:
        if hook.save_optimizer and hook.save_param_scheduler:
            self._has_saved(hook.last_ckpt)

    def _has_saved(self, path: str) -> None:
        if path != self._newest:
            self._before_newest, self._newest = self._newest, path
        self._saved_moment, self._saved_time = self._moment(), time.monotonic()
        kept = os.path.basename(self._newest), os.path.basename(self._before_newest)
        # A filename_tmpl may give CheckpointHook the same names, and then the hook removes files.
        hooks_names = (hook.filename_tmpl.format(0) for hook in checkpoint_hooks(self._runner))
        if self._runner.rank == 0 and not any(map(OWN_NAME.fullmatch, hooks_names)):
            for old in self._folder.glob('step_*.pth'):
                match = OWN_NAME.fullmatch(old.name)
                # One from a later step is another run's.
                if match and int(match[1]) <= self._runner.iter and old.name not in kept:
                    old.unlink()
