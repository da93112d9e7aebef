"""Puts tiles together from blocks, with a reader for each of a dataset's scenes."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mmext.core.sizes import GIB, format_size
from mmext.geo.io.decode import decode, unmasked
from mmext.geo.io.grid import Window
from mmext.geo.io.pieces import NO_PIECES, Pieces
from mmext.geo.io.scene import Scene
from mmext.geo.io.surface import is_remote, pieces_of

from .blocks import BlockCache, Key, Piece

MAX_TILE_BYTES = 4 * GIB
# The columns of ``Readers.facts``.
BLOCK_WIDTH, BLOCK_HEIGHT, PIXEL_BYTES, DECODED_BYTES, VERSION, REMOTE = range(6)
_KEPT = 4096
# Where pieces overlap, these outrank any distance from a piece's edge.
_IS_VALID, _HAS_CONTENT = 1 << 29, 1 << 28
_DEEPEST = (1 << 14) - 1


class FilePart(NamedTuple):
    """What one file has of a window."""

    reader: 'SceneReader'
    window: Window  # In the file's pixels.
    place: tuple[slice, slice]  # The rows and columns of the whole window.
    is_alone: bool  # No other file has any of it.


@dataclass(frozen=True, eq=False)
class SceneReader:
    scene: Scene
    cache: BlockCache | None = None
    max_open_files: int = 1
    ranges: dict = field(default_factory=dict, repr=False)  # Percentiles that have been measured.

    def __deepcopy__(self, memo: dict) -> 'SceneReader':
        return self  # A reader travels in a pipeline's results, which Mosaic deep-copies.

    def read(self, window: Window) -> np.ndarray:
        """A fresh H x W x C array."""
        scene, cache = self.scene, self.cache
        col, row, width, height = window
        if min(col, row) < 0 or col + width > scene.grid.width or row + height > scene.grid.height:
            raise ValueError(
                f'window {window} reaches outside the {scene.grid.width} x {scene.grid.height} '
                f'pixels of {scene.name}'
            )
        check_tile_bytes(scene, width, height)
        if scene.pieces:
            return self.composed(window)[0]
        # A warp always goes by blocks, so that its pixels do not depend on the cache.
        block_bytes = scene.block[0] * scene.block[1] * scene.pixel_bytes
        if not scene.warped and (cache is None or block_bytes > cache.capacity):
            return decode(scene, window, self.max_open_files)

        tile = np.empty((height, width, scene.channels), scene.dtype)
        pieces = self._pieces(window, tile)
        if cache is None:
            for piece in pieces:
                piece.target[...] = self._decode_block(piece.key)[piece.part]
        elif scene.sequential and 2 * scene.decoded_bytes <= cache.capacity:
            self._fill_top_down(cache, pieces)
        else:
            cache.fill(pieces, self._decode_block)
        return tile

    def file_parts(self, window: Window) -> list[FilePart]:
        """A part for each piece in the window. A lone scene has one."""
        if not (pieces := self.scene.pieces):
            return [FilePart(self, window, np.s_[:, :], True)]
        numbers, frames = pieces.meeting(window)
        starts_before = (frames[:, None, :2] < frames[:, 2:]).all(axis=2)
        alone = (starts_before & starts_before.T).sum(axis=1) == 1
        parts, (col, row, *_) = [], window
        for number, frame, is_alone in zip(numbers.tolist(), frames.tolist(), alone, strict=True):
            (scene, left, top), (x0, y0, x1, y1) = pieces[number], frame
            inner = x0 - left, y0 - top, x1 - x0, y1 - y0
            place = np.s_[y0 - row : y1 - row, x0 - col : x1 - col]
            parts.append(FilePart(replace(self, scene=scene), inner, place, is_alone))
        return parts

    def composed(self, window: Window) -> tuple[np.ndarray, list[tuple[FilePart, np.ndarray]]]:
        """A surface's pixels, and each part with the pixels that it has won from earlier parts."""
        scene, parts, shape = self.scene, self.file_parts(window), window[:1:-1]
        if len(parts) == 1 and parts[0].window[2:] == window[2:]:
            return parts[0].reader.read(parts[0].window), [(parts[0], np.array(True))]
        tile = np.zeros((*shape, scene.channels), scene.dtype)
        if scene.nodata is not None:
            blank = scene.nodata if scene.palette is None else scene.palette[int(scene.nodata)]
            tile[...] = np.array(blank).astype(scene.dtype)
        best, winners = np.zeros(shape, np.int32), []
        for part in parts:
            pixels, wins = part.reader.read(part.window), np.array(True)
            if part.is_alone:
                tile[part.place] = pixels
            else:
                merit = part.reader.merit(part.window, pixels)
                wins = merit > best[part.place]
                np.copyto(best[part.place], merit, where=wins)
                np.copyto(tile[part.place], pixels, where=wins[..., None])
            winners.append((part, wins))
        return tile, winners

    def merit(self, window: Window, pixels: np.ndarray) -> np.ndarray:
        """Where pieces overlap, the highest is shown.

        A collar need not be marked as nodata, but it is black or white, or lies along the edge.
        """
        (col, row, width, height), grid = window, self.scene.grid
        xs = np.arange(col, col + width, dtype=np.int32)
        ys = np.arange(row, row + height, dtype=np.int32)
        across, down = np.minimum(xs + 1, grid.width - xs), np.minimum(ys + 1, grid.height - ys)
        merit = np.outer(down.clip(max=_DEEPEST), across.clip(max=_DEEPEST))
        planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))  # Far faster to reduce.
        white = np.iinfo(pixels.dtype).max if pixels.dtype.kind == 'u' else 0
        merit += (planes.any(axis=0) & (planes != white).any(axis=0)) * np.int32(_HAS_CONTENT)
        if (valid := self.valid_pixels(window, pixels)) is None:
            return merit + _IS_VALID
        return merit + valid * np.int32(_IS_VALID)

    def absent_blocks(self, window: Window) -> list[Key]:
        """The window's blocks that the cache lacks. Empty if blocks must be decoded in order.

        A surface has no blocks of its own: ask its ``file_parts``.
        """
        scene, (col, row, width, height) = self.scene, window
        if self.cache is None or scene.sequential or scene.pieces:
            return []
        return self.cache.absent(
            (scene.version, top * scene.grid.width + left)
            for top in _block_starts(row, height, scene.block[1])
            for left in _block_starts(col, width, scene.block[0])
        )

    def fetch(self, key: Key) -> None:
        """Bring one of the ``absent_blocks`` into the cache."""
        assert self.cache is not None
        self.cache.fetch(key, self._decode_block)

    def valid_pixels(self, window: Window, pixels: np.ndarray | None = None) -> np.ndarray | None:
        """Which pixels are not nodata, NaN or masked. None if all are. ``pixels`` saves a read."""
        scene = self.scene
        if scene.pieces:
            shown = np.zeros(window[:1:-1], bool)
            for reader, inner, place, is_alone in self.file_parts(window):
                known = pixels[place] if pixels is not None and is_alone else None
                own = reader.valid_pixels(inner, known)
                shown[place] |= True if own is None else own
            return None if shown.all() else shown
        valid = unmasked(scene, window, self.max_open_files)
        may_be_blank = scene.nodata is not None or scene.dtype.kind == 'f'
        if may_be_blank and (valid is None or valid.any()):
            pixels = self.read(window) if pixels is None else pixels
            if not scene.is_surely_valid(pixels):
                valid = scene.valid(pixels) if valid is None else valid & scene.valid(pixels)
        return None if valid is None or valid.all() else valid

    def has_valid_pixel(self, window: Window) -> bool:
        valid = self.valid_pixels(window)
        return valid is None or bool(valid.any())

    def _fill_top_down(self, cache: BlockCache, pieces: list[Piece]) -> None:
        """On a miss, keep the whole scene: its decoder starts from the top for every block."""
        if missing := cache.copy_present(pieces):
            grid = self.scene.grid
            nothing = np.empty((0, 0, self.scene.channels), self.scene.dtype)
            blocks = self._pieces((0, 0, grid.width, grid.height), nothing)
            if self.scene.orientation.rows_reversed:
                blocks.reverse()
            cache.fill([b._replace(part=np.s_[:0, :0]) for b in blocks], self._decode_block)
            cache.fill(missing, self._decode_block)

    def _pieces(self, window: Window, tile: np.ndarray) -> list[Piece]:
        scene = self.scene
        col, row, width, height = window
        block_width, block_height = scene.block
        pieces = []
        for top in _block_starts(row, height, block_height):
            rows = min(block_height, scene.grid.height - top)
            y0, y1 = max(row, top), min(row + height, top + rows)
            for left in _block_starts(col, width, block_width):
                cols = min(block_width, scene.grid.width - left)
                x0, x1 = max(col, left), min(col + width, left + cols)
                key = scene.version, top * scene.grid.width + left
                part = slice(y0 - top, y1 - top), slice(x0 - left, x1 - left)
                target = tile[y0 - row : y1 - row, x0 - col : x1 - col]
                pieces.append(Piece(key, (rows, cols, tile.shape[2]), part, target))
        return pieces

    def _block_window(self, key: Key) -> Window:
        grid, (width, height) = self.scene.grid, self.scene.block
        top, left = divmod(key[1], grid.width)
        return left, top, min(width, grid.width - left), min(height, grid.height - top)

    def _decode_block(self, key: Key) -> np.ndarray:
        return decode(self.scene, self._block_window(key), self.max_open_files)


def check_tile_bytes(scene: Scene, width: int, height: int) -> None:
    if (size := width * height * scene.pixel_bytes) > MAX_TILE_BYTES:
        raise ValueError(
            f'{width:,} x {height:,} pixels of {scene.name} take {format_size(size)}, past the '
            f'limit of {format_size(MAX_TILE_BYTES)} for a tile: give a smaller tile_size or fewer '
            'bands. `mmext predict` cuts a whole scene into tiles.'
        )


def _block_starts(start: int, length: int, side: int) -> range:
    return range(start - start % side, start + length, side)


def scene_arrays(scenes: Sequence[Scene]) -> dict[str, np.ndarray]:
    """Pieces are stored one by one after the scenes, so a worker loads only those that it reads."""
    bare = (replace(s, pieces=NO_PIECES, parts=None) if s.pieces else s for s in scenes)
    files = (file for scene in scenes for file in scene.pieces.scenes)
    pickles = [pickle.dumps(scene) for scene in (*bare, *files)]
    facts = [(*s.block, s.pixel_bytes, s.decoded_bytes, s.version, is_remote(s)) for s in scenes]
    return dict(
        scene_bytes=np.frombuffer(b''.join(pickles), np.uint8),
        scene_ends=np.cumsum([0, *map(len, pickles)]),
        scene_facts=np.array(facts, np.int64),
        piece_frames=np.vstack([scene.pieces.frames for scene in scenes]),
        piece_ends=np.cumsum([0, *(len(scene.pieces) for scene in scenes)]),
    )


class _StoredScenes(Sequence[Scene]):
    def __init__(self, pickles: np.ndarray, ends: np.ndarray) -> None:
        self._pickles, self._ends, self._loaded = pickles, ends, dict[int, Scene]()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> Scene:  # type: ignore[override]
        if (scene := self._loaded.get(number)) is None:
            number = range(len(self))[number]
            scene = pickle.loads(self._pickles[self._ends[number] : self._ends[number + 1]].data)
            if len(self._loaded) >= _KEPT:
                self._loaded.clear()
            self._loaded[number] = scene
        return scene


class Readers:
    """A reader for each scene, made on demand from the ``scene_arrays`` among ``arrays``."""

    def __init__(
        self, arrays: dict[str, np.ndarray], cache: BlockCache | None, max_open_files: int
    ) -> None:
        self._bytes, self._ends = arrays['scene_bytes'], arrays['scene_ends']
        self._frames, self._piece_ends = arrays['piece_frames'], arrays['piece_ends']
        self.facts, self.cache, self._max_open_files = arrays['scene_facts'], cache, max_open_files
        self._made: dict[int, SceneReader] = {}
        self._ranges: dict[int, dict] = {}  # Measuring ranges is slow, so they outlive the readers.

    def __len__(self) -> int:
        return len(self.facts)

    @property
    def files(self) -> int:
        return int(np.diff(self._piece_ends).clip(1).sum())

    def file(self, number: int) -> Scene:
        """The files are numbered scene by scene."""
        starts = np.cumsum([0, *np.diff(self._piece_ends).clip(1)])
        place = int(starts.searchsorted(number, 'right')) - 1
        return pieces_of(self[place].scene).scenes[number - starts[place]]

    def __iter__(self) -> Iterator[SceneReader]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> SceneReader:
        if (reader := self._made.get(number)) is None:
            number = range(len(self))[number]
            ranges = self._ranges.setdefault(number, {})
            reader = SceneReader(self._scene(number), self.cache, self._max_open_files, ranges)
            if len(self._made) >= _KEPT:
                self._made.clear()
            self._made[number] = reader
        return reader

    def _scene(self, number: int) -> Scene:
        scene = _StoredScenes(self._bytes, self._ends)[number]
        start, end = self._piece_ends[number : number + 2].tolist()
        if start == end:
            return scene
        files = _StoredScenes(self._bytes, self._ends[len(self) + start : len(self) + end + 1])
        decoded_bytes = int(self.facts[number, DECODED_BYTES])
        return replace(scene, pieces=Pieces(files, self._frames[start:end], decoded_bytes))
