"""Builds the training loader's batch sampler again: for another seed, or for another job's ranks."""

import copy
import math
from collections.abc import Iterable, Iterator

import numpy as np
from mmengine.dist import get_rank, get_world_size
from mmengine.registry import DATA_SAMPLERS

from mmext.compat.stock_samplers import SamplerKind, kind_of, pretending
from mmext.core.protocols import (
    Batch,
    Batches,
    BatchSize,
    DropsLast,
    GroupsDraws,
    Seeded,
    Sweeps,
    base_sampler,
)
from mmext.data.position import Sharding, batch_size_of
from mmext.data.samplers.epochs import batches_in_order
from mmext.data.samplers.orders import has_fixed_epochs
from mmext.data.samplers.reshard import cut
from mmext.data.samplers.samplers import machines_of
from mmext.engine.dataloader import GuardedLoader

from .global_batch import divide


class SamplerRecipe:
    """How a loader's batch sampler was made.

    Args:
        config: The loader's config, which is empty if the user made the DataLoader.
        runner_seed: What the Runner offered the sampler: None under ``diff_rank_seed``.
    """

    def __init__(self, loader: GuardedLoader, config: dict, runner_seed: int | None) -> None:
        self._loader, self._config = loader, config
        sampler, options = base_sampler(loader.batch_sampler), config.get('sampler')
        has_config = isinstance(options, dict)
        self.can_build = has_config and isinstance(config.get('batch_sampler'), dict | None)

        given = options.get('seed', runner_seed) if isinstance(options, dict) else None
        self.uses_runner_seed = given is not None and 'seed' not in config['sampler']
        self.seed_was_drawn = has_config and given is None
        if given is None and isinstance(sampler, Seeded):
            given = sampler.seed
        self.seed = int(given or 0)

        size = batch_size_of(loader) or config.get('batch_size', 1)
        sizes = tuple(map(int, size)) if isinstance(size, Iterable) else int(size)
        self.sharding = Sharding(get_world_size(), sizes, machines_of(sampler))
        self._sweep_basis: dict | None = None
        self.ranks = range(get_rank(), get_rank() + 1)  # Those of the sharding that this one plays.
        self._config_sizes = np.array(sizes)

    def divide_as_on(self, nominal_ranks: float, least: int) -> float:
        """Give a step the images that the config's batches are on that many ranks, or the nearest.

        No batch gets fewer than ``least``. Returns on how many ranks the config would give that step.
        """
        # A batch size for each source is scaled as a whole. A sampler that has its own fills each
        # batch by a recipe, such as one labelled image to four others.
        ranks, unit = get_world_size(), math.gcd(*self._config_sizes.flat)
        is_fixed = 'batch_size' in self._config['sampler']
        batches, size = divide(unit * nominal_ranks / ranks, unit, unit if is_fixed else least)
        sizes = (self._config_sizes // unit * size).tolist()
        sizes = tuple(sizes) if isinstance(sizes, list) else sizes
        if (
            sharding := self.sharding._replace(world_size=ranks * batches, batch_size=sizes)
        ) != self.sharding:
            self.sharding, self.ranks = (
                sharding,
                range(get_rank() * batches, (get_rank() + 1) * batches),
            )
            self.rebuild()
        return ranks * batches * size / unit

    def rebuild(self) -> None:
        self._loader.replace_batch_sampler(self.build(self.sharding, self.ranks[0]))

    @property
    def allows_short_batches(self) -> bool:
        batches = self._loader.batch_sampler
        return isinstance(batches, DropsLast) and not batches.drop_last

    def group(self, draws: Iterable[int], batch_size: BatchSize, fill: bool) -> Iterator[Batch]:
        """Batch the draws as the loader's batch sampler would, as far as that is known."""
        batches = self._loader.batch_sampler
        if isinstance(batches, GroupsDraws):
            return batches.group(draws, batch_size, fill)
        return cut(draws, int(np.min(batch_size)), fill)

    def reseed(self, seed: int) -> None:
        """Make the loader's own batch sampler draw from ``seed``."""
        if seed == self.seed:
            return
        self.seed, sampler = seed, base_sampler(self._loader.batch_sampler)
        known = has_fixed_epochs(sampler) or kind_of(sampler) is not SamplerKind.UNKNOWN
        # An unknown sampler may have made a generator from its seed, and never read it again.
        if self.can_build and not known:
            self.rebuild()
        elif isinstance(sampler, Seeded):
            sampler.seed = seed

    def keep_sweep(self, basis: dict) -> None:
        """Make the sampler, and any that is built later, plan for the checkpoint's cache."""
        if isinstance(sampler := base_sampler(self._loader.batch_sampler), Sweeps):
            sampler.keep_sweep(basis)
            self.sharding = self.sharding._replace(machines=machines_of(sampler))
            self._sweep_basis = basis

    def build(self, sharding: Sharding, rank: int) -> Batches:
        """A new batch sampler for that rank of a job with that sharding."""
        own = self._loader.batch_sampler
        with pretending(rank, sharding.world_size, sharding.machines):
            options = {**self._config['sampler'], 'seed': self.seed}
            sampler = DATA_SAMPLERS.build(options, default_args=dict(dataset=self._loader.dataset))
            if self._sweep_basis and isinstance(sampler, Sweeps):
                sampler.keep_sweep(self._sweep_basis)
            if batches_in_order(own):  # A copy need not read every image's size again.
                twin = copy.copy(own)
                twin.sampler, twin.batch_size = sampler, sharding.batch_size
                return twin
            size = sharding.batch_size
            options = {
                **self._config['batch_sampler'],
                'batch_size': list(size) if isinstance(size, tuple) else size,
            }
            return DATA_SAMPLERS.build(options, default_args=dict(sampler=sampler))
