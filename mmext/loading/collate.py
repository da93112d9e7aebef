"""Brings a batch from a worker to its rank in one piece.

torch gives every tensor, even an empty list of boxes, new shared memory and a connection of its own.
Here the images go through memory that is used again, and all else as one pickle.
"""

import io
import mmap
import os
import pickle
from collections.abc import Sequence
from multiprocessing.reduction import DupFd
from typing import NamedTuple
from weakref import finalize

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from torch.utils.data import get_worker_info

from mmext.core.memory_file import MemoryFile, PassedDescriptor
from mmext.core.processes import keep_freed_memory

_ALIGNMENT = 64
# A worker's batches that are prefetched, in use, or about to be dropped.
_KEPT_CRATES = 6


class _Place(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int


class _Crate:
    """Shared memory for one batch's images. Its first byte is 1 until the rank has dropped them."""

    def __init__(self, size: int) -> None:
        self.file = MemoryFile.create('mmext-batch')
        os.ftruncate(self.file.fd, 2 * size)  # Batches vary, and unused pages take no memory.
        self.memory = mmap.mmap(self.file.fd, 0)


_crates: list[_Crate] = []


def _free_crate(size: int) -> _Crate:
    crate = next((crate for crate in _crates if not crate.memory[0]), None)
    if crate:
        _crates.remove(crate)
    if not crate or len(crate.memory) < size:
        crate = _Crate(size)
    crate.memory[0] = 1
    _crates[:] = [*_crates, crate][-_KEPT_CRATES:]
    return crate


def _as_array(value: object) -> np.ndarray | None:
    if not isinstance(value, torch.Tensor) or type(value) is not torch.Tensor:  # Not a subclass.
        return None
    try:
        return value.numpy()
    except (TypeError, RuntimeError):  # Such as bfloat16, a sparse tensor, or one with a gradient.
        return None


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, images: list[torch.Tensor]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._numbers = {id(image): number for number, image in enumerate(images)}

    def persistent_id(self, value: object) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: object) -> tuple:
        # Pickling a tensor as it is takes ten times as long.
        return NotImplemented if (array := _as_array(value)) is None else (_tensor, (array,))


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(array) if array.size else torch.from_numpy(array).new_empty(array.shape)


class _Unpacker(pickle.Unpickler):
    images: list[torch.Tensor]

    def persistent_load(self, number: int) -> torch.Tensor:
        return self.images[number]


class _Parcel:
    """Unpickles as the batch that it was made from."""

    def __init__(self, batch: object) -> None:
        inputs = batch.get('inputs') if isinstance(batch, dict) else None
        images = [image for image in _flat(inputs) if _as_array(image) is not None]
        places, size = [], _ALIGNMENT
        for array in (image.numpy() for image in images):
            places.append(_Place(array.shape, array.dtype, size))
            size += array.nbytes + -array.nbytes % _ALIGNMENT
        stream = io.BytesIO()
        _Packer(stream, images).dump(batch)
        crate = _free_crate(size)
        for image, (shape, dtype, offset) in zip(images, places, strict=True):
            np.ndarray(shape, dtype, crate.memory, offset)[...] = image.numpy()
        self._contents = DupFd(crate.file.fd), size, places, stream.getvalue()

    def __reduce__(self) -> tuple:
        return _unpack, self._contents


def _flat(inputs: object) -> list[torch.Tensor]:
    """Augmentation at test time nests the images in lists, and semi-supervised training in a dict."""
    if isinstance(inputs, dict | list | tuple):
        parts = inputs.values() if isinstance(inputs, dict) else inputs
        return [image for part in parts for image in _flat(part)]
    return [inputs] if isinstance(inputs, torch.Tensor) else []


def _unpack(descriptor: PassedDescriptor, size: int, places: list[_Place], rest: bytes) -> object:
    file = MemoryFile(descriptor.detach())
    memory = mmap.mmap(file.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    # Every image, and every view of one, keeps this array alive.
    whole: np.ndarray = np.ndarray(size, np.uint8, memory)
    finalize(whole, _hand_back, memory, os.getpid())
    unpacker = _Unpacker(io.BytesIO(rest))
    unpacker.images = [
        torch.from_numpy(np.ndarray(shape, dtype, whole.data, offset))
        for shape, dtype, offset in places
    ]
    return unpacker.load()


def _hand_back(memory: mmap.mmap, owner: int) -> None:
    if os.getpid() == owner:  # A forked child that drops its copy says nothing about the rank.
        memory[0] = 0


def compact_collate(data_batch: Sequence) -> object:
    """MMEngine's ``pseudo_collate``, whose batches the loader then gives, but sooner."""
    batch = pseudo_collate(data_batch)
    if get_worker_info() is None:
        return batch
    keep_freed_memory()
    return _Parcel(batch)
