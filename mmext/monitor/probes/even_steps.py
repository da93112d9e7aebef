"""Lets ranks compare their numbers of batches before an epoch, without a collective."""

from collections import defaultdict
from contextlib import suppress

from mmext.dist.signals import stop_request
from mmext.dist.store import JobStore

# Seconds that a rank waits for the others. One that comes later still finds any difference.
PATIENCE = 30.0


class StepCountCheck:
    """For one epoch, whose keys ``store`` has."""

    def __init__(self, store: JobStore, rank: int, world_size: int) -> None:
        self._store, self._rank, self._world_size = store, rank, world_size

    def _barrier(self, key: str, ranks: int) -> bool:
        # torchrun sends SIGTERM when a rank has died, and that rank will not come.
        return self._store.barrier(key, ranks, PATIENCE, lambda: stop_request.signal)

    def unequal_counts(self, count: int) -> dict[int, list[int]]:
        """The ranks by their count, or nothing if all that have come agree."""
        store = self._store
        store.add(f'count/{self._rank}', count + 1)
        if store.is_first(f'with/{count}'):
            store.add('distinct')
        all_came = self._barrier('arrived', self._world_size)
        if store.count('distinct') == 1:
            if not all_came:
                store.add('went_on')
            return {}
        ranks = defaultdict(list)
        for other in range(self._world_size):
            if stored := store.count(f'count/{other}'):
                ranks[stored - 1].append(other)
        return dict(ranks)

    def is_reporter(self, lowest_rank: int) -> bool:
        """True on one rank: the lowest, or the first to ask if some rank has stopped waiting."""
        if self._store.count('went_on'):
            return self._store.is_first('reporters')
        return self._rank == lowest_rank

    def leave(self) -> None:
        """Wait until all ranks know of the difference: the first rank to exit may end the job."""
        with suppress(RuntimeError):  # Rank 0 saw that all know, and closed the store.
            self._barrier('leaving', self._store.count('arrived') - self._store.count('went_on'))
