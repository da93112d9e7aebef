"""Changes what a DataLoader's workers load with, and how they live and die."""

from collections.abc import Callable, Iterator
from functools import partial
from weakref import WeakSet

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from mmext.compat.patches import Patches
from mmext.core.processes import die_with_parent
from mmext.dist.signals import held_back, ignore_stop_signals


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
