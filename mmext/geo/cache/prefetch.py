"""Brings the blocks of the next tiles into the cache, on threads, before they are needed."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise

import numpy as np
from torch import distributed
from torch.utils.data import get_worker_info

from mmext.core.memory_file import MemoryFile
from mmext.dist.env import job_env
from mmext.geo.io.grid import Window
from mmext.geo.io.network import AT_ONCE, BackgroundThread

from .blocks import BlockCache
from .reader import BLOCK_HEIGHT, BLOCK_WIDTH, DECODED_BYTES, PIXEL_BYTES, REMOTE, SceneReader

Job = Callable[[], None]
Locate = Callable[[int], tuple[SceneReader, Window]]

_SCALE = 1 << 20  # A share is stored as an integer, multiplied by this.
_LARGEST_BATCH = 64
# Tiles ahead: enough to keep every request busy, or the threads that decode local scenes.
_REMOTE_DEPTH, _LOCAL_DEPTH, _LOCAL_THREADS = 64, 8, 2
_CACHE_SHARE = 1 / 4  # The share of the cache that all ranks of a machine may read ahead.


class DrawOrder:
    """A rank's sampler states its order, and the rank and its workers each find their place in it.

    A read suggests a place only if the preceding draw was also read recently, and a place is
    trusted after two such reads in a row. So prefetching follows a resumed run from its third
    tile, and ignores the tiles that Mosaic picks at random.

    Args:
        world_size: With no stated order, tiles are expected 1 or this far apart, as in validation.
    """

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        # Holds the length, the share, the draws, the sorted draws, and each sorted draw's place.
        self._file = MemoryFile.create('mmext-order')
        os.ftruncate(self._file.fd, 16)
        self._recent: deque[int] = deque(maxlen=8)
        self._place = 0

    def __reduce__(self) -> tuple:
        """A worker follows its rank's order, and any other copy starts without one."""
        return DrawOrder, (self._world_size,), vars(self) if MemoryFile.can_be_sent() else None

    def expect(self, draws: np.ndarray, share: float) -> None:
        """``share`` is the fraction of all the rank's draws that ``draws`` make up."""
        places = np.argsort(draws, kind='stable')
        numbers = np.concatenate([draws, draws[places], places], dtype=np.int64)
        # A worker that reads while this is written at worst fetches some tiles in vain.
        self._file.write(numbers.tobytes(), 16)
        self._file.write(np.array([len(draws), share * _SCALE], np.int64).tobytes(), 0)

    def following(self, index: int, most: int, workers: int) -> list[int]:
        """Up to ``most`` indices, which may lie outside the dataset."""
        try:
            return self._in_order(index, most, workers) or self._in_steps(index, most, workers)
        finally:
            self._recent.append(index)

    def _in_order(self, index: int, most: int, workers: int) -> list[int]:
        gaps = {1, workers}  # In batches of one, a worker reads every `workers`-th draw.
        length, share = np.frombuffer(os.pread(self._file.fd, 16, 0), np.int64).tolist()
        numbers = np.frombuffer(self._file.view(), np.int64)[2 : 2 + 3 * length]
        draws, ranked, places = numbers.reshape(3, length)
        most = -(-most * share // _SCALE)
        for place in places[slice(*ranked.searchsorted([index, index + 1]))].tolist():
            earlier = [n for gap in gaps for n in draws[place - gap :][:1].tolist()]
            if place < workers or any(draw in self._recent for draw in earlier):
                last, self._place = self._place, place
                if place < workers or 0 < place - last <= workers * _LARGEST_BATCH:
                    return draws[place + 1 :][:most].tolist()
        return []

    def _in_steps(self, index: int, most: int, workers: int) -> list[int]:
        """A worker's indices rise by one step within a batch, and by many from batch to batch."""
        rises = [after - before for before, after in pairwise([*self._recent, index])]
        step = 1 if any(rise % self._world_size for rise in rises) else self._world_size
        largest = step * (1 + (workers - 1) * _LARGEST_BATCH)
        if len(rises) < 2 or not all(0 < rise <= largest for rise in rises):
            return []
        return list(range(index + step, index + step * (most + 1), step))


class PrefetchThreads:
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
            with suppress(Exception):  # The reader that needs the block will report the error.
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
def _of_process(pid: int) -> PrefetchThreads:
    return PrefetchThreads()


def prefetch_threads() -> PrefetchThreads:
    return _of_process(os.getpid())


# GDAL is torn down as the process exits, which would crash a thread that is still inside it.
atexit.register(lambda: prefetch_threads().stop())


class ReadAhead:
    """Local scenes are read ahead only once the cache has overflowed, and only on spare cores.

    Args:
        facts: The dataset's ``Readers.facts``.
    """

    def __init__(self, cache: BlockCache, facts: np.ndarray, tile_size: int) -> None:
        self._cache, self._remote = cache, bool(facts[:, REMOTE].any())
        self._exceeds_cache = facts[:, DECODED_BYTES].sum() > cache.capacity
        world_size = distributed.get_world_size() if distributed.is_initialized() else 1
        self.order = DrawOrder(world_size)
        ranks = job_env.local_ranks(world_size)
        self._cores = len(os.sched_getaffinity(0)) // ranks

        sides = facts[:, [BLOCK_WIDTH, BLOCK_HEIGHT]]
        touched = (((tile_size - 2) // sides + 2) * sides).prod(axis=1)
        tile_bytes = np.minimum(touched * facts[:, PIXEL_BYTES], facts[:, DECODED_BYTES])
        fitting = int(cache.capacity * _CACHE_SHARE / ranks / tile_bytes.max())
        self._depth = min(fitting, _REMOTE_DEPTH if self._remote else _LOCAL_DEPTH)
        self._asked: list[int] = []

    def is_useful(self) -> bool:
        return self._depth > 0 and (
            self._remote or self._exceeds_cache or self._cache.has_overflowed()
        )

    def before_reading(self, index: int, size: int, locate: Locate) -> None:
        """``index`` is about to be read from a dataset of ``size`` tiles."""
        if not self._depth or not (self._remote or self._cache.has_overflowed()):
            return
        workers = worker.num_workers if (worker := get_worker_info()) else 1
        if not self._remote and self._cores < _LOCAL_THREADS * workers:
            return
        following = self.order.following(index, self._depth, workers)
        new = [other for other in following if 0 <= other < size and other not in self._asked]
        self._asked = following or self._asked
        # The reader fetches this tile's blocks one by one, so threads start on all but the first.
        urgent = _jobs(*locate(index))[1:] if self._remote else []
        later = [job for other in new for job in _jobs(*locate(other))]
        if urgent or later:
            threads = max(4, AT_ONCE // workers) if self._remote else _LOCAL_THREADS
            prefetch_threads().add(urgent, later, threads)


def _jobs(reader: SceneReader, window: Window) -> list[Job]:
    parts = reader.file_parts(window)
    return [partial(p.reader.fetch, key) for p in parts for key in p.reader.absent_blocks(p.window)]
