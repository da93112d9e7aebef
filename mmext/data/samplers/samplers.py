"""Samplers: the order in which a job draws samples. The contract is in docs/samplers.md."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from logging import Logger
from numbers import Real

import numpy as np
import torch
from torch import distributed
from torch.utils.data import ConcatDataset, DistributedSampler, Sampler

from mmext.compat.classes import loaded_classes
from mmext.compat.datasets import leaves
from mmext.core.errors import naming_missing_packages
from mmext.core.log import get_logger
from mmext.core.options import whole_number
from mmext.core.protocols import Samples, SplitsByMachine
from mmext.core.sizes import format_size
from mmext.registry import REPLACED

from .batch_plan import apportion, index_type
from .sweep import announce_order, plan_sweeps, sweep_basis

# Gives one pass over a source: a permutation of its samples.
Shuffle = Callable[[np.random.Generator], np.ndarray]

# A source with fewer samples than this is shuffled many passes at a time, to save calls to numpy.
_CHUNK = 4096


class GlobalOrderSampler(Sampler):
    """Every rank computes the job's whole order, and takes each ``world_size``-th draw of it.

    A subclass defines ``global_order()`` and leaves ``__iter__`` alone, so that a resumed run can
    jump straight to its epoch.
    """

    # Draw p is for machine p % machines.
    machines = 1
    sweep_basis: dict | None = None

    def __init__(self, dataset: Samples, seed: int | None = None, round_up: bool = True) -> None:
        if len(dataset) == 0:
            raise ValueError(
                f'{type(dataset).__name__} has no samples: check its ann_file and filter_cfg'
            )
        self.dataset, self.epoch, self.round_up = dataset, 0, round_up
        self._join_job(None if seed is None else whole_number(seed, 'seed', least=0))

    def _join_job(self, seed: int | None) -> None:
        with naming_missing_packages(type(self).__name__):
            from mmengine.dist import get_dist_info, sync_random_seed

        from .stored_seed import serve_stock_loops

        self.seed = sync_random_seed() if seed is None else seed
        self._take_place(*get_dist_info())
        serve_stock_loops()

    def _take_place(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size, size = rank, world_size, len(self.dataset)
        self.total_size = size + (-size % world_size if self.round_up else 0)

    def _begin_pass(self) -> None:
        pass

    def global_order(self) -> np.ndarray:
        """This epoch's ``len(dataset)`` draws for all ranks.

        They must follow from ``self.seed`` and ``self.epoch`` as these are now: a resume sets both.
        """
        raise NotImplementedError

    def _plan_sweeps(
        self, sources: Sequence[Samples], weights: Sequence[float], basis: dict | None = None
    ) -> None:
        self._swept, self.sweep_basis = (sources, weights), basis or sweep_basis(sources)
        budget = self.sweep_basis['budget'] if self.sweep_basis else 0
        self._sweeps, self.machines = plan_sweeps(sources, weights, self.world_size, budget)

    def keep_sweep(self, basis: dict) -> None:
        """By default the cache is a share of the RAM, which the next machine need not have."""
        current = self.sweep_basis
        # Where the user has edited cache.size, the config wins.
        if current and current['sizes'] == basis['sizes'] and current != basis:
            get_logger().info(
                f'The order of tiles stays that for a cache of {format_size(basis["budget"])}, as '
                f'in the checkpoint. This machine has {format_size(current["budget"])}.'
            )
            self._plan_sweeps(*self._swept, basis)

    def _positions(self) -> range:
        machine, local_rank = divmod(self.rank, self.world_size // self.machines)
        return range(machine + self.machines * local_rank, self.total_size, self.world_size)

    @property
    def num_samples(self) -> int:
        return len(self._positions())

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        self._begin_pass()
        order = np.resize(self.global_order(), self.total_size)
        draws = order[self._positions().start :: self.world_size].copy()
        announce_order(self.dataset, lambda: draws)
        return map(int, draws)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class TileSampler(GlobalOrderSampler, DistributedSampler):
    """Shuffles tiles if they fit in the cache, and otherwise sweeps a few regions at a time.

    It is a ``DistributedSampler`` so that Lightning does not divide a rank's share once more.

    Args:
        shuffle: False gives the dataset's own order, as validation needs.
        round_up: Repeat the first draws so that every rank has as many.
    """

    def __init__(
        self, dataset: Samples, shuffle: bool = True, seed: int | None = None, round_up: bool = True
    ) -> None:
        plain = loaded_classes('mmext.geo.tile_dataset.TileDataset')
        is_plain = any(isinstance(leaf, plain) for leaf in leaves(dataset))
        # Then no Runner has made the process group beforehand, or is sure to call set_epoch.
        self._has_no_runner = is_plain or find_spec('mmengine') is None
        self.shuffle, self._passes = shuffle, 0 if self._has_no_runner else None
        super().__init__(dataset, seed, round_up)

    def _join_job(self, seed: int | None) -> None:
        if not self._has_no_runner:
            return super()._join_job(seed)
        self._is_seeded, self._place = seed is not None, (0, 0)
        self.seed = int(torch.randint(2**31, ())) if seed is None else seed
        self._follow_group()

    def _take_place(self, rank: int, world_size: int) -> None:
        super()._take_place(rank, world_size)
        self.num_replicas = world_size
        if self.shuffle:
            self._plan_sweeps([self.dataset], [1])

    def _follow_group(self) -> None:
        """The process group may come after the sampler. Its ranks need one seed, without talking."""
        if not self._has_no_runner:
            return
        has_group = distributed.is_available() and distributed.is_initialized()
        rank, ranks = (
            (distributed.get_rank(), distributed.get_world_size()) if has_group else (0, 1)
        )
        if (rank, ranks) != self._place:
            self._place, self.seed = (
                (rank, ranks),
                self.seed if self._is_seeded or ranks == 1 else 0,
            )
            self._take_place(rank, ranks)

    def _positions(self) -> range:
        self._follow_group()
        return super()._positions()

    def _begin_pass(self) -> None:
        self._follow_group()
        if self._passes is not None:
            self.epoch, self._passes = self._passes, self._passes + 1

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._passes = epoch, None

    def global_order(self) -> np.ndarray:
        if not self.shuffle:
            return np.arange(len(self.dataset))
        rng = np.random.default_rng([self.seed, self.epoch])
        (sweep,) = self._sweeps
        return sweep(rng) if sweep else rng.permutation(len(self.dataset))


class MultiDataSampler(GlobalOrderSampler):
    """Draws from the sources of a ``ConcatDataset`` in exactly ``dataset_ratio``.

    Each source is gone through without replacement, carrying on from epoch to epoch.

    Args:
        round_up: Round the epoch's draws up so that every rank has as many.
        replacement: Draw each sample independently instead, as mmdet does.
    """

    def __init__(
        self,
        dataset: ConcatDataset,
        dataset_ratio: Sequence[float],
        seed: int | None = None,
        round_up: bool = True,
        replacement: bool = False,
    ) -> None:
        if not hasattr(dataset, 'datasets'):
            raise TypeError(
                f'MultiDataSampler needs a ConcatDataset, not {type(dataset).__name__}: '
                "use dict(type='ConcatDataset', datasets=[...]) as the outermost dataset"
            )
        self.sizes = [len(source) for source in dataset.datasets]
        check_sources(self.sizes)
        _check_ratio(dataset_ratio, len(self.sizes))
        super().__init__(dataset, seed, round_up)
        self.dataset_ratio = dataset_ratio
        self.replacement = replacement
        self.source_counts = apportion(self.total_size, dataset_ratio)
        if not replacement:
            for source in np.flatnonzero((self.source_counts == 0) & np.greater(dataset_ratio, 0)):
                get_logger().warning(
                    f'dataset_ratio={dataset_ratio} gives source {source} none of the '
                    f'{self.total_size} draws of an epoch: raise its share'
                )
            self._plan_sweeps(dataset.datasets, dataset_ratio)
        announce_replacement()

    def global_order(self) -> np.ndarray:
        rng = np.random.default_rng([self.seed, self.epoch])
        counts = self.source_counts
        if self.replacement:
            shares = np.divide(self.dataset_ratio, sum(self.dataset_ratio))
            counts = rng.multinomial(self.total_size, shares)
        sources = interleave(counts, self.machines, rng)
        order = np.empty(self.total_size, index_type(self.total_size))
        offset = 0
        for source, (size, count) in enumerate(zip(self.sizes, counts.tolist(), strict=True)):
            if self.replacement:
                draws = rng.integers(size, size=count)
            else:
                # The 1 keeps this apart from [seed, epoch] above: numpy ignores trailing 0s.
                seed = (self.seed, source, 1)
                draws = stream(size, self.epoch * count, count, seed, self._sweeps[source])
            order[sources == source] = draws.astype(order.dtype, copy=False) + offset
            offset += size
        return order


def machines_of(sampler: Iterable) -> int:
    """The number of machines among which a sampler divides its draws."""
    return sampler.machines if isinstance(sampler, SplitsByMachine) else 1


def check_sources(sizes: Sequence[int]) -> None:
    for source, size in enumerate(sizes):
        if size == 0:
            raise ValueError(
                f'source {source} is empty (the sizes are {list(sizes)}): '
                'check its ann_file, classes and filter_cfg, or remove it from datasets'
            )


def _check_ratio(ratio: Sequence[float], sources: int) -> None:
    if np.ndim(ratio) != 1 or len(ratio) != sources:
        raise ValueError(
            f'dataset_ratio={ratio!r} must list one number for each of {sources} sources'
        )
    if not all(isinstance(r, Real) and 0 <= float(r) < math.inf for r in ratio) or not any(ratio):
        raise ValueError(
            f'dataset_ratio={ratio!r} must hold no negative number, and at least one above 0'
        )


def stream(
    size: int, start: int, count: int, seed: Sequence[int], shuffle: Shuffle | None = None
) -> np.ndarray:
    """Draws ``start`` to ``start + count`` of endless shuffled passes over ``size`` samples."""
    passes = 1 if shuffle else max(1, _CHUNK // size)
    span = passes * size
    draws = np.empty(count, index_type(size))
    for chunk in range(start // span, -(-(start + count) // span)):
        rng = np.random.default_rng([*seed, chunk])
        if shuffle:
            order = shuffle(rng)
        else:
            rows = np.tile(np.arange(size, dtype=draws.dtype), (passes, 1))
            order = rng.permuted(rows, axis=1, out=rows).ravel()
        offset = chunk * span - start
        first, last = max(offset, 0), min(offset + span, count)
        draws[first:last] = order[first - offset : last - offset]
    return draws


def interleave(counts: np.ndarray, machines: int, rng: np.random.Generator) -> np.ndarray:
    """The source of each draw, in random order.

    Sources change only every ``machines`` draws, so that a source's draws go to machines in turn.
    """
    numbers = np.arange(len(counts), dtype=np.min_scalar_type(len(counts)))
    rounds = np.repeat(numbers, counts // machines)
    rng.shuffle(rounds)
    return np.concatenate([np.repeat(rounds, machines), np.repeat(numbers, counts % machines)])


def announce_replacement() -> None:
    _announce_once(get_logger())


@cache
def _announce_once(logger: Logger) -> None:
    logger.info(f"mmext replaces mmdet's {', '.join(REPLACED)}")
