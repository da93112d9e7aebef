"""Gets the whole job's draws out of a sampler that was written to give one rank's."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from .plan import index_type

Order = Callable[[Any], np.ndarray]


def permutation(sampler: Any) -> np.ndarray:
    size = len(sampler.dataset)
    if not sampler.shuffle:
        return np.arange(size, dtype=index_type(size))
    # The order that the sampler itself gives, without its padding or its list of Python ints.
    generator = torch.Generator().manual_seed(int(sampler.seed + sampler.epoch))
    return torch.randperm(size, generator=generator).numpy().astype(index_type(size))


def _as_only_rank(sampler: Any) -> np.ndarray:
    whole = copy.copy(sampler)
    whole.rank, whole.world_size, whole.num_samples = 0, 1, sampler.total_size
    return np.fromiter(whole, np.int64)


def _offered(sampler: Any) -> np.ndarray:
    return np.asarray(sampler.global_order())


# By the class that defines __iter__, so that a subclass with an order of its own is not mistaken.
_ORDERS: dict[tuple[str, str], Order] = {
    ('mmengine', 'DefaultSampler'): permutation,
    ('mmengine', 'InfiniteSampler'): permutation,
    ('torch', 'DistributedSampler'): permutation,
    ('mmdet', 'ClassAwareSampler'): _as_only_rank,
    ('mmdet', 'MultiDataSampler'): _as_only_rank,
    ('mmext', 'GlobalOrderSampler'): _offered,
}


def iterates_as(sampler: Any) -> tuple[str, str]:
    """The package and name of the class whose ``__iter__`` this object uses."""
    owner = next((c for c in type(sampler).__mro__ if '__iter__' in vars(c)), type(sampler))
    return owner.__module__.partition('.')[0], owner.__name__


def has_fixed_epochs(sampler: Any) -> bool:
    """Whether each epoch is known to have ``len()`` draws that depend on seed and epoch alone."""
    kind = iterates_as(sampler)
    return kind in _ORDERS and kind != ('mmengine', 'InfiniteSampler')


def order_of(sampler: Any) -> Order:
    """The function that gives this sampler's draws for all ranks in its current epoch."""
    kind = iterates_as(sampler)
    if hasattr(sampler, 'global_order'):
        return _offered
    if kind not in _ORDERS:
        raise TypeError(
            f'MultiDataAspectRatioBatchSampler cannot give all ranks equal batches on top of '
            f'{type(sampler).__name__}, because it cannot tell what other ranks draw. Use '
            'MultiDataSampler, TileSampler, DefaultSampler, InfiniteSampler, ClassAwareSampler or '
            'DistributedSampler, or give your sampler a global_order() method'
        )
    if kind == ('mmengine', 'InfiniteSampler'):
        # It ignores set_epoch, so every pass would be the same.
        sampler.epoch = 0
        sampler.set_epoch = partial(_set_epoch, sampler)
    return _ORDERS[kind]


def _set_epoch(sampler: Any, epoch: int) -> None:
    sampler.epoch = epoch


def usual_counts(sampler: Any, order: Order, sources: np.ndarray, count: int) -> list[int]:
    """Draws from each source in a typical epoch: the same on every rank, whatever the seed."""
    if hasattr(sampler, 'source_counts'):
        return [int(draws) for draws in sampler.source_counts]
    if order is permutation:
        sources = sources[: len(sampler.dataset)]
    else:
        typical = copy.copy(sampler)
        typical.seed = typical.epoch = 0
        sources = sources[order(typical)]
    return np.bincount(sources, minlength=count).tolist()
