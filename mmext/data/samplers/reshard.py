"""Deals what is left of an epoch to another number of ranks, as pure functions of its batches.

A job's batches are listed step by step, and within a step rank by rank. So rank ``r`` of ``w``
takes every ``w``-th batch, from the ``r``-th. All of this is lazy, since an epoch may be endless.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, cycle, islice, zip_longest

from mmext.core.protocols import Batch, BatchSize
from mmext.data.position import Sharding

Grouping = Callable[[Iterable[int], BatchSize, bool], Iterator[Batch]]  # As ``cut``.


class _Filler(list):
    """A repeated batch that only fills the last step of one sharding."""


def in_step_order(by_rank: Sequence[Iterable[Batch]]) -> Iterator[Batch]:
    return (batch for step in zip_longest(*by_rank) for batch in step if batch is not None)


def cut(draws: Iterable[int], size: int, fill: bool) -> Iterator[Batch]:
    """Batches of the draws as they come. With ``fill``, a short last one repeats its own draws."""
    draws = iter(draws)
    while batch := list(islice(draws, size)):
        yield list(islice(cycle(batch), size)) if fill else batch


def skip_steps(batches: Iterator[Batch], steps: int, world_size: int) -> Batch | None:
    """Use up that many steps, and return rank 0's batch in the last of them."""
    last = next(islice(batches, (steps - 1) * world_size, None), None)
    list(islice(batches, world_size - 1))
    return last


def reshard(
    batches: Iterator[Batch], old: Sharding, new: Sharding, group: Grouping, may_shorten: bool
) -> Iterator[Batch]:
    """The same draws as whole steps of the ``new`` sharding.

    The last step is filled by halving batches if ``may_shorten``, and failing that by repeats.
    """
    batches = (batch for batch in batches if not isinstance(batch, _Filler))
    if old.batch_size != new.batch_size:
        batches = group(chain.from_iterable(batches), new.batch_size, not may_shorten)
    ranks, held = new.world_size, []
    # Hold a step back, so that the last one has batches to halve.
    for batch in batches:
        held.append(batch)
        if len(held) == 2 * ranks:
            yield from held[:ranks]
            del held[:ranks]
    repeated = 0
    while len(held) % ranks:
        largest = max(held, key=len)
        if may_shorten and len(largest) > 1:
            at, half = held.index(largest), len(largest) // 2
            held[at : at + 1] = largest[:half], largest[half:]
        else:
            held.append(_Filler(held[repeated]))
            repeated += 1
    yield from held
