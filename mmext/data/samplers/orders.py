"""Gets the whole job's draws out of a sampler that was written to give one rank's share."""

import copy
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch.utils.data import Sampler

from mmext.compat.stock_samplers import (
    SamplerKind,
    for_all_ranks,
    give_epochs,
    iterates_like,
    kind_of,
)
from mmext.core.protocols import CountsSources, HasGlobalOrder

from .batch_plan import index_type
from .samplers import GlobalOrderSampler

Order = Callable[[Sampler], np.ndarray]


def permutation(sampler: Sampler) -> np.ndarray:
    """The order of a DefaultSampler, without its padding or its list of Python ints."""
    size = len(sampler.dataset)
    if not sampler.shuffle:
        return np.arange(size, dtype=index_type(size))
    generator = torch.Generator().manual_seed(int(sampler.seed + sampler.epoch))
    return torch.randperm(size, generator=generator).numpy().astype(index_type(size))


def _shared_list(sampler: Sampler) -> np.ndarray:
    return np.fromiter(for_all_ranks(sampler), np.int64)


def _offered(sampler: HasGlobalOrder) -> np.ndarray:
    return np.asarray(sampler.global_order())


def has_fixed_epochs(sampler: Iterable) -> bool:
    """Whether each epoch is known to have ``len()`` draws that depend on seed and epoch alone."""
    stock = kind_of(sampler) in (SamplerKind.PERMUTATION, SamplerKind.SHARED_LIST)
    return stock or iterates_like(sampler, GlobalOrderSampler)


def is_known(sampler: Iterable) -> bool:
    """Whether ``order_of`` can tell its draws for all ranks."""
    is_stock = kind_of(sampler) not in (SamplerKind.ENDLESS, SamplerKind.UNKNOWN)
    return is_stock or isinstance(sampler, HasGlobalOrder)


def order_of(sampler: Sampler) -> Order:
    """The function that gives this sampler's draws for all ranks in its current epoch."""
    if not is_known(sampler):
        raise TypeError(
            f'MultiDataAspectRatioBatchSampler cannot give all ranks equal batches on top of '
            f'{type(sampler).__name__}, because it cannot tell what other ranks draw. Use '
            'MultiDataSampler, TileSampler, DefaultSampler, InfiniteSampler, ClassAwareSampler or '
            'DistributedSampler, or give your sampler a global_order() method'
        )
    if isinstance(sampler, HasGlobalOrder):
        return _offered
    drawing = kind_of(sampler)
    if drawing is SamplerKind.SHARED_LIST:
        return _shared_list
    if drawing is SamplerKind.ENDLESS_PERMUTATIONS:
        give_epochs(sampler)  # Or every pass would be the same.
    return permutation


def usual_counts(sampler: Sampler, order: Order, sources: np.ndarray, count: int) -> list[int]:
    """Draws from each source in a typical epoch: the same on every rank, whatever the seed."""
    if isinstance(sampler, CountsSources):
        return [int(draws) for draws in sampler.source_counts]
    if order is permutation:
        sources = sources[: len(sampler.dataset)]
    else:
        typical = copy.copy(sampler)
        typical.seed = typical.epoch = 0
        sources = sources[order(typical)]
    return np.bincount(sources, minlength=count).tolist()
