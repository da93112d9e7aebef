"""The life of a job's cache file.

Every process that opens the file holds a shared ``flock`` on it, which the kernel drops however
the process ends. A file that nobody holds is a leftover, and anyone of the same user removes it.
"""

import fcntl
import os
import secrets
from contextlib import suppress
from pathlib import Path

from mmext.core.machine import boot_id
from mmext.dist.store import agree

_TOKEN = secrets.token_hex(12)


def job_file(folder: Path) -> Path:
    """The same path for a job's ranks on one machine, and for nobody else."""
    job = agree('job', f'{_TOKEN}-{os.getpid()}')
    return folder / f'mmext-cache-{job}-{boot_id()}'  # Machines may share a network disk.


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
    """Stop holding the file. Closing ``fd`` would not do that, since forked workers share its lock."""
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
