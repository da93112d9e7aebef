"""The checkpoint that a work folder stands for."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmext.core.tokens import without_tokens

from .folder import POINTER, Folder


def checkpoint_of(given: str) -> str:
    """A file as it is given. For a work folder, its best checkpoint or else its last."""
    return _best_or_last(given) if os.path.isdir(given) else existing_checkpoint(given)


def existing_checkpoint(path: str) -> str:
    if '://' not in path and not os.path.isfile(path):
        raise FileNotFoundError(f'there is no checkpoint at {os.path.abspath(path)}')
    if os.path.basename(path) == POINTER:
        raise ValueError(f'{path} only names a checkpoint: give the .pth file that it names')
    return path


def _best_or_last(work_dir: str) -> str:
    place, _, last = Folder(work_dir).pointer().rpartition('/')
    names = Folder(work_dir).names()
    if last in names or not last:  # Also after the folder has been moved.
        place = work_dir
    else:  # The hook has an out_dir.
        names = _names_in(place)
    best = sorted(name for name in names if name.startswith('best_') and name.endswith('.pth'))
    if len(best) > 1:
        raise ValueError(f'{place} has several best checkpoints, {best}: name one of them')
    if not best and last not in names:
        lacking = (
            f'has lost its last checkpoint, {place}/{last}' if last else 'has no checkpoint yet'
        )
        raise FileNotFoundError(
            f'{work_dir} {lacking}: give a .pth file, or the folder of a training run'
        )
    return os.path.join(place, *best or [last])


def _names_in(place: str) -> set[str]:
    from mmext.compat.object_stores import remote_backend

    if backend := remote_backend(place):
        return set(backend.list_dir_or_file(place, list_dir=False))
    return Folder(place).names()


@contextmanager
def local_copy(path: str) -> Iterator[Path]:
    if '://' not in path:
        yield Path(path)
        return
    from mmext.compat.object_stores import remote_backend

    backend = remote_backend(path)
    assert backend is not None
    with tempfile.TemporaryDirectory() as folder:
        try:
            (file := Path(folder, 'model.pth')).write_bytes(backend.get(path))
        except OSError as error:
            raise OSError(without_tokens(f'{path} cannot be fetched: {error}')) from None
        yield file
