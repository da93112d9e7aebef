"""Decoded blocks in one file that all processes of a job on a machine share.

    counters | index: key -> position | log: positions, oldest first | ring of blocks

Blocks of any size are appended to the ring, over the oldest ones. The *head* counts every byte ever
appended, so a block is intact exactly while ``position >= head - capacity``.

- A writer locks its place in the ring, moves the head, writes the block and enters it in the index,
  in that order. Killed at any point, it leaves nothing half-written that can be found.
- A reader copies without a lock, and then checks that the head has not come round meanwhile.
- A suspended process holds up no other. The others write past the place that it has locked, and
  decode for themselves the block that it has claimed.
- Only written pages are read through the mapping and blocks are written with ``pwrite``, so a full
  disk is an error code and never a bus error.
"""

import fcntl
import mmap
import os
import struct
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.util import Finalize
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from mmext.core.log import get_logger

from . import cache_file
from .cache_file import ROW_BYTES, CacheCounters, Claims, Count, try_lock, unlock

Key = tuple[int, int]
Load = Callable[[Key], np.ndarray]

# Key, position, and a checksum (seal) by which a reader detects an entry that is being rewritten.
_ENTRY = struct.Struct('4q')
_KEY, _WORD = struct.Struct('2q'), struct.Struct('q')
_WAYS = 16
_BUCKET, _BUCKET_LOG = _WAYS * _ENTRY.size, _WAYS * _WORD.size
_PAGE, _ALIGNMENT = 4096, 64
SMALLEST = 2 * _PAGE
_MOST_PROCESSES = 2048
# Seconds to wait for another process's block. A frozen container does not show as suspended.
_PATIENCE = 10


class Piece(NamedTuple):
    """Asks for ``target[...] = block[part]``."""

    key: Key
    shape: tuple[int, ...]
    part: tuple[slice, ...] | EllipsisType
    target: np.ndarray


class BlockCache:
    """Use ``attach``: file locks need a single descriptor in each process."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self._fd = cache_file.join(path)
        # Without a priority this does not run at exit, when prefetch threads may still write here.
        # When the cache is freed it runs after `leave`, since the newest weak reference goes first.
        Finalize(self, os.close, (self._fd,))
        # A negative priority runs after the dataloader's workers have been stopped.
        Finalize(self, cache_file.leave, (path, self._fd), exitpriority=-1)
        if os.fstat(self._fd).st_size == 0:
            fcntl.lockf(self._fd, fcntl.LOCK_EX, 1)
            if os.fstat(self._fd).st_size == 0:
                os.ftruncate(self._fd, size - size % _PAGE)  # Sparse: it takes no memory yet.
            unlock(self._fd, 0)
        self.size = os.fstat(self._fd).st_size
        # The capacity decides a sweep's order of tiles, so it must stay as it is for a given size.
        shares = max(1, self.size // (_PAGE * _WAYS))
        self._ring = _BUCKET + shares * (_BUCKET + _BUCKET_LOG)
        self.capacity = self.size - self._ring
        self._rows = min(_MOST_PROCESSES, 8 + 8 * shares)
        self._index = self._rows * ROW_BYTES
        self._buckets = (self._ring - self._index) // (_BUCKET + _BUCKET_LOG)
        self._log = self._index + self._buckets * _BUCKET
        self._map = mmap.mmap(self._fd, self.size, prot=mmap.PROT_READ)
        self._full = False
        self._pid = 0
        self._join()

    def __reduce__(self) -> tuple:
        return attach, (self.path, self.size)

    def _join(self) -> None:
        """A forked child has neither its parent's file locks nor its threads."""
        if self._pid != os.getpid():
            # Freeing the parent's mapping closes a descriptor, which drops all locks on the file.
            vars(self).pop('_counters', None)
            self._counters, self._claims = CacheCounters(self._fd, self._rows), Claims(self._fd)
            self._storing, self._pid = threading.Lock(), os.getpid()

    def counters(self) -> dict[str, int]:
        """Totals over all processes of the job on this machine."""
        self._join()
        hits, misses, stored = map(self._counters.total, Count)
        forgotten = max(0, stored - self._buckets * _WAYS)
        evictions = bisect_left(range(stored), self._oldest(), forgotten, key=self._logged)
        held = min(self._counters.head(), self.capacity)
        return dict(hits=hits, misses=misses, evictions=evictions, bytes=held, size=self.size)

    def has_overflowed(self) -> bool:
        self._join()
        return self._oldest() > 0

    def fill(self, pieces: Sequence[Piece], load: Load) -> None:
        """Serve each piece from the cache, or else from ``load``, whose block is then kept."""
        missing, waited = self.copy_present(pieces), 0.0
        while missing:
            missing = [piece for piece in missing if not self._serve(piece, load, waited)]
            if missing:  # Others are decoding them.
                pause = min(0.0002 + waited / 8, 0.02)
                time.sleep(pause)
                waited += pause

    def _serve(self, piece: Piece, load: Load, waited: float) -> bool:
        claims = self._claims
        claimed = claims.take(piece.key)
        try:
            if not self.copy_present([piece]):
                return True
            is_stuck = waited > 0.01 and claims.holder_is_suspended(piece.key)
            gives_up = waited > _PATIENCE or is_stuck
            if claimed or gives_up:
                block = load(piece.key)
                piece.target[...] = block[piece.part]
                self._store(piece.key, block)
            return claimed or gives_up
        finally:
            if claimed:
                claims.release(piece.key)

    def absent(self, keys: Iterable[Key]) -> list[Key]:
        self._join()
        oldest = self._oldest()
        return [key for key in keys if self._find(key) < oldest]

    def fetch(self, key: Key, load: Load) -> None:
        """Bring a block into the cache, unless it is there or another thread is decoding it."""
        self._join()
        if self._counters.row is not None and not self._full and self._claims.take(key):
            try:
                if self.absent([key]):
                    self._store(key, load(key))
            finally:
                self._claims.release(key)

    def copy_present(self, pieces: Sequence[Piece]) -> list[Piece]:
        """Serve the pieces whose blocks are in the cache, and return the others."""
        self._join()
        oldest = self._oldest()
        positions = [self._find(piece.key) for piece in pieces]
        if max(positions) < oldest:
            return list(pieces)
        for (_, shape, part, target), position in zip(pieces, positions, strict=True):
            if position >= oldest:
                offset = self._ring + position % self.capacity
                target[...] = np.ndarray(shape, target.dtype, self._map, offset)[part]
        oldest = self._oldest()
        missing = [piece for piece, at in zip(pieces, positions, strict=True) if at < oldest]
        self._counters.add(Count.HITS, len(pieces) - len(missing))
        return missing

    def _store(self, key: Key, block: np.ndarray) -> None:
        self._counters.add(Count.MISSES)
        if block.nbytes > self.capacity or self._counters.row is None:
            return
        try:
            with self._storing:
                if (position := self._reserve(block.nbytes)) is None:
                    return
                offset = self._ring + position % self.capacity
                try:
                    slot = self._log_slot(self._counters.total(Count.STORED))
                    self._write(_WORD.pack(position), slot)
                    self._counters.add(Count.STORED)
                    self._write(np.ascontiguousarray(block).data.cast('B'), offset)
                finally:
                    unlock(self._fd, offset, block.nbytes)
                self._enter(key, position)
        except OSError as error:
            if not self._full:
                get_logger().warning(
                    f'The cache in {self.path.parent} cannot grow ({error}). Tiles are still '
                    'right, but slower: free some space there, or lower cache.size.'
                )
            self._full = True

    def _reserve(self, size: int) -> int | None:
        """Lock space at the head of the ring, and move the head past it."""
        for attempt in range(1, 33):
            position = head = self._counters.head()
            if head % self.capacity + size > self.capacity:  # A block never wraps around.
                position += -head % self.capacity
            offset = self._ring + position % self.capacity
            end = position + size + -size % _ALIGNMENT
            if try_lock(self._fd, offset, size):
                if self._counters.head() == head:
                    self._counters.move_head(end)
                    return position
                unlock(self._fd, offset, size)
            elif attempt % 8:  # Another writer is about to move the head.
                time.sleep(0.0002)
            else:  # That writer has stalled, and may write here whenever it resumes.
                self._counters.move_head(end)
        return None

    def _enter(self, key: Key, position: int) -> None:
        start = self._bucket_start(key)
        entries = _ENTRY.iter_unpack(os.pread(self._fd, _BUCKET, start))
        # The key's own stale entry, else an empty one, else the oldest.
        ranks = [(entry[:2] != key, bool(entry[3]), entry[2]) for entry in entries]
        entry = _ENTRY.pack(*key, position, _seal(key, position))
        self._write(entry, start + ranks.index(min(ranks)) * _ENTRY.size)

    def _find(self, key: Key) -> int:
        bucket = os.pread(self._fd, _BUCKET, self._bucket_start(key))
        wanted, newest = _KEY.pack(*key), -1
        at = bucket.find(wanted)
        while at >= 0:
            if at % _ENTRY.size == 0:
                *_, position, seal = _ENTRY.unpack_from(bucket, at)
                if seal == _seal(key, position):
                    newest = max(newest, position)
            at = bucket.find(wanted, at + 1)
        return newest

    def _oldest(self) -> int:
        return max(0, self._counters.head() - self.capacity)

    def _bucket_start(self, key: Key) -> int:
        return self._index + _BUCKET * (hash(key) % self._buckets)

    def _log_slot(self, number: int) -> int:
        return self._log + number % (self._buckets * _WAYS) * _WORD.size

    def _logged(self, number: int) -> int:
        return _WORD.unpack(os.pread(self._fd, _WORD.size, self._log_slot(number)))[0]

    def _write(self, data: bytes | memoryview, offset: int) -> None:
        if os.pwrite(self._fd, data, offset) != len(data):
            raise OSError('no space left')


def _seal(key: Key, position: int) -> int:
    return hash((*key, position)) | 1  # Never 0, which an empty entry has.


attached: WeakValueDictionary[Path, BlockCache] = WeakValueDictionary()


def attach(path: Path, size: int) -> BlockCache:
    """The cache at ``path``. ``size`` counts only for the process that creates it."""
    cache = attached.get(path)
    if cache is None:
        cache = attached[path] = BlockCache(path, size)
    return cache
