"""Tells the datasets that read ahead in which order this rank will draw from them."""

from collections.abc import Callable, Iterable

import numpy as np

from mmext.compat.datasets import gather, leaves
from mmext.core.protocols import ReadsAhead, Samples


def foretell(dataset: Samples, draws: Callable[[], Iterable[int]]) -> None:
    """``draws`` is called only if some dataset wants to know."""
    parts = list(leaves(dataset))
    if not any(isinstance(part, ReadsAhead) and part.reads_ahead() for part in parts):
        return
    # All samples are numbered in one row. A dataset that is listed twice takes one stretch of it.
    distinct = list({id(part): part for part in parts}.values())
    starts = np.cumsum([0, *map(len, distinct)])
    start_of = {id(part): start for part, start in zip(distinct, starts, strict=False)}
    numbers = gather(dataset, (start_of[id(part)] + np.arange(len(part)) for part in parts))
    drawn = numbers[np.fromiter(draws(), np.int64)]
    owners = starts.searchsorted(drawn, side='right') - 1
    cuts = np.cumsum(np.bincount(owners, minlength=len(distinct)))
    by_part = np.split(drawn[np.argsort(owners, kind='stable')], cuts)
    for part, own in zip(distinct, by_part, strict=False):
        if isinstance(part, ReadsAhead) and len(own):
            part.expect(own - start_of[id(part)], len(own) / len(drawn))
