"""Stops an epoch that would hang because its ranks have different numbers of batches."""

import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

from mmengine.dataset import InfiniteSampler

# A rank that comes later than this still finds the difference, and fails the job.
PATIENCE = 30.0


def is_endless(batch_sampler: Any) -> bool:
    return isinstance(getattr(batch_sampler, 'sampler', None), InfiniteSampler)


def count_batches(loader: Any) -> int:
    batch_sampler = loader.batch_sampler
    # The len() of mmdet's batch samplers can be more than they yield.
    if type(batch_sampler).__module__.startswith('mmdet.') and not is_endless(batch_sampler):
        return sum(1 for _ in batch_sampler)
    return len(loader)


class RollCall:
    """The ranks compare their counts through the store, once for each ``prefix``."""

    def __init__(self, store: Any, prefix: str, rank: int, world_size: int) -> None:
        self._store, self._prefix, self._rank, self._world_size = store, prefix, rank, world_size

    def _add(self, key: str, amount: int = 0) -> int:
        """Adding 0 reads a key, and unlike ``get`` it never blocks."""
        return self._store.add(f'{self._prefix}/{key}', amount)

    def _meet(self, key: str, expected: int) -> bool:
        """Whether that many ranks came here in time."""
        came, deadline, pause = self._add(key, 1), time.monotonic() + PATIENCE, 0.001
        while came < expected and time.monotonic() < deadline:
            time.sleep(pause)
            came, pause = self._add(key), min(2 * pause, 0.05)
        return came >= expected

    def unequal_counts(self, count: int) -> dict[int, list[int]]:
        """The ranks by their count, or nothing if all that have come agree."""
        self._add(f'count/{self._rank}', count + 1)
        if self._add(f'with/{count}', 1) == 1:  # The first rank to name this count.
            self._add('distinct', 1)
        all_came = self._meet('arrived', self._world_size)
        if self._add('distinct') == 1:
            if not all_came:
                self._add('went_on', 1)
            return {}
        ranks = defaultdict(list)
        for other in range(self._world_size):
            if stored := self._add(f'count/{other}'):
                ranks[stored - 1].append(other)
        return dict(ranks)

    def is_reporter(self, lowest_rank: int) -> bool:
        """True on one rank: the lowest, unless that may have gone on without knowing."""
        return self._add('reporters', 1) == 1 if self._add('went_on') else self._rank == lowest_rank

    def leave(self) -> None:
        """Wait until the others know too: the first to fail may take the store or the job along."""
        with suppress(RuntimeError):  # The store's host has seen that all know, and is gone.
            self._meet('leaving', self._add('arrived') - self._add('went_on'))
