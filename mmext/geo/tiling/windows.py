"""Where a scene's tiles lie, whatever their targets are."""

from typing import NamedTuple

import numpy as np
import shapely

from mmext.geo.io.grid import Grid


def tile_count(length: int, size: int, overlap: int) -> int:
    return 1 + max(0, -(-(length - size) // (size - overlap)))


def tile_starts(length: int, size: int, overlap: int) -> np.ndarray:
    """The last tile is shifted back to end at the edge."""
    starts = np.arange(tile_count(length, size, overlap)) * (size - overlap)
    return np.minimum(starts, max(0, length - size))


class Tiling(NamedTuple):
    """Tiles are numbered row by row."""

    cols: np.ndarray  # Where each column of tiles starts.
    rows: np.ndarray
    width: int
    height: int

    @classmethod
    def of(cls, grid: Grid, size: int, overlap: int) -> 'Tiling':
        cols, rows = tile_starts(grid.width, size, overlap), tile_starts(grid.height, size, overlap)
        return cls(cols, rows, min(size, grid.width), min(size, grid.height))

    def windows(self, tiles: np.ndarray | None = None) -> np.ndarray:
        """The column, row, width and height of each tile, or of these."""
        cols, rows, width, height = self
        tiles = np.arange(len(rows) * len(cols), dtype=np.int32) if tiles is None else tiles
        windows = np.empty((len(tiles), 4), np.int32)
        windows[:, 0], windows[:, 1] = cols[tiles % len(cols)], rows[tiles // len(cols)]
        windows[:, 2:] = width, height
        return windows

    def sole_part(self, tile: int) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of what no other tile shows. That may be nothing."""
        row, col = divmod(tile, len(self.cols))
        (left, right), (top, bottom) = (
            (
                starts[n - 1] + side if n else 0,
                starts[n + 1] if n + 1 < len(starts) else starts[n] + side,
            )
            for starts, n, side in ((self.cols, col, self.width), (self.rows, row, self.height))
        )
        return left, top, right, bottom

    def reach(self, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The first column and row of the tiles that each rectangle meets, and how many of each."""
        cols, rows, width, height = self
        x0, y0, x1, y1 = bounds.T
        first_col = np.searchsorted(cols + width, x0, 'right')
        first_row = np.searchsorted(rows + height, y0, 'right')
        across, down = np.searchsorted(cols, x1) - first_col, np.searchsorted(rows, y1) - first_row
        return first_col, first_row, across, down

    def meeting(self, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tile and the row of ``bounds`` for each pair of them that overlap, by tile."""
        first_col, first_row, across, down = self.reach(bounds)
        counts = across * down
        numbers = np.repeat(np.arange(len(counts)), counts)
        nth = np.arange(len(numbers)) - np.repeat(np.cumsum(counts) - counts, counts)
        row, col = np.divmod(nth, across[numbers])
        tiles = (first_row[numbers] + row) * len(self.cols) + first_col[numbers] + col
        order = np.argsort(tiles, kind='stable')
        return tiles[order], numbers[order]


def pairs_meeting(windows: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like ``Tiling.meeting``, for windows that lie anywhere. Pairs that only touch count too."""
    tree = shapely.STRtree(shapely.box(*bounds.T))
    tiles, numbers = tree.query(
        shapely.box(*windows[:, :2].T, *(windows[:, :2] + windows[:, 2:]).T)
    )
    order = np.lexsort((numbers, tiles))
    return tiles[order], numbers[order]
