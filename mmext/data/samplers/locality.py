"""Decides which datasets are swept (see sweep.py) and which are shuffled."""

from collections.abc import Sequence

import numpy as np
from mmengine.logging import MMLogger

from mmext.compat.datasets import cached_leaves, gather, leaves
from mmext.core.protocols import HasTiles, Samples
from mmext.dist.machines import machine_count

from .sweep import SCENE, Sweep

_FEW_LANES = 4


def sweep_basis(sources: Sequence[Samples]) -> dict | None:
    """The bytes of cache to plan for, and the options that they come from. None without a cache."""
    if not (cached := cached_leaves(sources)):
        return None
    sizes = sorted({leaf.cache_size_option for leaf in cached})
    return dict(budget=min(leaf.cache_budget for leaf in cached), sizes=sizes)


def plan_sweeps(
    sources: Sequence[Samples], weights: Sequence[float], world_size: int, budget: int
) -> tuple[list[Sweep | None], int]:
    """A sweep for each source that needs one, and the number of machines that they are split for."""
    cached = {id(leaf): leaf for leaf in cached_leaves(sources)}
    swept = [
        weight > 0 and bool(cached_leaves([source]))
        for source, weight in zip(sources, weights, strict=True)
    ]
    if not any(swept) or sum(leaf.decoded_bytes for leaf in cached.values()) <= budget:
        return [None] * len(sources), 1

    machines = machine_count(world_size)
    if world_size % machines:
        machines = 1
    # The cache forgets its oldest blocks, so a source's share of it is its share of the draws.
    shares = budget * np.multiply(weights, swept) / np.dot(weights, swept)
    sweeps = [
        Sweep(_layout(source), share, machines) if share else None
        for source, share in zip(sources, shares, strict=True)
    ]
    lanes, logger = sum(sweep.lanes for sweep in sweeps if sweep), MMLogger.get_current_instance()
    logger.info(f'The tiles do not fit in the cache: sweeping {lanes} regions at a time')
    if lanes < _FEW_LANES:
        logger.warning('Batches from so few regions can cost accuracy: raise cache.size')
    return sweeps, machines


def _layout(dataset: Samples) -> np.ndarray:
    layouts, scenes = [], 0
    for leaf in leaves(dataset):
        if isinstance(leaf, HasTiles):
            layout = np.array(leaf.tile_layout(), np.int64)
        else:  # Each plain image is a scene of its own, which takes no room in the cache.
            layout = np.ones((len(leaf), 8), np.int64)
            layout[:, SCENE] = np.arange(len(leaf))
        layout[:, SCENE] += scenes
        scenes = layout[:, SCENE].max(initial=scenes) + 1
        layouts.append(layout)
    return gather(dataset, iter(layouts))[: len(dataset)]
