"""The cache's running numbers, which need no lock: each process writes only a row of its own.

A total is the sum of a column. The ring's head is the highest of a column, so a process that wakes
after a long stop cannot move it back.
"""

import mmap
import os
import threading
from enum import IntEnum

import numpy as np

from .locks import ROW_LOCKS, try_lock


class Count(IntEnum):
    HITS = 1
    MISSES = 2
    STORED = 3


ROW_BYTES = 8 * (1 + len(Count))


class Ledger:
    """Make a new one in each process."""

    def __init__(self, fd: int, rows: int) -> None:
        self._lock = threading.Lock()
        # A store to a mapped page that a full disk cannot back would be a bus error.
        os.posix_fallocate(fd, 0, rows * ROW_BYTES)
        # Through the mapping, an aligned number is read and written whole.
        memory = mmap.mmap(fd, rows * ROW_BYTES)
        self._columns: np.ndarray = np.ndarray((1 + len(Count), rows), np.int64, memory)
        self._heads = self._columns[0]
        # It takes over an ended process's numbers. None if living ones hold all the rows.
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
