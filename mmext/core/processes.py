"""This machine and this process, as Linux shows them: memory, identity, and ending cleanly."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from .sizes import MIB

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Folder under /sys/fs/cgroup, limit file, usage file, and the prefix of the keys in memory.stat.
_CGROUP_V1 = ('memory', 'memory.limit_in_bytes', 'memory.usage_in_bytes', 'total_')
_CGROUP_V2 = ('', 'memory.max', 'memory.current', '')
# The kernel gives these up before it kills. Images that each epoch reads again are active files.
_RECLAIMABLE = ('inactive_file', 'active_file', 'slab_reclaimable')


def end_process_tree(status: int) -> NoReturn:
    """End this process and its descendants at once, from any thread or signal handler."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    with suppress(OSError, RuntimeError):  # A signal may have interrupted a write to the stream.
        sys.stdout.flush()
    os._exit(status)


def die_with_parent() -> None:
    """Have Linux kill this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


@cache
def keep_freed_memory() -> None:
    """glibc would hand one batch's memory back to the kernel, and fault it in again for the next."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 * MIB)


class HostMemory(NamedTuple):
    limit: int
    available: int


def host_memory(root: Path = Path('/')) -> HostMemory:
    """The tightest of the machine's memory and the limits of this process's control groups."""
    machine = psutil.virtual_memory()
    bounds = [HostMemory(machine.total, machine.available), *_cgroup_bounds(root)]
    return HostMemory(min(b.limit for b in bounds), min(b.available for b in bounds))


def _cgroup_bounds(root: Path) -> Iterator[HostMemory]:
    membership = root / 'proc/self/cgroup'
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(':', 2)
        if controllers and 'memory' not in controllers.split(','):
            continue
        mount, limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip('/'))
        # Slurm limits a parent of the task's group, and Docker mounts the group as the root.
        for level in (group, *group.parents):
            folder = root / 'sys/fs/cgroup' / mount / level
            try:
                limit = int((folder / limit_file).read_text())
                used = int((folder / usage_file).read_text())
            except (OSError, ValueError):  # No such group here, or the limit is 'max'.
                continue
            stat = folder / 'memory.stat'
            words = stat.read_text().split() if stat.exists() else []
            sizes = dict(zip(words[::2], words[1::2], strict=True))
            used -= sum(int(sizes.get(prefix + key, 0)) for key in _RECLAIMABLE)
            yield HostMemory(limit, max(0, limit - used))


def boot_id() -> str:
    """Tells machines apart. Containers on one machine share it."""
    return Path('/proc/sys/kernel/random/boot_id').read_text()[:8]


def fate_of(process: psutil.Process | int) -> str:
    """'dead', 'stopped', or nothing for one that runs."""
    try:
        status = (psutil.Process(process) if isinstance(process, int) else process).status()
    except psutil.NoSuchProcess:
        return 'dead'
    return {psutil.STATUS_STOPPED: 'stopped', psutil.STATUS_ZOMBIE: 'dead'}.get(status, '')
