"""Kept for programs that import it from release 0.1.0. The loops use ``Epochs`` directly."""

from collections.abc import Iterator
from itertools import chain, count, islice

from mmext.core.protocols import Batch, Batches

from .epochs import Epochs


class EndlessBatches:
    """A batch sampler's epochs one after another, from batch number ``start``."""

    def __init__(self, batch_sampler: Batches, start: int) -> None:
        self.batch_sampler = batch_sampler
        self.start = start

    def __iter__(self) -> Iterator[Batch]:
        epochs, first, skip = Epochs(self.batch_sampler, by_epoch=False), 0, self.start
        if epochs.jumps and len(self.batch_sampler):
            first, skip = divmod(self.start, len(self.batch_sampler))
        batches = chain.from_iterable(map(epochs.batches, count(first)))
        return islice(filter(None, batches), skip, None)
