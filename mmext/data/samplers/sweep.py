"""An order of tiles that a cache smaller than the data can follow.

Scenes are cut into vertical strips, the regions. A region is read row by row, so only a band
across it needs to be in the cache. To keep batches varied, the line of regions is cut into several
parts, the lanes, which are read side by side.
"""

import numpy as np

# The columns of a dataset's ``tile_layout()``: a tile's scene and window, the size of its scene's
# blocks, and the bytes of a pixel.
SCENE, COL, ROW, WIDTH, HEIGHT, BLOCK_WIDTH, BLOCK_HEIGHT, PIXEL_BYTES = range(8)

# Regions are narrowed until the cache has room for this many lanes...
_WANTED_LANES = 8
# ...but not below this many blocks across, since a block on a border is decoded twice.
_NARROWEST = 4


class Sweep:
    """Plans sweeps over the tiles of ``layout`` for a cache of ``budget`` bytes a machine."""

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
