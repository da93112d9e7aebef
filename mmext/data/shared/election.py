"""Lets the first rank of a machine to arrive fill a file that all its ranks then open.

No rank waits for one that has yet to come. The others wait on a lock, which ends with its holder.
"""

import fcntl
import os
from collections import Counter
from collections.abc import Callable
from itertools import count

from mmext.core.machine import boot_id
from mmext.core.memory_file import MemoryFile
from mmext.dist.store import agree

from .packing import is_concluded

# A dataset that is built a second time may find its files changed, so it gets a new election.
_elections: Counter = Counter()


def once_a_machine(key: str, fill: Callable[[MemoryFile], None]) -> MemoryFile:
    _elections[key] += 1
    # Ranks reach each other's files through /proc, so each container with its own is a machine.
    machine = f'{boot_id()}-{os.stat("/proc/self/ns/pid").st_ino}'
    attempts = (f'index/{machine}/{key}/{_elections[key]}/{number}' for number in count())
    while True:
        own = MemoryFile.create('mmext-index')
        fcntl.lockf(own.fd, fcntl.LOCK_EX)
        try:
            offer = f'/proc/{os.getpid()}/fd/{own.fd} {os.fstat(own.fd).st_ino}'
            elected = agree(next(attempts), offer)
            if elected == offer:
                fill(own)
                return own
        finally:
            fcntl.lockf(own.fd, fcntl.LOCK_UN)
        if theirs := _wait_for(*elected.split()):
            return theirs


def _wait_for(path: str, inode: str) -> MemoryFile | None:
    """None if that rank has died, has given up, or has dropped its dataset since."""
    try:
        if not os.readlink(path).startswith('/memfd:mmext-index'):
            return None
        file = MemoryFile(os.open(path, os.O_RDONLY))
    except OSError:
        return None
    if os.fstat(file.fd).st_ino != int(inode):
        return None
    fcntl.lockf(file.fd, fcntl.LOCK_SH)
    fcntl.lockf(file.fd, fcntl.LOCK_UN)
    return file if is_concluded(file) else None
