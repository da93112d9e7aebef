"""The DataLoader of a resumable loop."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from mmext.compat.patches import Patches
from mmext.core.processes import die_with_parent
from mmext.core.protocols import Batches, base_sampler
from mmext.dist.signals import held_back, ignore_stop_signals


def loads_by_index(loader: object) -> bool:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def load_batches(loader: DataLoader, batches: Iterator[Iterable[int]]) -> Iterator[object]:
    """Iterate over ``loader`` as if ``batches`` were its batch sampler.

    A copy of the loader would not do. mmdet's hooks that switch the pipeline restart the persistent
    workers of the loop's loader, so a copy's workers would keep the old pipeline.
    """
    with Patches() as patches:
        patches.set(loader, 'batch_sampler', batches)
        patches.set(loader, 'in_order', True)  # Newer torch can hand batches out as they finish.
        if loader._iterator is not None:
            loader._iterator._index_sampler = batches
        iterator = iter(loader)
    # Persistent workers read this again if a hook iterates over the loader.
    iterator._index_sampler = loader.batch_sampler
    return iterator


def replace_batch_sampler(loader: DataLoader, batch_sampler: Batches) -> None:
    """DataLoader refuses a plain assignment."""
    vars(loader)['batch_sampler'] = batch_sampler
    if loader.batch_size is not None:  # It made its own batch sampler, and shows the sampler.
        vars(loader)['sampler'] = base_sampler(batch_sampler)


class IdleLoader:
    """Takes a loader's place in IterBasedTrainLoop's constructor, which may start the workers."""

    def __init__(self, loader: DataLoader) -> None:
        self.dataset, self.was_started = loader.dataset, False

    def __iter__(self) -> Iterator[object]:
        self.was_started = True
        return iter(())


def draw_workers_seed() -> torch.Tensor:
    """Make the one draw that starting a DataLoader makes. Returns the generator's earlier state."""
    state = torch.get_rng_state()
    torch.empty((), dtype=torch.int64).random_()
    return state


def load_through(patches: Patches, loader: DataLoader, **parts: Callable) -> None:
    """Give the loader's iterators ``wrap(loader.name)`` for each ``name=wrap`` of ``parts``.

    Hooks still find the loader's own dataset, which some of them change.
    """

    def start(get_iterator: Callable[[], Iterator]) -> Iterator:
        with Patches() as while_starting:
            for name, wrap in parts.items():
                while_starting.set(loader, name, wrap(getattr(loader, name)))
            return get_iterator()

    patches.wrap(loader, '_get_iterator', start)
    _end_persistent_workers(loader)
    patches.callback(_end_persistent_workers, loader)


def shield_workers(patches: Patches, loader: DataLoader) -> None:
    """Let the workers outlast a stop signal to the whole job, but neither the run nor their rank."""
    iterators: WeakSet[_MultiProcessingDataLoaderIter] = WeakSet()

    def start(get_iterator: Callable[[], _MultiProcessingDataLoaderIter]) -> Iterator:
        with held_back():
            iterator = get_iterator()
        for worker in iterator._workers:
            worker.terminate = worker.kill  # torch's last resort with a worker that is stuck.
        iterators.add(iterator)
        return iterator

    def end_all() -> None:
        for iterator in list(iterators):
            iterator._shutdown_workers()

    if loader.num_workers:
        load_through(patches, loader, worker_init_fn=lambda own: partial(_start_shielded, own))
        patches.wrap(loader, '_get_iterator', start)
        patches.callback(end_all)


def _start_shielded(own_start: Callable[[int], None] | None, worker: int) -> None:
    ignore_stop_signals()
    die_with_parent()
    if own_start:
        own_start(worker)


def _end_persistent_workers(loader: DataLoader) -> None:
    if isinstance(loader._iterator, _MultiProcessingDataLoaderIter):
        loader._iterator._shutdown_workers()
    loader._iterator = None
