"""What the model has seen in some tiles of a scene, and its stored form."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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


class Seen(NamedTuple):
    rows: np.ndarray  # In the order of their tiles.
    outlines: np.ndarray  # As WKB in the scene's pixels, or None.

    @classmethod
    def joined(cls, parts: Sequence['Seen']) -> 'Seen':
        nothing = cls(np.empty(0, ROW), np.empty(0, object))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    def where(self, keep: np.ndarray) -> 'Seen':
        return Seen(self.rows[keep], self.outlines[keep])

    def to_bytes(self) -> bytes:
        texts = [text or b'' for text in self.outlines]
        lengths = np.array(list(map(len, texts)), '<u4')
        return b''.join([_COUNT.pack(len(texts)), self.rows.tobytes(), lengths.tobytes(), *texts])

    @classmethod
    def from_bytes(cls, stored: bytes) -> 'Seen':
        (count,) = _COUNT.unpack_from(stored)
        rows = np.frombuffer(stored, ROW, count, _COUNT.size)
        lengths = np.frombuffer(stored, '<u4', count, _COUNT.size + rows.nbytes)
        outlines, start = np.full(count, None), _COUNT.size + rows.nbytes + lengths.nbytes
        for row in np.flatnonzero(lengths):
            outlines[row] = stored[start : (start := start + int(lengths[row]))]
        return cls(rows, outlines)
