"""Keeps a second process out of a folder. The lock ends with its process, however that dies."""

import errno
import fcntl
import os
from pathlib import Path
from weakref import WeakSet


class FolderLock:
    """Raises ``BlockingIOError`` if another holds it. On a disk without locks, it holds nothing."""

    def __init__(self, file: Path) -> None:
        # A colleague's job may have left the file, and reading it is enough to lock it.
        self._file = file.open('r' if file.exists() and not os.access(file, os.W_OK) else 'a')
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EAGAIN:
                self._file.close()
                raise
        _held.add(self)

    def close(self) -> None:
        self._file.close()


_held: WeakSet[FolderLock] = WeakSet()


def _leave_to_parent() -> None:
    """A DataLoader's worker outlives a killed parent by seconds, and would hold its locks."""
    for lock in _held:
        lock.close()


os.register_at_fork(after_in_child=_leave_to_parent)
