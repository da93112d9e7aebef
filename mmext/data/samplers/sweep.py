"""Orders tiles so that a cache smaller than the data can follow, and tells datasets that order."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from mmext.compat.datasets import cached_leaves, gather, leaves
from mmext.core.log import get_logger
from mmext.core.protocols import HasTiles, Samples, UsesCache
from mmext.dist.env import job_env

# The columns of a dataset's ``tile_layout()``: a tile's scene and window, the size of its scene's
# blocks, and the bytes of a pixel.
SCENE, COL, ROW, WIDTH, HEIGHT, BLOCK_WIDTH, BLOCK_HEIGHT, PIXEL_BYTES = range(8)

# Regions are narrowed until the cache can hold this many lanes...
_WANTED_LANES = 8
# ...but not below this many blocks across, since a block on a border is decoded twice.
_NARROWEST = 4
_FEW_LANES = 4


class Sweep:
    """Plans sweeps over the tiles of ``layout`` for a cache of ``budget`` bytes a machine.

    Scenes are cut into vertical strips, the regions. A region is read row by row, so only a band
    across it needs to be in the cache. To keep batches varied, the line of regions is cut into
    several parts, the lanes, which are read side by side.
    """

    def __init__(self, layout: np.ndarray, budget: float, machines: int = 1) -> None:
        self._machines = machines
        layout = layout.astype(np.int64)
        self._rows, self._cols = layout[:, ROW], layout[:, COL]
        _, scenes = np.unique(layout[:, SCENE], return_inverse=True)
        right = (self._cols + layout[:, WIDTH] - 1) // layout[:, BLOCK_WIDTH]
        across = np.zeros(scenes.max() + 1, np.int64)
        np.maximum.at(across, scenes, right + 1)

        # A block stays in use until the rows of tiles have passed it.
        bottom = (self._rows + layout[:, HEIGHT] - 1) // layout[:, BLOCK_HEIGHT]
        spanned = np.zeros_like(across)
        np.maximum.at(spanned, scenes, bottom + 1 - self._rows // layout[:, BLOCK_HEIGHT])
        band = spanned[scenes] * layout[:, BLOCK_HEIGHT]
        # Where blocks are only a few rows high, the next row of tiles needs room as well.
        band = np.maximum(band, 3 * layout[:, HEIGHT] // 2)
        column_bytes = band * layout[:, BLOCK_WIDTH] * layout[:, PIXEL_BYTES]
        overhang = -(-layout[:, WIDTH] // layout[:, BLOCK_WIDTH])
        widest = np.maximum(budget // (_WANTED_LANES * column_bytes), _NARROWEST * overhang)
        strips = -(-across[scenes] // widest.astype(np.int64))
        strip = (self._cols // layout[:, BLOCK_WIDTH]) * strips // across[scenes]
        _, self._regions = np.unique(scenes * strips.max() + strip, return_inverse=True)
        self._region_count = int(self._regions.max()) + 1

        columns = np.minimum(across[scenes], -(-across[scenes] // strips) + overhang)
        fitting = int(budget // np.mean(columns * column_bytes))
        self.lanes = max(1, min(fitting, -(-self._region_count // machines)))

    def __call__(self, rng: np.random.Generator) -> np.ndarray:
        """A permutation of the tiles, in which position ``p`` is for machine ``p % machines``."""
        turn = rng.permutation(self._region_count)[self._regions]
        down, right = rng.choice([-1, 1], (2, self._region_count))[:, self._regions]
        line = np.lexsort((self._cols * right, self._rows * down, turn))
        order = np.empty_like(line)
        for machine, share in enumerate(np.array_split(line, self._machines)):
            # Each round takes the next tile of every lane, with the lanes in a new random order.
            rounds = np.arange(len(share)) % max(1, -(-len(share) // self.lanes))
            order[machine :: self._machines] = share[np.argsort(rounds + rng.random(len(share)))]
        return order


def sweep_basis(sources: Sequence[Samples]) -> dict | None:
    """The bytes of cache to plan for, and the options that they come from. None without a cache."""
    if not (cached := cached_leaves(sources)):
        return None
    sizes = sorted({leaf.cache_size_option for leaf in cached})
    return dict(budget=min(leaf.cache_budget for leaf in cached), sizes=sizes)


def plan_sweeps(
    sources: Sequence[Samples], weights: Sequence[float], world_size: int, budget: int
) -> tuple[list[Sweep | None], int]:
    """Returns a sweep for each source that needs one, and the number of machines to split for."""
    cached = {id(leaf): leaf for leaf in cached_leaves(sources)}
    swept = [
        weight > 0 and bool(cached_leaves([source]))
        for source, weight in zip(sources, weights, strict=True)
    ]
    if not any(swept) or sum(leaf.decoded_bytes for leaf in cached.values()) <= budget:
        return [None] * len(sources), 1

    machines = job_env.machines(world_size)
    if world_size % machines:
        machines = 1
    # The cache forgets its oldest blocks, so a source's share of it is its share of the draws.
    shares = budget * np.multiply(weights, swept) / np.dot(weights, swept)
    sweeps = [
        Sweep(_layout(source), share, machines) if share else None
        for source, share in zip(sources, shares, strict=True)
    ]
    lanes, logger = sum(sweep.lanes for sweep in sweeps if sweep), get_logger()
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


def announce_order(dataset: Samples, draws: Callable[[], Iterable[int]]) -> None:
    """Tells datasets that read ahead which samples come. Without any, ``draws`` is not called."""
    parts = list(leaves(dataset))
    if not any(isinstance(part, UsesCache) and part.reads_ahead() for part in parts):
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
    for part, indices in zip(distinct, by_part, strict=False):
        if isinstance(part, UsesCache) and len(indices):
            part.expect(indices - start_of[id(part)], len(indices) / len(drawn))
