"""Finds the batches that follow a position, without loading a sample."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from mmext.core.protocols import (
    Batch,
    Batches,
    FollowsEpochs,
    MicroBatches,
    PlansEpochs,
    base_sampler,
)
from mmext.core.random_state import seed_generators
from mmext.data.position import Position, Segment, Sharding
from mmext.data.samplers.epochs import Epochs
from mmext.data.samplers.reshard import in_step_order, reshard, skip_steps
from mmext.data.samplers.shaped_draws import without_seeds

from .sampler_recipe import SamplerRecipe


class RemainingBatches(NamedTuple):
    """What an epoch has left for this rank."""

    batches: Iterator[Batch | None]  # In an endless epoch, None follows each pass over the data.
    last_used: Batch  # On rank 0, its batch in the step before these. Empty if there is none.


class FastForward:
    """Knows this rank's epochs, and can work out those of any other job's ranks.

    Args:
        sets_epoch: Call the sampler's ``set_epoch`` before each pass.
        seed_of_rank: If given, the global generators are seeded from this before each batch is
            drawn, for the sake of samplers that use them.
    """

    def __init__(
        self,
        loader: DataLoader,
        recipe: SamplerRecipe,
        by_epoch: bool,
        sets_epoch: bool,
        seed_of_rank: Callable[[int], int] | None,
    ) -> None:
        self._recipe, self._by_epoch, self._sets_epoch = recipe, by_epoch, sets_epoch
        self._seed_of_rank = seed_of_rank
        samplers = [
            loader.batch_sampler,
            *(recipe.build(recipe.sharding, r) for r in recipe.ranks[1:]),
        ]
        self._epochs = list(map(self._epochs_of, samplers, recipe.ranks))
        self.jumps = self._epochs[0].jumps

    def batches(self, epoch: int) -> Iterator[Batch | None]:
        """As ``Epochs.batches``. A rank that plays several has ``MicroBatches`` in each step."""
        return map(
            _of_a_step, zip(*(epochs.batches(epoch) for epochs in self._epochs), strict=False)
        )

    def _epochs_of(self, batch_sampler: Batches, rank: int) -> Epochs:
        seeds = self._seed_of_rank
        seed_batch = partial(seed_generators, 'draw', seeds(rank)) if seeds else None
        return Epochs(batch_sampler, self._by_epoch, self._sets_epoch, seed_batch)

    def rest(self, position: Position) -> RemainingBatches:
        if not position.needs_reshard(self._recipe.sharding):
            batches = self.batches(position.epoch)
            used = deque(islice(filter(None, batches), position.steps), maxlen=1)
            return RemainingBatches(batches, first_batch(used[0]) if used else [])

        recipe, sharding = self._recipe, position.segments[0].sharding
        job = in_step_order(self._all_ranks(sharding, position.epoch))
        last_used: Batch = []
        for segment in (*position.segments, Segment(recipe.sharding, 0)):
            if segment.sharding != sharding:
                job = reshard(
                    job, sharding, segment.sharding, recipe.group, recipe.allows_short_batches
                )
            sharding = segment.sharding
            if segment.steps:
                last_used = skip_steps(job, segment.steps, sharding.world_size) or []
        # As plain lists, since a checkpoint stores the last batch.
        steps = zip(*[map(list, job)] * sharding.world_size, strict=False)
        own = slice(recipe.ranks.start, recipe.ranks.stop)
        return RemainingBatches((_of_a_step(step[own]) for step in steps), last_used)

    def _all_ranks(self, sharding: Sharding, epoch: int) -> list[Iterator[Batch]]:
        """The batches that each rank of a job with that sharding has in that epoch."""
        ranks, first = range(sharding.world_size), self._recipe.build(sharding, 0)
        if isinstance(first, PlansEpochs):
            if self._sets_epoch and isinstance(sampler := base_sampler(first), FollowsEpochs):
                sampler.set_epoch(epoch)
            return list(map(first.plan().batches, ranks))
        samplers: list[Batches] = [first, *(self._recipe.build(sharding, r) for r in ranks[1:])]
        return [filter(None, self._epochs_of(samplers[r], r).batches(epoch)) for r in ranks]


def _of_a_step(batches: tuple[Batch | None, ...]) -> Batch | None:
    return MicroBatches(batches) if len(batches) > 1 and all(batches) else batches[0]


def first_batch(step: Batch) -> Batch:
    return without_seeds(step[0] if isinstance(step, MicroBatches) else step)


def rescaled(position: Position, sharding: Sharding) -> Position:
    """About as many draws into the epoch, as if all had been drawn under ``sharding``."""

    def draws(segment: Segment) -> float:
        return (
            segment.steps
            * segment.sharding.world_size
            * float(np.mean(segment.sharding.batch_size))
        )

    steps = int(sum(map(draws, position.segments)) / draws(Segment(sharding, 1)))
    return replace(position, segments=(Segment(sharding, steps),))
