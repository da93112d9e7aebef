"""A folder of checkpoints on an object store, to which a thread uploads while training goes on."""

import json
import os
import shutil
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from mmengine.fileio import BaseStorageBackend

from mmext.compat.object_stores import FsspecBackend
from mmext.core.atomic_write import atomic_write
from mmext.core.errors import check_format, error_line
from mmext.core.storage import StorageRetry
from mmext.dist.siblings import unfinished_saves
from mmext.monitor.records import liveness

from .folder import LOCK, POINTER, Folder, FolderInUse

SCRATCH = '.transfers.{}'  # In the work folder, for files on their way to or from a store.
# More uploads than this make training wait, or a slow line would fill the disk. A new best score
# alone saves three times in a row.
_MOST_WAITING = 3
_NO_ROOM = (
    'Checkpoints wait in the work folder for their upload: make room, and go on with --resume.'
)
_FORMAT = 1
RENEWAL = 5.0  # Seconds.
_MISSED_RENEWALS = 4  # After which a job on another machine counts as dead.


class RemoteFolder(Folder):
    """Changes reach the store in their order, and none follows one that has failed.

    So ``last_checkpoint`` names only a file that has arrived, and only then does an old one go.
    """

    def __init__(
        self, location: str, backend: BaseStorageBackend, work_dir: str, storage: StorageRetry
    ) -> None:
        self.location, self.backend, self._storage = location, backend, storage
        self._scratch = Path(work_dir, SCRATCH.format(uuid.uuid4().hex))
        self._thread = ThreadPoolExecutor(1, 'mmext-upload')
        self._uploads: deque[Future] = deque()
        self._error: Exception | None = None
        self._lease: Lease | None = None
        self._names: set[str] | None = None  # As they will be once all changes have arrived.
        self._copies: dict[str, Path] = {}  # Of the files that were last written or fetched.

    def names(self) -> set[str]:
        if self._names is None:
            try:
                self._names = set(self.backend.list_dir_or_file(self.location, list_dir=False))
            except FileNotFoundError:
                self._names = set()
        return self._names

    def has(self, name: str) -> bool:
        return self.backend.exists(self.path(name))

    def fetch(self, name: str) -> Path:
        if name not in self._copies:
            self.wait()
            if not self.has(name):
                raise FileNotFoundError(f'there is no checkpoint at {self.path(name)}')
            with self._new_copy(name) as file:
                file.write_bytes(self.backend.get(self.path(name)))
        return self._copies[name]

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        while len(self._uploads) >= _MOST_WAITING:
            self._uploads.popleft().result()
        self._raise_if_failed()
        with self._new_copy(name) as file:
            yield file
        copy = self._copies[name]
        self._uploads.append(self._later(lambda: self._put(copy.read_bytes(), name)))
        self.names().add(name)

    @contextmanager
    def _new_copy(self, name: str) -> Iterator[Path]:
        """Only the newest stays on the disk, where a score threshold may yet be added to it."""
        self._scratch.mkdir(exist_ok=True)
        copy = self._scratch / f'{uuid.uuid4().hex[:8]}-{Path(name).name}'
        with atomic_write(copy, _NO_ROOM) as file:
            yield file
        self.drop_copies()
        self._copies[name] = copy

    def drop_copies(self) -> None:
        while self._copies:
            self._thread.submit(self._copies.popitem()[1].unlink)  # After its upload.

    def pointer(self) -> str:
        if POINTER not in self.names():
            return ''
        return self.backend.get(self.path(POINTER)).decode(errors='replace').strip()

    def point_to(self, path: str) -> None:
        self._later(lambda: self._put(path.encode(), POINTER))
        self.names().add(POINTER)

    def remove(self, name: str) -> None:
        if name in self.names():
            self._later(lambda: self._remove(name))
            self.names().remove(name)

    def copy(self, name: str, subfolder: str) -> None:
        source, target = self.path(name), self.path(f'{subfolder}/{name}')
        if isinstance(self.backend, FsspecBackend):
            self._later(lambda: self.backend.copyfile(source, target))
        else:  # Few of MMEngine's backends can copy.
            self._later(lambda: self.backend.put(self.backend.get(source), target))

    def move(self, name: str, subfolder: str) -> None:
        self.copy(name, subfolder)
        self.remove(name)

    def _put(self, content: bytes, name: str) -> None:
        self.backend.put(content, self.path(name))

    def _remove(self, name: str) -> None:
        if self.has(name):  # A user may have tidied up.
            self.backend.remove(self.path(name))

    def _later(self, change: Callable[[], None]) -> Future:
        def checked() -> None:
            if self._lease:
                self._lease.check()
            change()

        def attempt() -> None:
            try:
                if not self._error:
                    self._storage.call(checked, self.location)
            except Exception as error:  # Each store has errors of its own.
                self._error = error

        unfinished_saves.add(queued := self._thread.submit(attempt))
        queued.add_done_callback(unfinished_saves.discard)
        return queued

    def wait(self) -> None:
        self._thread.submit(self._uploads.clear).result()
        self._raise_if_failed()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def _raise_if_failed(self) -> None:
        if self._error:
            raise OSError(
                f'{self.location} could not be written ({error_line(self._error)}). Its earlier '
                'checkpoints are whole: once it can be written again, go on with --resume.'
            ) from self._error

    def lock(self) -> None:
        self._lease = Lease(self.backend, self.path(LOCK))

    def close(self) -> None:
        self._thread.shutdown()
        if self._lease:
            self._lease.end()
        shutil.rmtree(self._scratch, ignore_errors=True)


class Lease:
    """Keeps a second job out of a folder on an object store, which has no locks.

    The job that holds the folder writes the file at ``path`` again and again: see docs/records.md.
    Raises ``FolderInUse`` if a living job holds it.
    """

    def __init__(self, backend: BaseStorageBackend, path: str) -> None:
        self._backend, self._path, self._holder = backend, path, uuid.uuid4().hex
        try:
            self._outwait(self._read())
            self._write()
        except ValueError:
            raise
        except Exception as error:  # Each store has errors of its own.
            raise OSError(
                f'{os.path.dirname(path)} cannot be written ({error_line(error)}): check that the '
                "bucket exists, and this machine's credentials for it"
            ) from error
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._renew, daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Another job takes the folder over if this one has been suspended or cut off for long."""
        if (record := self._read()) and record['holder'] != self._holder:
            raise FolderInUse(os.path.dirname(self._path))

    def end(self) -> None:
        self._ended.set()
        self._thread.join()
        with suppress(Exception):  # The next job then has to see it run out.
            self.check()
            self._backend.remove(self._path)

    def _outwait(self, record: dict | None) -> None:
        deadline = time.monotonic() + _MISSED_RENEWALS * RENEWAL
        while record and liveness.is_alive(record, record['time']):
            is_here = record['place'] == liveness.whoami()['place']
            if is_here or (latest := self._read()) not in (record, None):
                raise FolderInUse(os.path.dirname(self._path))
            if latest is None or time.monotonic() > deadline:
                return
            time.sleep(RENEWAL / 5)

    def _renew(self) -> None:
        while not self._ended.wait(RENEWAL):
            with suppress(Exception):  # The next upload says what is wrong.
                self.check()
                self._write()

    def _read(self) -> dict | None:
        try:
            if not self._backend.exists(self._path):
                return None
            record = json.loads(self._backend.get(self._path))
        except (FileNotFoundError, json.JSONDecodeError):  # Not every backend writes all at once.
            return None
        check_format(record['format'], _FORMAT, self._path)
        return record

    def _write(self) -> None:
        record = dict(format=_FORMAT, holder=self._holder, time=time.time(), **liveness.whoami())
        self._backend.put(json.dumps(record).encode(), self._path)
