"""Decoded blocks in one file that all processes of a job on a machine share.

    header | index: key -> position | log: positions, oldest first | ring of blocks

Blocks of any size are appended to the ring, over the oldest ones. ``head`` counts every byte ever
appended, so a block is intact exactly while ``position >= head - capacity``.

- A writer moves ``head`` first, writes the block second and enters it in the index last. Killed at
  any point, it leaves nothing half-written that can be found.
- A reader copies without a lock, and then checks that ``head`` has not come round meanwhile.
- All locks are ``fcntl`` locks, which end with their process.
- Only written pages are read through the mapping and all writes are ``pwrite``, so a full disk is
  an error code and never a bus error.
"""

import fcntl
import math
import mmap
import os
import struct
from collections.abc import Callable, Sequence
from multiprocessing.util import Finalize
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from mmengine.logging import MMLogger

from mmext.raster.scenes.handles import process_lock

from . import file as cache_file

Key = tuple[int, int]

# head, hits, misses, blocks stored, blocks evicted
_HEADER = struct.Struct('5q')
# key, position, 1 if in use. One write, within one page, so it is never torn by a kill.
_ENTRY = struct.Struct('4q')
_KEY, _WORD = struct.Struct('2q'), struct.Struct('q')
_WAYS = 16
_BUCKET = _WAYS * _ENTRY.size
_PAGE, _ALIGNMENT = 4096, 64
SMALLEST = 2 * _PAGE
# Locks on bytes past the end of any file stand for blocks that are being decoded.
_DECODE_LOCKS = 1 << 60


class Piece(NamedTuple):
    """Asks for ``target[...] = block[part]``."""

    key: Key
    shape: tuple[int, ...]
    part: tuple[slice, ...] | EllipsisType
    target: np.ndarray


class _Lock:
    def __init__(self, fd: int, start: int, length: int = 1) -> None:
        self._fd, self._range = fd, (length, start)

    def __enter__(self, flags: int = 0) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_EX | flags, *self._range)

    def __exit__(self, *_: object) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_UN, *self._range)

    def acquire_if_free(self) -> bool:
        try:
            self.__enter__(fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True


class BlockCache:
    """Use ``attach``: file locks need a single descriptor in each process."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self._fd = cache_file.join(path)
        # A negative priority runs after the dataloader's workers have been stopped.
        Finalize(self, cache_file.leave, (path, self._fd), exitpriority=-1)
        self._lock = _Lock(self._fd, 0)
        with process_lock, self._lock:
            if os.fstat(self._fd).st_size == 0:
                os.ftruncate(self._fd, size - size % _PAGE)  # Sparse: it takes no memory yet.
        self.size = os.fstat(self._fd).st_size
        self._buckets = max(1, self.size // (_PAGE * _WAYS))
        self._log = _BUCKET * (1 + self._buckets)
        self._ring = self._log + self._buckets * _WAYS * _WORD.size
        self.capacity = self.size - self._ring
        self._map = mmap.mmap(self._fd, self.size, prot=mmap.PROT_READ)
        self._full = False

    def __reduce__(self) -> tuple:
        return attach, (self.path, self.size)

    def counters(self) -> dict[str, int]:
        """Totals over all processes of the job on this machine."""
        with process_lock, self._lock:
            head, hits, misses, _, evictions = self._header()
        held = min(head, self.capacity)
        return dict(hits=hits, misses=misses, evictions=evictions, bytes=held, size=self.size)

    def fill(self, pieces: Sequence[Piece], load: Callable[[Key], np.ndarray]) -> None:
        """Serve each piece from the cache, or else from ``load``, whose block is then kept."""
        with process_lock:
            for piece in self.copy_present(pieces):
                # Whoever else needs this block now waits for it instead of decoding it too.
                with _Lock(self._fd, _DECODE_LOCKS + hash(piece.key) % _DECODE_LOCKS):
                    if self.copy_present([piece]):
                        block = load(piece.key)
                        piece.target[...] = block[piece.part]
                        self._store(piece.key, block)

    def copy_present(self, pieces: Sequence[Piece]) -> list[Piece]:
        """Serve the pieces whose blocks are in the cache, and return the others."""
        with process_lock, self._lock:
            oldest = self._oldest(self._header()[0])
            positions = [self._find(piece.key) for piece in pieces]
        if max(positions) < oldest:
            return list(pieces)
        for (_, shape, part, target), position in zip(pieces, positions, strict=True):
            if position >= oldest:
                offset = self._ring + position % self.capacity
                target[...] = np.ndarray(shape, target.dtype, self._map, offset)[part]
        with process_lock, self._lock:
            head, hits, *rest = self._header()
            oldest = self._oldest(head)
            missing = [p for p, at in zip(pieces, positions, strict=True) if at < oldest]
            self._write(_HEADER.pack(head, hits + len(pieces) - len(missing), *rest), 0)
        return missing

    def _store(self, key: Key, block: np.ndarray) -> None:
        try:
            with self._lock:
                position = self._reserve(block.nbytes)
                if position is None:
                    return
                offset = self._ring + position % self.capacity
                # A writer that has stalled for a whole lap may still be writing here.
                writing = _Lock(self._fd, offset, block.nbytes)
                if not writing.acquire_if_free():
                    return
            try:
                self._write(np.ascontiguousarray(block).data.cast('B'), offset)
            finally:
                writing.__exit__()
            with self._lock:
                start = self._bucket_start(key)
                entries = list(_ENTRY.iter_unpack(os.pread(self._fd, _BUCKET, start)))
                # The key's own stale entry, else an empty one, else the oldest.
                ranks = [(entry[:2] != key, entry[3], entry[2]) for entry in entries]
                self._write(
                    _ENTRY.pack(*key, position, 1), start + ranks.index(min(ranks)) * _ENTRY.size
                )
        except OSError as error:
            if not self._full:
                MMLogger.get_current_instance().warning(
                    f'The cache in {self.path.parent} cannot grow ({error}). Tiles are still right, '
                    'but slower: free some space there, or lower cache.size.'
                )
            self._full = True

    def _reserve(self, size: int) -> int | None:
        """Count a miss, and claim room in the ring if the block can fit at all."""
        head, hits, misses, stored, evicted = self._header()
        position = None
        if size <= self.capacity:
            position = head
            if head % self.capacity + size > self.capacity:  # A block never wraps around.
                position += -head % self.capacity
            head = position + math.ceil(size / _ALIGNMENT) * _ALIGNMENT
            while evicted < stored and (
                stored - evicted >= self._buckets * _WAYS
                or self._logged(evicted) < self._oldest(head)
            ):
                evicted += 1
            self._write(_WORD.pack(position), self._log_slot(stored))
            stored += 1
        self._write(_HEADER.pack(head, hits, misses + 1, stored, evicted), 0)
        return position

    def _find(self, key: Key) -> int:
        bucket = os.pread(self._fd, _BUCKET, self._bucket_start(key))
        wanted = _KEY.pack(*key)
        at = bucket.find(wanted)
        while at > 0 and at % _ENTRY.size:
            at = bucket.find(wanted, at + 1)
        return -1 if at < 0 else _WORD.unpack_from(bucket, at + _KEY.size)[0]

    def _oldest(self, head: int) -> int:
        return max(0, head - self.capacity)

    def _bucket_start(self, key: Key) -> int:
        return _BUCKET * (1 + hash(key) % self._buckets)

    def _log_slot(self, number: int) -> int:
        return self._log + number % (self._buckets * _WAYS) * _WORD.size

    def _logged(self, number: int) -> int:
        return _WORD.unpack(os.pread(self._fd, _WORD.size, self._log_slot(number)))[0]

    def _header(self) -> tuple[int, ...]:
        return _HEADER.unpack(os.pread(self._fd, _HEADER.size, 0))

    def _write(self, data: bytes | memoryview, offset: int) -> None:
        if os.pwrite(self._fd, data, offset) != len(data):
            raise OSError('no space left')


attached: WeakValueDictionary[Path, BlockCache] = WeakValueDictionary()


def attach(path: Path, size: int) -> BlockCache:
    """The cache at ``path``. ``size`` counts only for the process that creates it."""
    cache = attached.get(path)
    if cache is None:
        cache = attached[path] = BlockCache(path, size)
    return cache
