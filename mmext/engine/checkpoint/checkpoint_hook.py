"""MMEngine's CheckpointHook, made to remove an old checkpoint only once the new one is safe."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner


class _HeldRemovals:
    """Stands in for the hook's backend during a save. It lists removals, and asks no store."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.remove, self.join_path = self.paths.append, os.path.join

    def isfile(self, path: str) -> bool:
        return True  # It may still be waiting for its upload.


class SafeCheckpointHook(CheckpointHook):
    """Saves through ``runner.checkpoints``, which only ``ResilientRunner`` has."""

    _held = _HeldRemovals()  # Each hook gets its own as training begins.

    def before_train(self, runner: Runner) -> None:
        """In place of the stock method, which takes any s3:// for Petrel and knows no gs://."""
        folder = runner.checkpoints.folder_of(self)
        self.out_dir = folder.location
        self.file_backend = self.file_client = folder.backend
        runner.logger.info(f'Checkpoints will be saved to {self.out_dir}.')

        hub, keys = runner.message_hub, self.key_indicators if self.save_best else []
        # The paths are those of the resumed checkpoint, whose folder may have been another.
        for key in [key for key in hub.runtime_info if key.startswith('best_ckpt')]:
            hub.update_info(key, folder.path(os.path.basename(hub.get_info(key))))
        if len(keys) == 1:
            if not self._is_best_by(keys[0], hub.get_info('best_ckpt')):  # save_best was edited.
                hub.pop_info('best_ckpt', None)
                hub.pop_info('best_score', None)
            self.best_ckpt_path = hub.get_info('best_ckpt')
        elif keys:
            self.best_ckpt_path_dict = {key: hub.get_info(f'best_ckpt_{key}') for key in keys}

        most = self.max_keep_ckpts
        steps = hub.get_info('keep_ckpt_ids', []) if most > 0 else []
        self.keep_ckpt_ids = deque(steps, max(most, 0))
        self._held = _HeldRemovals()
        self._held.paths += map(self.filename_tmpl.format, steps[:-most])

    @property
    def going(self) -> set[str]:
        """The checkpoints that go once the save that is under way has ended."""
        return set(map(os.path.basename, self._held.paths))

    def forget_after(self, runner: Runner) -> None:
        """Training has gone back, and the checkpoints past its new place are about to go."""
        last = runner.epoch if self.by_epoch else runner.iter
        steps = [step for step in self.keep_ckpt_ids if step <= last]
        self.keep_ckpt_ids, self.last_ckpt = deque(steps, self.keep_ckpt_ids.maxlen), None
        runner.message_hub.update_info('keep_ckpt_ids', steps)

    def _is_best_by(self, metric: str, path: str | None) -> bool:
        name, start = os.path.basename(path or ''), f'best_{metric}_'.replace('/', '_')
        endings = [self.filename_tmpl.format(int(n)) for n in re.findall(r'\d+', name)]
        # bbox_mAP_50 starts as bbox_mAP does. No ending fits if filename_tmpl or by_epoch was edited.
        is_longer = name.endswith(tuple(endings)) and name.removeprefix(start) not in endings
        return metric == 'auto' or (name.startswith(start) and not is_longer)

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict) -> None:
        with self._saving_first(runner):
            super()._save_checkpoint_with_step(runner, step, meta)
            is_complete = self.save_optimizer and self.save_param_scheduler
            folder = runner.checkpoints.folder_of(self)
            runner.checkpoints.mark_newest(folder, self.last_ckpt, is_complete)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict) -> None:
        if 'file_backend' in vars(self):  # A validation without training saves nothing.
            with self._saving_first(runner):
                super()._save_best_checkpoint(runner, metrics)

    @contextmanager
    def _saving_first(self, runner: Runner) -> Iterator[None]:
        backend, self.file_backend = self.file_backend, self._held
        try:
            yield
        finally:
            self.file_backend = backend
        best = vars(self).get('best_ckpt_path_dict', {}).values()
        kept = filter(None, [self.last_ckpt, vars(self).get('best_ckpt_path'), *best])
        old = self.going - set(map(os.path.basename, kept))
        self._held.paths.clear()
        for name in old if runner.rank == 0 else ():
            runner.checkpoints.remove(runner.checkpoints.folder_of(self), name)

    def _publish_model(self, runner: Runner, ckpt_path: str) -> None:
        folder, name = runner.checkpoints.folder_of(self), os.path.basename(ckpt_path)
        # The best checkpoint may be that of a run in another folder, from which this one went on.
        if runner.rank == 0 and name in folder.names():
            with TemporaryDirectory(dir=runner.work_dir, prefix='.') as scratch:
                (source := Path(scratch, name)).write_bytes(folder.fetch(name).read_bytes())
                super()._publish_model(runner, str(source))
                (published,) = set(Path(scratch).iterdir()) - {source}
                with folder.writing(published.name) as file:
                    file.write_bytes(published.read_bytes())


def checkpoint_hooks(runner: Runner) -> list[CheckpointHook]:
    return [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
