"""A job's cache file: its creation and removal, the locks on its bytes, and its counters.

Every process that opens the file holds a shared ``flock`` on it, which the kernel drops however
the process ends. A file that nobody holds is a leftover, and anyone of the same user removes it.
A lock on bytes also ends with its process, and nobody waits for one.
"""

import fcntl
import mmap
import os
import struct
import threading
from collections.abc import Hashable
from contextlib import suppress
from enum import IntEnum
from hashlib import blake2b
from pathlib import Path

import numpy as np
import psutil

from mmext.core.processes import boot_id
from mmext.dist.env import job_env
from mmext.dist.store import job_store

_TOKEN = blake2b(job_env.launcher().encode(), digest_size=12).hexdigest()
# Locks on bytes past the end of any file stand for counter rows and for claims on blocks.
ROW_LOCKS, _CLAIM_LOCKS = 1 << 59, 1 << 60
_FLOCK = struct.Struct('hhqqi4x')  # Linux's struct flock: type, whence, start, length, pid.


def job_file(folder: Path, by_launcher: bool = False) -> Path:
    """The same path for a job's ranks on one machine, and for nobody else.

    Args:
        by_launcher: All that one process has started count as a job, even with no process group.
    """
    job = job_store().agree('job', _TOKEN if by_launcher else f'{_TOKEN}-{os.getpid()}')
    path = folder / f'mmext-cache-{job}-{boot_id()}'  # Machines may share a network disk.
    if by_launcher:
        _remove_if_unheld(path)  # It may have started an earlier job, which was killed.
    return path


def join(path: Path) -> int:
    """Open or create the file, and hold it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in path.parent.glob('mmext-cache-*'):
        if other != path:
            _remove_if_unheld(other)
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if os.fstat(fd).st_uid != os.geteuid():
            os.close(fd)
            raise PermissionError(f'{path} belongs to another user: choose another cache.dir')
        fcntl.flock(fd, fcntl.LOCK_SH)
        if os.fstat(fd).st_nlink:
            return fd
        os.close(fd)  # It was removed as a leftover before the lock was ours.


def leave(path: Path, fd: int) -> None:
    """Release the file. Closing ``fd`` would not do that, since forked workers share its lock."""
    fcntl.flock(fd, fcntl.LOCK_UN)
    _remove_if_unheld(path)


def _remove_if_unheld(path: Path) -> None:
    with suppress(OSError):  # Held, gone already, or another user's.
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stat = os.fstat(fd)
            if stat.st_uid == os.geteuid() and stat.st_nlink:
                path.unlink()
        finally:
            os.close(fd)


def try_lock(fd: int, start: int, length: int = 1) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock(fd: int, start: int, length: int = 1) -> None:
    fcntl.lockf(fd, fcntl.LOCK_UN, length, start)


class Claims:
    """Says who is decoding a block, so that no other thread on the machine does so too."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._threads: dict[Hashable, int] = {}  # File locks do not exclude a process's threads.

    def take(self, key: Hashable) -> bool:
        me = threading.get_ident()
        if self._threads.setdefault(key, me) != me:
            return False
        if try_lock(self._fd, _byte_of(key)):
            return True
        del self._threads[key]
        return False

    def release(self, key: Hashable) -> None:
        unlock(self._fd, _byte_of(key))
        del self._threads[key]

    def holder_is_suspended(self, key: Hashable) -> bool:
        question = _FLOCK.pack(fcntl.F_WRLCK, 0, _byte_of(key), 1, 0)
        *_, pid = _FLOCK.unpack(fcntl.fcntl(self._fd, fcntl.F_GETLK, question))
        try:
            status = psutil.Process(pid).status() if pid > 0 else None
        except psutil.Error:
            return False
        return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def _byte_of(key: Hashable) -> int:
    return _CLAIM_LOCKS + hash(key) % _CLAIM_LOCKS


class Count(IntEnum):
    HITS = 1
    MISSES = 2
    STORED = 3


ROW_BYTES = 8 * (1 + len(Count))


class CacheCounters:
    """The cache's counters. Each process makes its own instance, which writes to a separate row.

    A total is the sum of a column. The ring's head is the highest of a column, so a process that
    wakes after a long stop cannot move it back.
    """

    def __init__(self, fd: int, rows: int) -> None:
        self._lock = threading.Lock()
        # A store to a mapped page that a full disk cannot back would be a bus error.
        os.posix_fallocate(fd, 0, rows * ROW_BYTES)
        # Through the mapping, an aligned number is read and written whole.
        memory = mmap.mmap(fd, rows * ROW_BYTES)
        self._columns: np.ndarray = np.ndarray((1 + len(Count), rows), np.int64, memory)
        self._heads = self._columns[0]
        # A row keeps the counts of its previous process. None if live processes hold all rows.
        self.row = next((row for row in range(rows) if try_lock(fd, ROW_LOCKS + row)), None)

    def head(self) -> int:
        with self._lock:  # Also keeps a CPU from reading the head before the block that it checks.
            return self._heads.item(self._heads.argmax())

    def move_head(self, head: int) -> None:
        with self._lock:
            self._heads[self.row] = head

    def total(self, count: Count) -> int:
        return int(self._columns[count].sum())

    def add(self, count: Count, amount: int = 1) -> None:
        with self._lock:
            if self.row is not None:
                self._columns[count, self.row] += amount
