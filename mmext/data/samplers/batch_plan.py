"""An epoch's batches for the whole job, as a pure function of the epoch's draws.

Every rank computes the same plan and takes its own column of it, so none has to ask another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

# A batch is a row of these columns. PURE is how many of its draws precede a change of orientation.
_START, _LENGTH, _PURE, _SOURCE, _POSITION = range(5)


@dataclass(frozen=True)
class Batching:
    """How draws become steps. With ``machines`` > 1, draw ``p`` is for machine ``p % machines``."""

    batch_sizes: Sequence[int]
    world_size: int
    drop_last: bool = True
    sync_sources: bool = False
    machines: int = 1
    even_mix: bool = False

    def divide(self, count: int, size: int) -> int:
        return count // size if self.drop_last else -(-count // size)

    def batches(self, counts: Sequence[int]) -> list[int]:
        """The batches that each source can fill, given its draws."""
        return [self.divide(n, size) for n, size in zip(counts, self.batch_sizes, strict=True)]

    def steps(self, counts: Sequence[int]) -> int:
        batches = self.batches(counts)
        groups = batches if self.sync_sources else [sum(batches)]
        return sum(self.divide(group, self.world_size) for group in groups)


class Buckets(NamedTuple):
    """For each sample, numbers that rise with its aspect ratio. Equal ones are kept together."""

    of_batches: np.ndarray  # These are compared within a source...
    of_steps: np.ndarray  # ...and these across sources.


@dataclass(frozen=True)
class BatchPlan:
    """Rank ``r`` trains step ``s`` on ``lengths[s, r]`` of ``indices``, from ``starts[s, r]``."""

    indices: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def batches(self, rank: int) -> Iterator[list[int]]:
        for start, length in zip(self.starts[:, rank], self.lengths[:, rank], strict=True):
            yield self.indices[start : start + length].tolist()


def plan_epoch(
    draws: np.ndarray,
    sources: np.ndarray,
    portrait: np.ndarray,
    batching: Batching,
    steps: int,
    rng: np.random.Generator,
    buckets: Buckets | None = None,
) -> BatchPlan:
    """Deal ``draws`` into exactly ``steps`` steps, keeping their order as far as batches allow.

    ``sources``, ``portrait`` and ``buckets`` describe the dataset's samples, which ``draws`` index.
    """
    of_batches = buckets.of_batches[draws] if buckets else None
    indices, groups = _cut_batches(
        draws, sources[draws], portrait[draws], of_batches, batching, rng
    )
    if not len(indices):
        # A tiny epoch of a varying mix may fill no batch. Other ranks expect steps: use short ones.
        batching = replace(batching, drop_last=False)
        return plan_epoch(draws, sources, portrait, batching, steps, rng, buckets)
    of_steps = buckets.of_steps[indices] if buckets else None
    if batching.even_mix:
        grid = _deal_evenly(groups, of_steps, steps, batching, rng)
        if buckets:  # The steps are in order of shape.
            grid = grid[np.argsort(grid[:, 0, _POSITION], kind='stable')]
        return BatchPlan(indices, grid[..., _START], grid[..., _LENGTH])
    world_size = batching.world_size
    if batching.sync_sources:
        wanted = np.array([batching.divide(len(group), world_size) for group in groups])
        if wanted.sum() != steps:  # The base sampler's mix varies by epoch.
            wanted = apportion(steps, [len(group) for group in groups])
    else:
        groups, wanted = [np.concatenate(groups)], np.array([steps])
    grids = []
    for count in wanted:
        batches = _resize(groups.pop(0), count * world_size, batching, rng)
        grids.append(_deal(batches, of_steps, world_size, batching.machines))
    grid = grids[0] if len(grids) == 1 else np.concatenate(grids)
    del grids, batches
    by_time = np.argsort(grid[:, 0, _POSITION], kind='stable')
    return BatchPlan(indices, grid[by_time, :, _START], grid[by_time, :, _LENGTH])


def apportion(total: int, weights: Sequence[float] | np.ndarray) -> np.ndarray:
    """Whole shares of ``total``, each less than 1 from its exact share."""
    exact = total * np.asarray(weights, float) / np.sum(weights)
    shares = exact.astype(np.int64)
    shares[np.argsort(shares - exact, kind='stable')[: total - shares.sum()]] += 1
    return shares


def index_type(count: int) -> np.dtype:
    return np.dtype(np.int32 if count < 2**31 else np.int64)


def _cut_batches(
    draws: np.ndarray,
    sources: np.ndarray,
    portrait: np.ndarray,
    buckets: np.ndarray | None,
    batching: Batching,
    rng: np.random.Generator,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Line up each source's portrait draws, then its others, and cut the line into batches.

    Only the batch that straddles the two can mix orientations.
    """
    lines, groups, offset = [], [], 0
    dtype = index_type(len(draws))
    for source, size in enumerate(batching.batch_sizes):
        line = np.flatnonzero(sources == source).astype(dtype)
        if batching.drop_last:
            # Drop at random. Dropping the tail would lose a rare orientation's images every epoch.
            line = np.delete(line, rng.choice(len(line), len(line) % size, replace=False))
        if batching.machines > 1:
            line = line[np.argsort(line % batching.machines, kind='stable')]
        if buckets is not None:
            line = line[np.argsort(buckets[line], kind='stable')]
        is_portrait = portrait[line]
        line = np.concatenate([line[is_portrait], line[~is_portrait]])
        turn = np.count_nonzero(is_portrait)

        starts = np.arange(0, len(line), size, dtype=dtype)
        group = np.empty((len(starts), 5), dtype)
        group[:, _START] = starts + offset
        group[:, _LENGTH] = np.minimum(size, len(line) - starts)
        group[:, _PURE] = np.minimum(size, np.where(starts < turn, turn, len(line)) - starts)
        group[:, _SOURCE] = source
        group[:, _POSITION] = line[starts]
        groups.append(group)
        lines.append(draws[line])
        offset += len(line)
    return np.concatenate(lines), groups


def _resize(
    batches: np.ndarray, count: int, batching: Batching, rng: np.random.Generator
) -> np.ndarray:
    """Leave out or repeat random batches to have ``count``. A repeat never mixes orientations."""
    surplus = len(batches) - count
    if surplus >= 0:
        return np.delete(batches, rng.choice(len(batches), surplus, replace=False), axis=0)
    full = batches[:, _PURE] == np.asarray(batching.batch_sizes)[batches[:, _SOURCE]]
    candidates = np.flatnonzero(full) if full.any() else np.arange(len(batches))
    repeats = batches[rng.choice(candidates, -surplus, replace=len(candidates) < -surplus)]
    repeats[:, _LENGTH] = repeats[:, _PURE]
    return np.concatenate([batches, repeats])


def _turns(batches: np.ndarray, buckets: np.ndarray | None) -> np.ndarray:
    """The key by which batches are dealt: their bucket, if any, and then the order of drawing."""
    if buckets is None:
        return batches[:, _POSITION]
    return buckets[batches[:, _START]].astype(np.int64) * 2**48 + batches[:, _POSITION]


def _deal(
    batches: np.ndarray, buckets: np.ndarray | None, world_size: int, machines: int
) -> np.ndarray:
    """Arrange batches as steps x ranks, in their turn and each on its own machine."""
    turns = _turns(batches, buckets)
    steps = len(batches) // world_size
    shares = np.argsort(batches[:, _POSITION] % machines, kind='stable').reshape(machines, -1)
    shares = np.take_along_axis(shares, np.argsort(turns[shares], kind='stable'), axis=1)
    by_step = shares.reshape(machines, steps, world_size // machines).transpose(1, 0, 2)
    return batches[by_step.reshape(steps, world_size)]


def _deal_evenly(
    groups: list[np.ndarray],
    buckets: np.ndarray | None,
    steps: int,
    batching: Batching,
    rng: np.random.Generator,
) -> np.ndarray:
    """Arrange batches as steps x ranks, so that steps differ by at most one batch of a source."""
    shares = apportion(steps * batching.world_size, [len(group) for group in groups])
    pairs = zip(groups, shares.tolist(), strict=True)
    batches = np.concatenate([_resize(group, share, batching, rng) for group, share in pairs])
    # A queue holds one source's batches for one machine, in their turn.
    queues = batches[:, _SOURCE] * batching.machines + batches[:, _POSITION] % batching.machines
    order = np.lexsort((_turns(batches, buckets), queues))
    batches, queues = batches[order], queues[order]
    # Give the batches to the steps in turn, so that each queue is spread evenly over the steps.
    step_of = np.resize(rng.permutation(steps), len(batches))
    step_of = step_of[np.lexsort((step_of, queues))]  # Earlier draws go to earlier steps.
    # Ranks are numbered machine by machine. Chance decides which of them gets which source.
    slots = np.lexsort((rng.random(len(batches)), queues % batching.machines, step_of))
    return batches[slots].reshape(steps, batching.world_size, -1)
