"""Hands batches to the dataloader, and knows which of them have come out of it."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

import torch
from mmengine.dist import get_rank
from torch.utils.data import DataLoader

from mmext.core.protocols import Batch
from mmext.core.random_state import SeededBatch

from .dataloader import load_batches
from .recovery.bad_samples import BadSamples
from .recovery.sample_guard import Replaceable


class DrawnBatch(NamedTuple):
    epoch: int
    indices: Batch


def load(
    loader: DataLoader,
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
        loaded = load_batches(loader, requests())
    for samples in loaded:
        yield loading.popleft(), bad_samples.unpack(samples) if bad_samples else samples
