"""Makes MMEngine's CheckpointHook keep an old checkpoint until the new one is written."""

import os
from collections.abc import Callable

from mmengine.fileio import BaseStorageBackend
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from .patches import Patches


def checkpoint_hooks(runner: Runner) -> list[CheckpointHook]:
    return [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]


def is_local(path: str, backend_args: dict | None = None) -> bool:
    return '://' not in str(path) and (backend_args or {}).get('backend', 'local') == 'local'


def local_folder(runner: Runner) -> str:
    """Where the hook saves, also before it has started. The work folder if that is not a disk."""
    for hook in checkpoint_hooks(runner):
        folder, name = hook.out_dir, os.path.basename(runner.work_dir)
        if folder and folder != runner.work_dir and is_local(folder, hook.backend_args):
            has_started = 'file_backend' in vars(hook)  # It then adds the name to out_dir.
            return os.path.abspath(folder if has_started else os.path.join(folder, name))
    return runner.work_dir


class _HoldsRemovals:
    """Stands in for a file backend, and only lists what it is asked to remove."""

    def __init__(self, backend: BaseStorageBackend) -> None:
        self._backend = backend
        self.paths: list[str] = []
        self.remove = self.paths.append

    def __getattr__(self, name: str) -> object:
        return getattr(self._backend, name)


def remove_after_saving(patches: Patches, hook: CheckpointHook) -> None:
    def save_first(save: Callable, *args: object) -> None:
        held = _HoldsRemovals(hook.file_backend)
        with Patches() as while_saving:
            while_saving.set(hook, 'file_backend', held)
            save(*args)
        best = vars(hook).get('best_ckpt_path_dict', {}).values()
        for path in set(held.paths) - {hook.last_ckpt, vars(hook).get('best_ckpt_path'), *best}:
            hook.file_backend.remove(path)

    patches.wrap(hook, '_save_checkpoint', save_first)
    patches.wrap(hook, '_save_best_checkpoint', save_first)


def after_each_save(patches: Patches, hook: CheckpointHook, action: Callable[[], None]) -> None:
    """Call ``action`` whenever the hook has written a checkpoint and named it in last_checkpoint."""

    def save_and_act(save: Callable, *args: object, **kwargs: object) -> None:
        save(*args, **kwargs)
        action()

    patches.wrap(hook, '_save_checkpoint_with_step', save_and_act)


def follow_moved_folder(runner: Runner) -> None:
    """A checkpoint names the best one by its old path, which the hook would later remove."""
    hub = runner.message_hub
    for key, path in list(hub.runtime_info.items()):
        if key.startswith('best_ckpt') and isinstance(path, str) and is_local(path):
            hub.update_info(key, os.path.join(local_folder(runner), os.path.basename(path)))
