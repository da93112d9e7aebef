"""Lets ranks compare their numbers of batches before an epoch, without a collective."""

from collections import defaultdict
from contextlib import suppress

from torch.distributed import Store

from mmext.dist.signals import stop_request
from mmext.dist.store import meet

# Seconds that a rank waits for the others. One that comes later still finds any difference.
PATIENCE = 30.0


class StepCountCheck:
    """The ranks compare their counts through the store, once for each ``prefix``."""

    def __init__(self, store: Store, prefix: str, rank: int, world_size: int) -> None:
        self._store, self._prefix, self._rank, self._world_size = store, prefix, rank, world_size

    def _add(self, key: str, amount: int = 0) -> int:
        """Adding 0 reads a key, and unlike ``get`` it never blocks."""
        return self._store.add(f'{self._prefix}/{key}', amount)

    def _meet(self, key: str, expected: int) -> bool:
        """Whether that many ranks came here in time."""
        # torchrun sends SIGTERM when a rank has died, and that rank will not come.
        key = f'{self._prefix}/{key}'
        return meet(self._store, key, expected, PATIENCE, lambda: stop_request.signal)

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
        """True on one rank: the lowest, or the first to ask if some rank has stopped waiting."""
        return self._add('reporters', 1) == 1 if self._add('went_on') else self._rank == lowest_rank

    def leave(self) -> None:
        """Wait until all ranks know of the difference: the first rank to exit may end the job."""
        with suppress(RuntimeError):  # Rank 0 saw that all know, and closed the store.
            self._meet('leaving', self._add('arrived') - self._add('went_on'))
