"""The votes of some tiles of a scene, their stored form, and their blending block by block."""

import sqlite3
import struct
from collections.abc import Iterable, Iterator

import numpy as np
import shapely
from rasterio import Affine, features

from mmext.geo.io.grid import Window
from mmext.geo.tiling.windows import Tiling

from .blending import NO_CLASS, Votes, blend

Block = tuple[Window, np.ndarray]  # A part of a map, as class numbers.

_COUNT, _ENTRY = struct.Struct('<I'), struct.Struct('<2I')  # An entry is a tile and a length.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
DROP TABLE IF EXISTS votes;
CREATE TABLE votes (x, y, stored);
CREATE INDEX by_place ON votes (x, y);
"""


def pack_votes(tiles: Iterable[tuple[int, Votes]]) -> bytes:
    stored = [(tile, votes.to_bytes()) for tile, votes in tiles]
    entries = (_ENTRY.pack(tile, len(votes)) + votes for tile, votes in stored)
    return b''.join([_COUNT.pack(len(stored)), *entries])


def _unpacked(packed: bytes) -> Iterator[tuple[int, bytes]]:
    start = _COUNT.size
    while start < len(packed):
        tile, length = _ENTRY.unpack_from(packed, start)
        start += _ENTRY.size + length
        yield tile, packed[start - length : start]


def blend_in_blocks(
    parts: Iterable[bytes], tiling: Tiling, side: int, file: sqlite3.Connection
) -> Iterator[Block]:
    """The blocks that any tile reaches, row by row. ``parts`` come in the order of their tiles.

    Votes wait in ``file`` until their row of blocks is complete, since a scene may be very wide.
    """
    file.executescript(_SCHEMA)
    top = 0
    for tile, stored in (entry for part in parts for entry in _unpacked(part)):
        row, col = divmod(tile, len(tiling.cols))
        while top + side <= tiling.rows[row]:
            yield from _row_of_blocks(file, tiling, top, side)
            top += side
        place = int(tiling.cols[col]), int(tiling.rows[row])
        file.execute('INSERT INTO votes VALUES (?, ?, ?)', (*place, stored))
    for rest in range(top, tiling.rows[-1] + tiling.height, side):
        yield from _row_of_blocks(file, tiling, rest, side)


def _row_of_blocks(
    file: sqlite3.Connection, tiling: Tiling, top: int, side: int
) -> Iterator[Block]:
    width = int(tiling.cols[-1]) + tiling.width
    bottom = min(top + side, int(tiling.rows[-1]) + tiling.height)
    starts = file.execute('SELECT DISTINCT x FROM votes')
    lefts = {left for (x,) in starts for left in range(x - x % side, x + tiling.width, side)}
    for left in sorted(lefts):
        window = left, top, min(side, width - left), bottom - top
        query = 'SELECT stored FROM votes WHERE x > ? AND x < ?'
        tiles = file.execute(query, (left - tiling.width, left + side))
        yield window, blend((Votes.from_bytes(stored) for (stored,) in tiles), window)
    file.execute('DELETE FROM votes WHERE y <= ?', [bottom - tiling.height])


def cut_to(blocks: Iterable[Block], area: shapely.Geometry) -> Iterator[Block]:
    """Only the pixels whose centres are in ``area`` keep their class."""
    shapely.prepare(area)
    for window, classes in blocks:
        col, row, width, height = window
        frame = shapely.box(col, row, col + width, row + height)
        if not area.covers(frame):
            if not (near := area & frame.buffer(1, join_style='mitre')).area:
                continue
            outside = features.geometry_mask(
                [near.buffer(0)], classes.shape, Affine.translation(col, row)
            )
            classes[outside] = NO_CLASS
        yield window, classes
