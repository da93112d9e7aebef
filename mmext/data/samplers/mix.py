"""The draws of a mix of sources, as pure functions of the seed and the epoch."""

from collections.abc import Callable, Sequence

import numpy as np

from .batch_plan import index_type

# Gives one pass over a source: a permutation of its samples.
Shuffle = Callable[[np.random.Generator], np.ndarray]

# A source with fewer samples than this is shuffled many passes at a time, to save calls to numpy.
_CHUNK = 4096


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
