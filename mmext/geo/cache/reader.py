"""Puts tiles together from blocks, with a reader for each of a dataset's scenes."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mmext.core.sizes import GIB, format_size
from mmext.geo.io.decode import decode, unmasked
from mmext.geo.io.grid import Window
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import is_url

from .blocks import BlockCache, Key, Piece

MAX_TILE_BYTES = 4 * GIB
# The columns of ``Readers.facts``.
BLOCK_WIDTH, BLOCK_HEIGHT, PIXEL_BYTES, DECODED_BYTES, VERSION, REMOTE = range(6)
_KEPT = 4096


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

    def absent_blocks(self, window: Window) -> list[Key]:
        """The window's blocks that the cache lacks. Empty if blocks must be decoded in order."""
        scene, (col, row, width, height) = self.scene, window
        if self.cache is None or scene.sequential:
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

    def _decode_block(self, key: Key) -> np.ndarray:
        grid, (width, height) = self.scene.grid, self.scene.block
        top, left = divmod(key[1], grid.width)
        window = (left, top, min(width, grid.width - left), min(height, grid.height - top))
        return decode(self.scene, window, self.max_open_files)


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
    pickles = [pickle.dumps(scene) for scene in scenes]
    facts = [(*s.block, s.pixel_bytes, s.decoded_bytes, s.version, is_url(s.path)) for s in scenes]
    return dict(
        scene_bytes=np.frombuffer(b''.join(pickles), np.uint8),
        scene_ends=np.cumsum([0, *map(len, pickles)]),
        scene_facts=np.array(facts, np.int64),
    )


class Readers:
    """A reader for each scene, made on demand from the ``scene_arrays`` among ``arrays``."""

    def __init__(
        self, arrays: dict[str, np.ndarray], cache: BlockCache | None, max_open_files: int
    ) -> None:
        self._bytes, self._ends = arrays['scene_bytes'], arrays['scene_ends']
        self.facts, self.cache, self._max_open_files = arrays['scene_facts'], cache, max_open_files
        self._made: dict[int, SceneReader] = {}
        self._ranges: dict[int, dict] = {}  # Measuring ranges is slow, so they outlive the readers.

    def __len__(self) -> int:
        return len(self.facts)

    def __iter__(self) -> Iterator[SceneReader]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> SceneReader:
        if (reader := self._made.get(number)) is None:
            number = range(len(self))[number]
            scene = pickle.loads(self._bytes[self._ends[number] : self._ends[number + 1]].data)
            ranges = self._ranges.setdefault(number, {})
            reader = SceneReader(scene, self.cache, self._max_open_files, ranges)
            if len(self._made) >= _KEPT:
                self._made.clear()
            self._made[number] = reader
        return reader
