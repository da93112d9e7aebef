"""A folder of checkpoints on a disk. ``remote.py`` has the same for an object store."""

import os
import shutil
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from mmengine.fileio import LocalBackend

from mmext.core.atomic_write import PARTIAL, atomic_write
from mmext.core.folder_lock import FolderLock

POINTER = 'last_checkpoint'  # MMEngine's file with the path of the newest checkpoint.
LOCK = '.mmext.lock'
_LOCK_TRIES = 10  # A tenth of a second apart. Another job may only be looking at the lock.
_NO_ROOM = (
    'The earlier checkpoints are whole. Make room for three more than max_keep_ckpts, and go on '
    'with --resume.'
)


class FolderInUse(ValueError):
    def __init__(self, location: str) -> None:
        super().__init__(
            f'another job is training in {location}: wait for it or stop it, or give this job a '
            'work_dir of another name'
        )


class Folder:
    """Files are given by their names in it. Only rank 0 changes it."""

    def __init__(self, location: str) -> None:
        self.location, self.backend = location, LocalBackend()
        self._lock: FolderLock | None = None

    def path(self, name: str) -> str:
        return os.path.join(self.location, name)

    def names(self) -> set[str]:
        return {path.name for path in Path(self.location).glob('*') if path.is_file()}

    def has(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def fetch(self, name: str) -> Path:
        """A file on this machine with its content. Raises ``FileNotFoundError``."""
        (path := Path(self.path(name))).stat()
        return path

    def writing(self, name: str) -> AbstractContextManager[Path]:
        """What is written to the path that this gives appears under ``name``, whole or not at all."""
        os.makedirs(self.location, exist_ok=True)
        return atomic_write(Path(self.path(name)), _NO_ROOM)

    def pointer(self) -> str:
        """Empty if there is none, or if a crash has left nothing of it."""
        if POINTER not in self.names():
            return ''
        return self.fetch(POINTER).read_text(errors='replace').replace('\0', '').strip()

    def point_to(self, path: str) -> None:
        with self.writing(POINTER) as file:
            file.write_text(path)

    def remove(self, name: str) -> None:
        Path(self.path(name)).unlink(missing_ok=True)

    def copy(self, name: str, subfolder: str) -> None:
        with Folder(self.path(subfolder)).writing(name) as file:
            shutil.copy2(self.path(name), file)

    def move(self, name: str, subfolder: str) -> None:
        os.makedirs(self.path(subfolder), exist_ok=True)
        os.rename(self.path(name), self.path(f'{subfolder}/{name}'))

    def wait(self) -> None:
        """Return once all changes so far are safe."""

    @property
    def has_failed(self) -> bool:
        """Whether ``wait`` would raise an error."""
        return False

    def is_locked(self) -> bool:
        try:
            if self.has(LOCK):
                FolderLock(Path(self.path(LOCK))).close()
        except BlockingIOError:
            return True
        return False

    def lock(self) -> None:
        """Keep other jobs out until ``close``, and clear away what a killed one was writing."""
        os.makedirs(self.location, exist_ok=True)
        for _ in range(_LOCK_TRIES):
            with suppress(BlockingIOError):
                self._lock = FolderLock(Path(self.path(LOCK)))
                break
            time.sleep(0.1)
        else:
            raise FolderInUse(self.location)
        for path in Path(self.location).glob(PARTIAL.format('*')):
            path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._lock:
            self._lock.close()
