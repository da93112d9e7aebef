"""Makes torch's DataLoader load batches that mmext chooses."""

from collections.abc import Iterable, Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset

from mmext.compat.patches import Patches
from mmext.core.protocols import Batches, base_sampler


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
