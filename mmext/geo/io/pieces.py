"""The files of a surface, and which of them lie in a window."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import shapely

from .grid import Window

if TYPE_CHECKING:
    from .scene import Scene

_ROW = 1 << 32  # More than any surface's width.


class MosaicPiece(NamedTuple):
    """A file, and where its first pixel lies on the surface."""

    scene: 'Scene'
    col: int
    row: int


class Pieces:
    """A sequence of ``MosaicPiece``. ``scenes`` may load its items on demand.

    Args:
        frames: Each piece's left, top, right and bottom, in the surface's pixels.
    """

    def __init__(self, scenes: Sequence['Scene'], frames: np.ndarray, decoded_bytes: int) -> None:
        self.scenes, self.frames, self.decoded_bytes = scenes, frames, decoded_bytes
        # Sorted into bands as high as the highest piece, and within a band from left to right.
        self._largest = (frames[:, 2:] - frames[:, :2]).max(axis=0, initial=1).tolist()
        keys = frames[:, 1] // self._largest[1] * _ROW + frames[:, 0]
        self._order = np.argsort(keys, kind='stable')
        self._keys = keys[self._order]

    @classmethod
    def of(cls, pieces: Sequence[MosaicPiece]) -> 'Pieces':
        frames = [(x, y, x + s.grid.width, y + s.grid.height) for s, x, y in pieces]
        scenes = [piece.scene for piece in pieces]
        decoded_bytes = sum(scene.decoded_bytes for scene in scenes)
        return cls(scenes, np.array(frames, np.int64).reshape(-1, 4), decoded_bytes)

    def __reduce__(self) -> str | tuple:
        return (Pieces, (self.scenes, self.frames, self.decoded_bytes)) if self else 'NO_PIECES'

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, number: int) -> MosaicPiece:
        return MosaicPiece(self.scenes[number], *self.frames[number, :2].tolist())

    def __iter__(self) -> Iterator[MosaicPiece]:
        return map(self.__getitem__, range(len(self)))

    def meeting(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the pieces in a window, rising, and their frames clipped to it."""
        (col, row, width, height), (widest, highest) = window, self._largest
        bands = np.arange(row // highest - 1, (row + height) // highest + 1) * _ROW
        spans = self._keys.searchsorted(bands[:, None] + (col - widest, col + width)).tolist()
        numbers = np.sort(np.concatenate([self._order[start:end] for start, end in spans]))
        parts = self.frames[numbers].clip((col, row) * 2, (col + width, row + height) * 2)
        shown = (parts[:, 2:] > parts[:, :2]).all(axis=1)
        return numbers[shown], parts[shown]

    def showing(self, window: Window) -> int:
        """The piece that has most of a window, and of several the one it lies deepest in.

        For a window in a gap, that is the nearest piece.
        """
        numbers, parts = self.meeting(window)
        areas = (parts[:, 2:] - parts[:, :2]).prod(axis=1)
        numbers = numbers[areas == areas.max()] if len(numbers) else np.arange(len(self))
        centre, frames = np.add(window[:2], np.divide(window[2:], 2)), self.frames[numbers]
        depths = np.minimum(centre - frames[:, :2], frames[:, 2:] - centre).min(axis=1)
        return int(numbers[depths.argmax()])

    def outline(self) -> shapely.Geometry:
        """The surface without its gaps."""
        return shapely.union_all(shapely.box(*self.frames.T)).simplify(0)


NO_PIECES = Pieces.of(())
