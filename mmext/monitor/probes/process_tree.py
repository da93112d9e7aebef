"""The RAM that a rank and its workers take."""

import math
import os
import re
import time
from contextlib import suppress
from mmap import PAGESIZE
from pathlib import Path

import psutil

from mmext.core.processes import host_memory
from mmext.core.sizes import KIB

# The kernel walks every page of every process to share them out. That may take this share of a core...
_SHARE_OF_TIME = 0.01
# ...unless a process's resident size, which is quick to read, has moved by this share.
_NOTABLE_CHANGE = 0.02


class TreeGauge:
    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._resident: dict[int, int] = {}  # By process, at the last walk.
        self._sizes: dict[str, int] = {}
        self._due = -math.inf

    def measure(self) -> dict[str, int]:
        """The proportional set size of this process and its descendants, and the heap within it."""
        resident = {}
        for pid in self._family():
            with suppress(OSError):  # It has just ended.
                resident[pid] = int(Path(f'/proc/{pid}/statm').read_bytes().split()[1]) * PAGESIZE
        steady = resident.keys() == self._resident.keys() and all(
            abs(size - self._resident[pid]) <= _NOTABLE_CHANGE * size
            for pid, size in resident.items()
        )
        if not steady or time.monotonic() >= self._due:
            began = time.thread_time()
            self._resident, self._sizes = resident, _walk(list(resident))
            self._due = time.monotonic() + (time.thread_time() - began) / _SHARE_OF_TIME
        return dict(self._sizes, workers=len(resident) - 1, **host_memory()._asdict())

    def _family(self) -> list[int]:
        """psutil would ask every process of the machine for its parent again each time."""
        known, self._parents = self._parents, {}
        for pid in psutil.pids():
            with suppress(psutil.Error):
                self._parents[pid] = known[pid] if pid in known else psutil.Process(pid).ppid()
        family = [os.getpid()]
        for member in family:
            children = (pid for pid, parent in self._parents.items() if parent == member)
            family += [pid for pid in children if pid not in family]
        return family


def _walk(pids: list[int]) -> dict[str, int]:
    """psutil has only the sum, in which a cache that is filling up would look like a leak."""
    pss = heap = 0
    for pid in pids:
        with suppress(OSError):
            text = Path(f'/proc/{pid}/smaps_rollup').read_text()
            sizes = {name: int(n) * KIB for name, n in re.findall(r'(\w+): +(\d+) kB', text)}
            pss += sizes.get('Pss', 0)
            heap += sizes.get('Pss_Anon', sizes.get('Anonymous', 0))  # The first since Linux 5.3.
    return dict(pss=pss, heap=heap)
