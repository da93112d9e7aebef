"""Stops an epoch that would hang because its ranks have different numbers of batches."""

import time
from collections import defaultdict
from typing import Any

from mmengine.dataset import InfiniteSampler

# A rank that comes later than this still finds the difference, and fails the job.
PATIENCE = 30.0


def count_batches(loader: Any) -> int:
    batch_sampler = loader.batch_sampler
    endless = isinstance(getattr(batch_sampler, 'sampler', None), InfiniteSampler)
    # The len() of mmdet's batch samplers can be more than they yield.
    if type(batch_sampler).__module__.startswith('mmdet.') and not endless:
        return sum(1 for _ in batch_sampler)
    return len(loader)


def unequal_counts(
    store: Any, prefix: str, rank: int, world_size: int, count: int
) -> dict[int, list[int]]:
    """The ranks by their count, or nothing if all that have come agree."""
    store.add(f'{prefix}/count/{rank}', count + 1)  # Read with add(0), which never blocks.
    # The first rank to name a count adds it to the distinct ones.
    if store.add(f'{prefix}/with/{count}', 1) == 1:
        store.add(f'{prefix}/distinct', 1)
    arrived = store.add(f'{prefix}/arrived', 1)
    deadline, pause = time.monotonic() + PATIENCE, 0.001
    while arrived < world_size and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
        arrived = store.add(f'{prefix}/arrived', 0)
    ranks = defaultdict(list)
    if store.add(f'{prefix}/distinct', 0) > 1:
        for other in range(world_size):
            if stored := store.add(f'{prefix}/count/{other}', 0):
                ranks[stored - 1].append(other)
    return dict(ranks)
