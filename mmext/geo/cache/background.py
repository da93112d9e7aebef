"""This process's threads that bring blocks into the cache before they are needed."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from mmext.geo.io.network import BackgroundThread

Job = Callable[[], None]


class Background:
    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition()
        self._threads = self._busy = 0

    def add(self, urgent: Sequence[Job], later: Sequence[Job], threads: int) -> None:
        with self._changed:
            self._jobs.extendleft(urgent)
            self._jobs.extend(later)
            while self._threads < min(threads, self._busy + len(self._jobs)):
                BackgroundThread(target=self._work, name='mmext-read-ahead', daemon=True).start()
                self._threads += 1
            self._changed.notify(len(urgent) + len(later))

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs)
                job = self._jobs.popleft()
                self._busy += 1
            with suppress(Exception):  # Whoever needs the block will meet the error, and report it.
                job()
            del job  # Or an idle thread would keep its cache alive.
            with self._changed:
                self._busy -= 1

    def stop(self, patience: float = 20) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        with self._changed:
            self._jobs.clear()
            while self._busy and patience > 0:
                self._changed.wait(0.01)
                patience -= 0.01


@cache
def _of_process(pid: int) -> Background:
    return Background()


def background() -> Background:
    return _of_process(os.getpid())


# GDAL is torn down as the process exits, which would crash a thread that is still inside it.
atexit.register(lambda: background().stop())
