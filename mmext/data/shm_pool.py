"""Reusable shared memory, in which a worker's images go to its rank."""

import math
import mmap
import os
from typing import NamedTuple
from weakref import finalize, ref

import numpy as np

from mmext.core.memory_file import MemoryFile

_ALIGNMENT = 64
# The buffers that a worker keeps, for batches that are prefetched, in use or about to be dropped.
_KEPT = 6


class ArrayPlace(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class ShmBuffer:
    """The memory of one batch. Its first byte is 1 until the rank has dropped the batch."""

    def __init__(self, size: int) -> None:
        self.file = MemoryFile.create('mmext-batch')
        os.ftruncate(self.file.fd, size)
        self.memory = mmap.mmap(self.file.fd, 0)
        self.open()

    def open(self) -> None:
        self.memory[0], self.used = 1, _ALIGNMENT
        whole: np.ndarray = np.ndarray(len(self.memory), np.uint8, self.memory)
        # Every array in the buffer keeps `whole` alive, which shows if a transform still holds one.
        self._whole: np.ndarray | None = whole
        self._arrays, self._address = ref(whole), whole.ctypes.data

    def close(self) -> None:
        self._whole = None

    def is_free(self) -> bool:
        return not self.memory[0] and self._arrays() is None

    def has_room(self, size: int) -> bool:
        return self.used + size <= len(self.memory)

    def take(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        assert self._whole is not None
        array: np.ndarray = np.ndarray(shape, dtype, self._whole.data, self.used)
        self.used += _aligned(array.nbytes)
        return array

    def holds(self, array: np.ndarray) -> bool:
        return array.flags.c_contiguous and 0 < array.ctypes.data - self._address < self.used

    def put(self, array: np.ndarray) -> ArrayPlace:
        if self.holds(array):
            return ArrayPlace(array.shape, array.dtype, array.ctypes.data - self._address)
        place = ArrayPlace(array.shape, array.dtype, self.used)
        self.take(array.shape, array.dtype)[...] = array
        return place


class _ShmPool:
    def __init__(self) -> None:
        self._buffers: list[ShmBuffer] = []
        self._next: ShmBuffer | None = None  # For the batch that is being made.
        self._size = 0  # The bytes of the last batch. 0 in a process that sends no batches.

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Like ``np.empty``. If the array goes into the batch as it is, it need not be copied."""
        if self._size and not self._next:
            self._next = self._open(self._size)
        if self._next and self._next.has_room(math.prod(shape) * dtype.itemsize):
            return self._next.take(shape, dtype)
        return np.empty(shape, dtype)

    def pack(self, images: list[np.ndarray]) -> tuple[ShmBuffer, list[ArrayPlace]]:
        buffer, self._next = self._next, None
        sizes = [_aligned(image.nbytes) for image in images]
        self._size = _ALIGNMENT + sum(sizes)
        if buffer and not buffer.has_room(
            sum(size for size, image in zip(sizes, images, strict=True) if not buffer.holds(image))
        ):
            buffer.memory[0] = 0  # The rank will never see it.
            buffer.close()
            buffer = None
        buffer = buffer or self._open(self._size)
        places = list(map(buffer.put, images))
        buffer.close()
        return buffer, places

    def _open(self, size: int) -> ShmBuffer:
        buffer = next((buffer for buffer in self._buffers if buffer.is_free()), None)
        if buffer:
            self._buffers.remove(buffer)
            buffer.open()
        if not buffer or not buffer.has_room(size):
            buffer = ShmBuffer(3 * size)  # Batches vary, and unused pages take no memory.
        self._buffers = [*self._buffers, buffer][-_KEPT:]
        return buffer


shm_pool = _ShmPool()
os.register_at_fork(after_in_child=lambda: vars(shm_pool).update(vars(_ShmPool())))


def unpack(file: MemoryFile, size: int, places: list[ArrayPlace]) -> list[np.ndarray]:
    """Runs in the rank. The worker gets the buffer back once the arrays and views are gone."""
    memory = mmap.mmap(file.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    whole: np.ndarray = np.ndarray(size, np.uint8, memory)
    finalize(whole, _hand_back, memory, os.getpid())
    return [np.ndarray(shape, dtype, whole.data, offset) for shape, dtype, offset in places]


def _hand_back(memory: mmap.mmap, owner: int) -> None:
    if os.getpid() == owner:  # A forked child that drops its copy says nothing about the rank.
        memory[0] = 0
