"""Hands batches to the dataloader, and knows which of them have come out of it."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import torch
from mmengine.dist import get_rank

from mmext.core.protocols import Batch
from mmext.core.random_state import seed_generators
from mmext.engine.dataloader import GuardedLoader
from mmext.engine.recovery.bad_samples import BadSamples
from mmext.engine.recovery.sample_guard import Replaceable


@dataclass(frozen=True)
class SeededBatch:
    """A batch's indices, which seed the generators for each sample as the loader comes to it.

    It must not derive from list: pickle iterates over such an object to send it to a worker, which
    would seed the generators of the rank's own process.
    """

    indices: Batch
    seed: int
    step: int
    rank: int

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: int) -> int:
        return self.indices[place]

    def __iter__(self) -> Iterator[int]:
        for place, index in enumerate(self.indices):
            seed_generators('sample', self.seed, self.step, self.rank, place)
            yield index


class DrawnBatch(NamedTuple):
    epoch: int
    indices: Batch


def load(
    loader: GuardedLoader,
    batches: Iterable[DrawnBatch],
    first_step: int,
    seed: int | None,
    bad_samples: BadSamples | None,
    start_state: torch.Tensor | None = None,
) -> Iterator[tuple[DrawnBatch, object]]:
    """Each of ``batches`` paired with its loaded samples, however far the workers have read ahead.

    Args:
        seed: If given, each sample is seeded from this, its step, its rank and its place.
        bad_samples: If given, the loader is guarded, and replaces a sample that fails.
        start_state: If given, the loader starts as if torch's generator were in this state.
    """
    loading: deque[DrawnBatch] = deque()
    rank = get_rank()

    def requests() -> Iterator[Iterable]:
        for step, drawn in zip(count(first_step), batches):
            loading.append(drawn)
            indices = (
                drawn.indices if seed is None else SeededBatch(drawn.indices, seed, step, rank)
            )
            yield Replaceable(indices, f'{seed} {step} {rank}') if bad_samples else indices

    with torch.random.fork_rng([], enabled=start_state is not None):
        if start_state is not None:
            torch.set_rng_state(start_state)
        loaded = loader.load(requests())
    for samples in loaded:
        yield loading.popleft(), bad_samples.unpack(samples) if bad_samples else samples
