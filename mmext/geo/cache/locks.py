"""Locks on bytes of the cache's file. They end with their process, and none is ever waited for."""

import fcntl
import struct
import threading
from collections.abc import Hashable

import psutil

# Locks on bytes past the end of any file stand for other things.
ROW_LOCKS, _CLAIM_LOCKS = 1 << 59, 1 << 60
_FLOCK = struct.Struct('hhqqi4x')  # Linux's struct flock: type, whence, start, length, pid.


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
