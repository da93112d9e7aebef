"""Keeps a second job out of a folder on an object store, which has no locks.

The job that holds the folder writes a file there again and again. See docs/records.md.
"""

import json
import os
import threading
import time
import uuid
from contextlib import suppress

from mmengine.fileio import BaseStorageBackend

from mmext.core.errors import check_format, error_line
from mmext.monitor.records import liveness

from .folder import FolderInUse

_FORMAT = 1
RENEWAL = 5.0  # Seconds.
_MISSED_RENEWALS = 4  # After which a job on another machine counts as dead.


class Lease:
    """Raises ``FolderInUse`` if a living job holds the file at ``path``."""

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
