"""Batch samplers that keep orientations apart. The contract is in docs/samplers.md."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from torch.utils.data import BatchSampler, Sampler

from mmext.compat.datasets import gather, image_sizes, leaves, sample_sources
from mmext.compat.stock_runner import let_runner_scale_lr_by_mean_batch
from mmext.compat.stock_samplers import rank_and_world_size
from mmext.core.log import get_logger
from mmext.core.options import true_or_false, whole_number
from mmext.core.protocols import Batch, BatchSize, HasEpoch, Samples, Seeded

from .batch_plan import Batching, BatchPlan, Buckets, plan_epoch
from .orders import order_of, usual_counts
from .reshard import cut
from .samplers import announce_replacement, check_sources, machines_of
from .stored_seed import serve_stock_loops
from .sweep import announce_order


def _portrait(dataset: Samples) -> np.ndarray:
    return gather(dataset, (np.less(*image_sizes(leaf).T) for leaf in leaves(dataset)))


class AspectRatioBatchSampler(BatchSampler):
    """mmdet's batches, but a last batch that is exactly full is kept, so ``len()`` is right."""

    def __init__(self, sampler: Sampler, batch_size: int, drop_last: bool = False) -> None:
        if not hasattr(sampler, 'dataset'):
            raise TypeError(f'{type(sampler).__name__} has no dataset: use DefaultSampler')
        super().__init__(sampler, whole_number(batch_size, 'batch_size'), bool(drop_last))
        self._portrait = _portrait(sampler.dataset).tobytes()
        announce_replacement()
        serve_stock_loops()

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.group(self.sampler, self.batch_size, fill=False):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def group(self, draws: Iterable[int], batch_size: BatchSize, fill: bool) -> Iterator[Batch]:
        """Full batches of one orientation, and then what is left of both."""
        waiting: list[Batch] = [[], []]
        for index in draws:
            side = self._portrait[index]
            waiting[side].append(index)
            if len(waiting[side]) == batch_size:
                yield waiting[side]
                waiting[side] = []
        yield from cut(waiting[True] + waiting[False], int(np.min(batch_size)), fill)


class MultiDataAspectRatioBatchSampler(BatchSampler):
    """Batches of one source and one orientation, exactly ``len()`` of them on every rank.

    Args:
        batch_size: One for each source, or one for all.
        num_datasets: If given, it is checked against the dataset.
        drop_last: Leave out what does not fill a step. False repeats batches to fill it.
        sync_sources: Give all ranks the same source in a step.
        even_mix: Give every step each source's share of the batches, to within one.
    """

    _buckets: Buckets | None = None

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int | Sequence[int],
        num_datasets: int | None = None,
        drop_last: bool = True,
        sync_sources: bool = False,
        even_mix: bool = False,
    ) -> None:
        if true_or_false(even_mix, 'even_mix') and sync_sources:
            raise ValueError(
                'even_mix=True mixes the sources in every step, and sync_sources=True gives a step '
                'one source: set only one of them'
            )
        self._order = order_of(sampler)
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last
        self._sources, self.num_datasets = sample_sources(sampler.dataset)
        if num_datasets not in (None, self.num_datasets):
            raise ValueError(
                f'num_datasets={num_datasets!r}, but the dataset has {self.num_datasets} sources: '
                'correct it or leave it out'
            )
        check_sources(np.bincount(self._sources, minlength=self.num_datasets).tolist())

        self._rank, world_size = rank_and_world_size(sampler)
        sizes = _batch_sizes(batch_size, self.num_datasets)
        self._batching = Batching(sizes, world_size, drop_last, sync_sources, even_mix=even_mix)
        counts = usual_counts(sampler, self._order, self._sources, self.num_datasets)
        self._steps = self._batching.steps(counts)
        self._check_enough(counts)
        self._read_sizes(sampler.dataset)
        self.mean_batch_size = float(np.average(sizes, weights=self._batching.batches(counts)))
        if np.ndim(batch_size):
            let_runner_scale_lr_by_mean_batch()
        announce_replacement()
        serve_stock_loops()

    def _read_sizes(self, dataset: Samples) -> None:
        self._portrait = _portrait(dataset)

    def _check_enough(self, counts: list[int]) -> None:
        batching = self._batching
        remedy = 'lower batch_size, use fewer ranks, or set drop_last=False'
        if self._steps == 0:
            raise ValueError(
                f'too little data for one step: the sources give {counts} draws an epoch, with '
                f'batch_size={self.batch_size} on {batching.world_size} ranks; {remedy}'
            )
        ranks = batching.world_size if batching.sync_sources else 1
        for source, batches in enumerate(batching.batches(counts)):
            if counts[source] and batching.divide(batches, ranks) == 0:
                get_logger().warning(
                    f'Source {source} is never trained on: its {counts[source]} draws an epoch do '
                    f'not fill {ranks} x {batching.batch_sizes[source]} samples; {remedy}'
                )

    def __len__(self) -> int:
        return self._steps

    def plan(self) -> BatchPlan:
        """The current epoch's batches for all ranks."""
        sampler = self.sampler
        return plan_epoch(
            self._order(sampler),
            self._sources,
            self._portrait,
            replace(self._batching, machines=machines_of(sampler)),  # A resume can change them.
            self._steps,
            self._generator(2),
            self._buckets,
        )

    def _generator(self, purpose: int) -> np.random.Generator:
        """One for the current epoch. The base sampler's has no ``purpose``."""
        sampler = self.sampler
        seed = sampler.seed % 2**64 if isinstance(sampler, Seeded) else 0
        epoch = sampler.epoch if isinstance(sampler, HasEpoch) else 0
        return np.random.default_rng([seed, epoch, purpose])

    def __iter__(self) -> Iterator[Batch]:
        # As a generator, it plans nothing for the iterator that DataLoader makes and throws away.
        plan = self.plan()
        announce_order(self.sampler.dataset, lambda: chain.from_iterable(plan.batches(self._rank)))
        yield from plan.batches(self._rank)

    def group(self, draws: Iterable[int], batch_size: BatchSize, fill: bool) -> Iterator[Batch]:
        """Full batches of one source and orientation, and then what is left of each source."""
        sizes = _batch_sizes(batch_size, self.num_datasets)
        waiting: dict[tuple[int, bool], Batch] = defaultdict(list)
        for index in draws:
            source = int(self._sources[index])
            key = source, bool(self._portrait[index])
            waiting[key].append(index)
            if len(waiting[key]) == sizes[source]:
                yield waiting.pop(key)
        for source, size in enumerate(sizes):
            yield from cut(waiting[source, True] + waiting[source, False], size, fill)


def _batch_sizes(batch_size: BatchSize, sources: int) -> list[int]:
    if isinstance(batch_size, str) or not isinstance(batch_size, Sequence | np.ndarray):
        return [whole_number(batch_size, 'batch_size')] * sources
    if len(batch_size) != sources:
        raise ValueError(
            f'batch_size={batch_size} lists {len(batch_size)} sizes for {sources} sources: '
            'give one for each source, or a single number'
        )
    return [whole_number(size, f'batch_size[{i}]') for i, size in enumerate(batch_size)]
