"""How much memory this machine, or this container, has."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

# Folder under /sys/fs/cgroup, limit file, usage file, and the prefix of the keys in memory.stat.
_CGROUP_V1 = ('memory', 'memory.limit_in_bytes', 'memory.usage_in_bytes', 'total_')
_CGROUP_V2 = ('', 'memory.max', 'memory.current', '')
# The kernel gives these up before it kills. Images that each epoch reads again are active files.
_RECLAIMABLE = ('inactive_file', 'active_file', 'slab_reclaimable')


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
