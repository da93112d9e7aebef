"""The model's results for some tiles of a scene, their stored form, and their merging in bands."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from mmext.geo.tiling.windows import Tiling

from .merge import EDGE, Detections, merge_tiles
from .object_store import SceneObjects

ROW = np.dtype(
    [
        ('tile', '<u4'),  # Its number in the scene's tiling.
        ('box', '<f4', 4),  # In the tile's pixels.
        ('score', '<f4'),
        ('label', '<i4'),
        ('cut', '?'),  # It is at the edge of its scene, or of the valid pixels.
    ]
)
_COUNT = struct.Struct('<I')
_AT_A_TIME = 20_000  # Detections. A row of tiles with more is still merged as one.


class TileResults(NamedTuple):
    rows: np.ndarray  # In the order of their tiles.
    outlines: np.ndarray  # As WKB in the scene's pixels, or None.

    @classmethod
    def joined(cls, parts: Sequence['TileResults']) -> 'TileResults':
        nothing = cls(np.empty(0, ROW), np.empty(0, object))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    def where(self, keep: np.ndarray) -> 'TileResults':
        return TileResults(self.rows[keep], self.outlines[keep])

    def to_bytes(self) -> bytes:
        texts = [text or b'' for text in self.outlines]
        lengths = np.array(list(map(len, texts)), '<u4')
        return b''.join([_COUNT.pack(len(texts)), self.rows.tobytes(), lengths.tobytes(), *texts])

    @classmethod
    def from_bytes(cls, stored: bytes) -> 'TileResults':
        (count,) = _COUNT.unpack_from(stored)
        rows = np.frombuffer(stored, ROW, count, _COUNT.size)
        lengths = np.frombuffer(stored, '<u4', count, _COUNT.size + rows.nbytes)
        outlines, start = np.full(count, None), _COUNT.size + rows.nbytes + lengths.nbytes
        for row in np.flatnonzero(lengths):
            outlines[row] = stored[start : (start := start + int(lengths[row]))]
        return cls(rows, outlines)


def merge_in_bands(
    parts: Iterable[TileResults], tiling: Tiling, score_thr: float, at_a_time: int = _AT_A_TIME
) -> Iterator[SceneObjects]:
    """Yields objects that reach ``score_thr``, and weaker cut ones. ``parts`` come in order."""
    held, count, settled_rows = list[TileResults](), 0, 0
    for part in (part for part in parts if len(part.rows)):
        held.append(part)
        count += len(part.rows)
        row = int(part.rows['tile'][-1]) // len(tiling.cols)
        if count >= at_a_time and row > settled_rows:
            objects, rest = _settle(TileResults.joined(held), tiling, score_thr, tiling.rows[row])
            yield objects
            held, count, settled_rows = [rest], 0, row
    if len((rest := TileResults.joined(held)).rows):
        yield _settle(rest, tiling, score_thr, np.inf)[0]


def _settle(
    results: TileResults, tiling: Tiling, score_thr: float, line: float
) -> tuple[SceneObjects, TileResults]:
    """Objects that no tile from ``line`` down can add to, and the detections of the others."""
    rows = results.rows
    numbers, starts, tile_of = np.unique(rows['tile'], return_index=True, return_inverse=True)
    windows = tiling.windows(numbers)
    boxes, scores = (rows[name].astype(float) for name in ('box', 'score'))
    shapes = shapely.from_wkb(results.outlines) if any(results.outlines) else None
    seen = Detections(boxes, scores, rows['label'], shapes)
    runs = np.split(np.arange(len(rows)), starts[1:])
    tiles = [(window, seen.take(run)) for window, run in zip(windows.tolist(), runs, strict=True)]
    size = tiling.cols[-1] + tiling.width, tiling.rows[-1] + tiling.height
    found, parts, owners = merge_tiles(tiles, size)

    is_open, cut = np.zeros((2, len(parts)), bool)
    bottoms = windows[tile_of, 1] + rows['box'][:, 3].clip(0)
    is_open[owners[bottoms >= line - 2 * EDGE]] = True
    shaping = np.array([part for members in parts for part in members], int)
    cut[owners[shaping[rows['cut'][shaping]]]] = True
    # The threshold applies after merging, as in the metric: weak parts still join their object.
    kept = np.flatnonzero(~is_open & (cut | (found.scores >= np.float32(score_thr))))
    return SceneObjects(found.take(kept), cut[kept]), results.where(is_open[owners])
