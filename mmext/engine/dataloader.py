"""The DataLoader of mmext's loops."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as WorkersIterator

from mmext.core.processes import die_with_parent
from mmext.core.protocols import Batches, DataBatch, base_sampler
from mmext.core.storage import StorageRetry
from mmext.data.collate import compact_if_stock
from mmext.dist.signals import held_back, ignore_stop_signals

from .recovery.sample_guard import guarded_parts


def loads_by_index(loader: Iterable) -> bool:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


class GuardedLoader(DataLoader):
    """It loads as the config's loader does, until a loop calls one of the methods below.

    Hooks always find the config's dataset and sampler on it, which some of them change.
    """

    collates_compactly = False
    _batches: Iterator[Iterable[int]] | None = None
    _storage: StorageRetry | None = None  # While it guards its samples.
    _shielded: WeakSet[WorkersIterator] | None = None
    _iterator: WorkersIterator | None  # torch keeps persistent workers here.

    def load(self, batches: Iterator[Iterable[int]]) -> Iterator[DataBatch]:
        """Iterate as if ``batches`` were the batch sampler.

        Another loader would not do: mmdet's hooks that switch the pipeline restart the persistent
        workers of the loop's own.
        """
        self._batches = batches
        if self._iterator is not None:
            self._iterator._index_sampler = batches
        try:
            iterator = iter(self)
        finally:
            self._batches = None
        # Persistent workers read this again if a hook iterates over the loader.
        iterator._index_sampler = self.batch_sampler
        return iterator

    @contextmanager
    def guarding(self, storage: StorageRetry, shields_workers: bool) -> Iterator[None]:
        """In this block, a sample that fails is named, or replaced if the request allows that.

        Args:
            shields_workers: The workers ignore stop signals. They end with this block, or when
                their rank dies.
        """
        before = self._storage, self._shielded
        self._storage = storage if loads_by_index(self) else None
        self._shielded = WeakSet() if shields_workers and self.num_workers else None
        self.end_workers()
        try:
            yield
        finally:
            self.end_workers()
            self._storage, self._shielded = before

    def end_workers(self) -> None:
        for iterator in (*(self._shielded or ()), self._iterator):
            if isinstance(iterator, WorkersIterator):
                iterator._shutdown_workers()
        self._iterator = None

    def _get_iterator(self) -> Iterator[DataBatch]:
        plain = copy.copy(self)  # Of the config's class.
        if self._batches is not None:  # Newer torch can hand batches out as they finish.
            plain.__dict__.update(batch_sampler=self._batches, in_order=True)
        if self.collates_compactly:  # Not on the loader itself, where a hook may wrap it.
            plain.collate_fn = compact_if_stock(plain.collate_fn)
        if self._storage:
            plain.__dict__.update(guarded_parts(plain, self._storage))
        if self._shielded is None:
            return plain._get_iterator()
        plain.worker_init_fn = partial(_start_shielded, plain.worker_init_fn)
        with held_back():
            iterator: WorkersIterator = plain._get_iterator()
        for worker in iterator._workers:
            worker.terminate = worker.kill  # torch's last resort with a worker that is stuck.
        self._shielded.add(iterator)
        return iterator

    def replace_batch_sampler(self, batch_sampler: Batches) -> None:
        """DataLoader refuses a plain assignment."""
        self.__dict__['batch_sampler'] = batch_sampler
        if self.batch_size is not None:
            # The loader built the batch sampler, so it has these too.
            self.__dict__['batch_size'] = vars(batch_sampler)['batch_size']
            self.__dict__['sampler'] = base_sampler(batch_sampler)


def _start_shielded(own_start: Callable[[int], None] | None, worker: int) -> None:
    ignore_stop_signals()
    die_with_parent()
    if own_start:
        own_start(worker)
