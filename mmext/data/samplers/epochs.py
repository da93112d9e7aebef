"""One rank's batches for any epoch, from a batch sampler that only iterates from its start."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice

from torch.utils.data import BatchSampler

from mmext.compat.stock_samplers import (
    SamplerKind,
    iterates_like,
    kind_of,
    most_batches,
    overstates_length,
    splits_evenly,
)
from mmext.core.protocols import Batch, Batches, FollowsEpochs, base_sampler

from .batch_samplers import AspectRatioBatchSampler, MultiDataAspectRatioBatchSampler
from .orders import has_fixed_epochs
from .sweep import announce_order


def batches_in_order(batch_sampler: Batches) -> bool:
    """Whether it only groups its sampler's draws as they come, into exactly ``len()`` batches."""
    return iterates_like(batch_sampler, BatchSampler, AspectRatioBatchSampler)


class Epochs:
    """Jumps to an epoch where the sampler allows that, and otherwise replays the earlier indices.

    In the iteration loop, ranks must agree on which epoch a step is in. Where the sampler does not
    promise that, all of its passes together count as one endless epoch.

    Args:
        sets_epoch: Call the sampler's ``set_epoch`` before each pass.
        seed_batch: Called with the numbers of the pass and the batch before each batch is drawn,
            if the sampler may be using the global random generators.
    """

    def __init__(
        self,
        batch_sampler: Batches,
        by_epoch: bool,
        sets_epoch: bool = True,
        seed_batch: Callable[[int, int], None] | None = None,
    ) -> None:
        self._batch_sampler, self._sampler = batch_sampler, base_sampler(batch_sampler)
        self._by_epoch, self._sets_epoch = by_epoch, sets_epoch
        in_order = batches_in_order(batch_sampler)
        if iterates_like(batch_sampler, MultiDataAspectRatioBatchSampler):
            self.jumps = True
        elif by_epoch:
            known = in_order or overstates_length(batch_sampler)
            self.jumps = known and has_fixed_epochs(self._sampler)
        else:
            known = in_order and has_fixed_epochs(self._sampler)
            self.jumps = known and splits_evenly(self._sampler)
        seeds_itself = in_order and kind_of(self._sampler) is SamplerKind.ENDLESS_PERMUTATIONS
        self._seed_batch = None if self.jumps or seeds_itself else seed_batch
        # mmext's samplers state their order to the dataset themselves. MMEngine's default does not.
        self._announces_order = kind_of(self._sampler) is SamplerKind.PERMUTATION
        self._next_epoch = 0
        # A pass that outlasted its epoch, and the batches that have been read ahead from it.
        self._unfinished: Iterator[Batch] | None = None
        self._ahead: deque[Batch] = deque()

    def batches(self, epoch: int) -> Iterator[Batch | None]:
        """Ask for epochs in rising order. In an endless epoch, None marks the end of each pass."""
        if self.jumps:
            yield from self._pass(epoch)
        elif self._by_epoch:
            for earlier in range(self._next_epoch, epoch):
                deque(self._at_most_one_epoch(earlier), maxlen=0)
            self._next_epoch = epoch + 1
            yield from self._at_most_one_epoch(epoch)
        else:
            for number in count():
                yield from self._pass(number)
                yield None

    def _at_most_one_epoch(self, epoch: int) -> Iterator[Batch]:
        """One pass over the batch sampler, or only ``len()`` batches if the pass is endless.

        Reading ahead tells an endless pass from a slightly long one. The next epoch resumes it.
        """
        source, ahead = self._unfinished or self._pass(epoch), self._ahead
        length = len(self._batch_sampler)
        for _ in range(length):
            if (batch := ahead.popleft() if ahead else next(source, None)) is None:
                break
            yield batch
        allowed = most_batches(length) - length
        ahead.extend(islice(source, allowed + 1 - len(ahead)))
        self._unfinished = source if len(ahead) > allowed else None
        while ahead and self._unfinished is None:
            yield ahead.popleft()

    def _pass(self, number: int) -> Iterator[Batch]:
        if self._sets_epoch and isinstance(self._sampler, FollowsEpochs):
            self._sampler.set_epoch(number)
        if self._announces_order:
            announce_order(vars(self._sampler)['dataset'], partial(iter, self._sampler))
        drawn = 0
        if self._seed_batch:
            self._seed_batch(number, drawn)
        for batch in self._batch_sampler:
            yield list(batch)
            drawn += 1
            if self._seed_batch:
                self._seed_batch(number, drawn)
        if not drawn and not self._by_epoch:
            raise ValueError(
                f'{type(self._batch_sampler).__name__} gave no batch in epoch {number}: '
                'lower batch_size or set drop_last=False'
            )
