"""Decides how far ahead of the sampler a dataset reads, and on how many threads."""

import os
from collections.abc import Callable
from functools import partial

import numpy as np
from mmengine.dist import get_world_size
from torch.utils.data import get_worker_info

from mmext.dist.machines import machine_count
from mmext.geo.io.grid import Window
from mmext.geo.io.network import AT_ONCE

from .background import Job, background
from .blocks import BlockCache
from .lookahead import Foresight
from .reader import SceneReader
from .readers import BLOCK_HEIGHT, BLOCK_WIDTH, DECODED_BYTES, PIXEL_BYTES, REMOTE

# Tiles ahead: enough to keep every request busy, or the threads that decode local scenes.
_REMOTE_DEPTH, _LOCAL_DEPTH, _LOCAL_THREADS = 64, 8, 2
_CACHE_SHARE = 1 / 4  # What all ranks of a machine may have read ahead.

Locate = Callable[[int], tuple[SceneReader, Window]]


class ReadAhead:
    """Local scenes are read ahead only once the cache has overflowed, and only on spare cores.

    Args:
        facts: Those of the dataset's ``Readers``.
    """

    def __init__(self, cache: BlockCache, facts: np.ndarray, tile_size: int) -> None:
        self._cache, self._remote = cache, bool(facts[:, REMOTE].any())
        self._exceeds_cache = facts[:, DECODED_BYTES].sum() > cache.capacity
        world_size = get_world_size()
        self.foresight = Foresight(world_size)
        ranks = -(-world_size // machine_count(world_size))
        self._cores = len(os.sched_getaffinity(0)) // ranks

        sides = facts[:, [BLOCK_WIDTH, BLOCK_HEIGHT]]
        touched = ((tile_size - 2) // sides + 2) * sides
        tile_bytes = np.minimum(
            touched.prod(axis=1) * facts[:, PIXEL_BYTES], facts[:, DECODED_BYTES]
        )
        fitting = int(cache.capacity * _CACHE_SHARE / ranks / tile_bytes.max())
        self._depth = min(fitting, _REMOTE_DEPTH if self._remote else _LOCAL_DEPTH)
        self._asked: list[int] = []

    def is_useful(self) -> bool:
        if self._remote:
            return self._depth > 0
        return self._depth > 0 and (self._exceeds_cache or self._cache.has_overflowed())

    def before_reading(self, index: int, size: int, locate: Locate) -> None:
        """``index`` is about to be read from a dataset of ``size`` tiles."""
        if not self._depth or not (self._remote or self._cache.has_overflowed()):
            return
        workers = worker.num_workers if (worker := get_worker_info()) else 1
        if not self._remote and self._cores < _LOCAL_THREADS * workers:
            return
        following = self.foresight.following(index, self._depth, workers)
        new = [other for other in following if 0 <= other < size and other not in self._asked]
        self._asked = following or self._asked
        # The reader fetches this tile's blocks one by one, so threads start on all but the first.
        urgent = _jobs(*locate(index))[1:] if self._remote else []
        later = [job for other in new for job in _jobs(*locate(other))]
        if urgent or later:
            threads = max(4, AT_ONCE // workers) if self._remote else _LOCAL_THREADS
            background().add(urgent, later, threads)


def _jobs(reader: SceneReader, window: Window) -> list[Job]:
    return [partial(reader.fetch, key) for key in reader.absent_blocks(window)]
