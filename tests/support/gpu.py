"""Stands in for the one seam that tests replace: the GPU probe."""

import time

from mmext.core.sizes import GIB
from mmext.memory.device import DeviceMemory


class FakeProbe:
    """Keeps a peak as torch's allocator does: the most allocated since the last reset."""

    index = 0

    def __init__(self):
        self.held = self._peak = 1 * GIB
        self.reserved, self.total, self.outside = 3 * GIB, 16 * GIB, GIB // 2
        self.retries, self.visible, self.contexts = 0, 1, []
        self.history_started = False

    def use(self, size):
        """Allocate ``size`` for a moment."""
        self._peak = max(self._peak, self.held + size)
        self.reserved = max(self.reserved, self._peak)

    def allocated(self):
        return self.held

    def peak(self):
        return max(self._peak, self.held)

    def reset_peak(self):
        self._peak = self.held

    def memory(self):
        free = self.total - self.reserved - self.outside
        return DeviceMemory(self.held, self.reserved, self.peak(), self.retries, free, self.total)

    def visible_count(self):
        return self.visible

    def other_contexts(self):
        return self.contexts

    def mark(self):
        return time.perf_counter()

    def seconds_between(self, start, end):
        return end - start

    def synchronize(self):
        pass

    def start_history(self):
        self.history_started = True

    def stop_history(self):
        pass

    def dump_snapshot(self, path):
        with open(path, 'wb') as file:
            file.write(b'snapshot')
