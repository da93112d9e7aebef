"""Finds the batches that follow a position, without loading a sample."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from mmengine.dist import get_rank
from torch.utils.data import DataLoader

from mmext.core.position import Leg, Position, Split
from mmext.core.protocols import Batch, Batches, FollowsEpochs, PlansEpochs, base_sampler
from mmext.sampling.epochs import Epochs
from mmext.sampling.redeal import in_step_order, redeal, skip_steps

from .recipe import SamplerRecipe
from .seeds import seed_generators


class Rest(NamedTuple):
    """What an epoch has left for this rank."""

    batches: Iterator[Batch | None]  # None marks the end of a pass: see Epochs.
    last_used: Batch | None  # On rank 0, its batch in the step before these.


class Finder:
    """Arguments are those of ``Epochs``."""

    def __init__(
        self,
        loader: DataLoader,
        recipe: SamplerRecipe,
        by_epoch: bool,
        sets_epoch: bool,
        seeds_draws: bool,
    ) -> None:
        self._recipe, self._sets_epoch = recipe, sets_epoch
        seed_batch = partial(seed_generators, 'draw', recipe.seed) if seeds_draws else None
        self._epochs_of = partial(
            Epochs, by_epoch=by_epoch, sets_epoch=sets_epoch, seed_batch=seed_batch
        )
        self.epochs = self._epochs_of(loader.batch_sampler)

    def needs_redeal(self, position: Position) -> bool:
        return any(leg.split != self._recipe.split for leg in position.legs)

    def rest(self, position: Position) -> Rest:
        if not self.needs_redeal(position):
            batches = self.epochs.batches(position.epoch)
            used = deque(islice(filter(None, batches), position.steps), maxlen=1)
            return Rest(batches, used[0] if used else None)

        recipe, split = self._recipe, position.legs[0].split
        job, last_used = in_step_order(self._all_ranks(split, position.epoch)), None
        for leg in (*position.legs, Leg(recipe.split, 0)):
            if leg.split != split:
                job = redeal(job, split, leg.split, recipe.group, recipe.allows_short_batches)
            split = leg.split
            if leg.steps:
                last_used = skip_steps(job, leg.steps, split.world_size)
        return Rest(islice(job, get_rank(), None, split.world_size), last_used)

    def _all_ranks(self, split: Split, epoch: int) -> list[Iterator[Batch]]:
        """The batches that each rank of a job with that split has in that epoch."""
        ranks, first = range(split.world_size), self._recipe.build(split, 0)
        if isinstance(first, PlansEpochs):
            if self._sets_epoch and isinstance(sampler := base_sampler(first), FollowsEpochs):
                sampler.set_epoch(epoch)
            return list(map(first.plan().batches, ranks))
        samplers: list[Batches] = [first, *(self._recipe.build(split, r) for r in ranks[1:])]
        return [filter(None, self._epochs_of(each).batches(epoch)) for each in samplers]


def rescaled(position: Position, split: Split) -> Position:
    """About as many draws into the epoch, as if all had been drawn under ``split``."""

    def draws(leg: Leg) -> float:
        return leg.steps * leg.split.world_size * float(np.mean(leg.split.batch_size))

    steps = int(sum(map(draws, position.legs)) / draws(Leg(split, 1)))
    return replace(position, legs=(Leg(split, steps),))
