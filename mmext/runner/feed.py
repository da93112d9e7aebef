"""Hands batches to the dataloader, and knows which of them have come out of it."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

import torch
from mmengine.dist import get_rank
from torch.utils.data import DataLoader

from mmext.core.protocols import Batch
from mmext.upstream.loaders import load_batches

from .seeds import SeededBatch


class Drawn(NamedTuple):
    epoch: int
    indices: Batch


def load(
    loader: DataLoader,
    batches: Iterable[Drawn],
    first_step: int,
    seed: int | None,
    start_state: torch.Tensor | None = None,
) -> Iterator[tuple[Drawn, object]]:
    """Each of ``batches`` paired with its loaded samples, however far the workers have read ahead.

    Args:
        seed: If given, each sample is seeded from this, its step, its rank and its place.
        start_state: If given, the loader starts as if torch's generator were in this state.
    """
    loading: deque[Drawn] = deque()
    rank = get_rank()

    def requests() -> Iterator[Batch | SeededBatch]:
        for step, drawn in zip(count(first_step), batches):
            loading.append(drawn)
            yield drawn.indices if seed is None else SeededBatch(drawn.indices, seed, step, rank)

    with torch.random.fork_rng([], enabled=start_state is not None):
        if start_state is not None:
            torch.set_rng_state(start_state)
        loaded = load_batches(loader, requests())
    for samples in loaded:
        yield loading.popleft(), samples
