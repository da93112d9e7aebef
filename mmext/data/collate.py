"""Brings a batch from a worker to its rank in one piece.

torch gives every tensor, even an empty list of boxes, new shared memory and a new connection.
Here the images go through memory that is reused, and all else as one pickle.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.reduction import DupFd

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from torch.utils.data import get_worker_info

from mmext.core.memory_file import MemoryFile, PassedDescriptor
from mmext.core.nested import flatten
from mmext.core.processes import keep_freed_memory
from mmext.core.protocols import DataBatch

from .shm_pool import ArrayPlace, shm_pool, unpack

# Bytes. A tensor of this size, such as a map of classes, travels as the images do.
_LEAST_SHARED = 2**16
_PROTOCOL = 4  # Under the next, an array that is read-only would arrive so.


def _as_array(value: object) -> np.ndarray | None:
    if not isinstance(value, torch.Tensor) or type(value) is not torch.Tensor:  # Not a subclass.
        return None
    try:
        return value.numpy()
    except (TypeError, RuntimeError):  # Such as bfloat16, a sparse tensor, or one with a gradient.
        return None


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, images: list) -> None:
        super().__init__(stream, _PROTOCOL)
        self._images = set(map(id, images))
        self._numbers: dict[int, int] = {}
        self.shared: list[torch.Tensor] = []

    def persistent_id(self, value: object) -> int | None:
        if (array := _as_array(value)) is None or not array.flags.c_contiguous:
            return None
        is_shared = id(value) in self._images or array.nbytes >= _LEAST_SHARED
        if is_shared and id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.shared)
            self.shared.append(value)
        return self._numbers.get(id(value))

    def reducer_override(self, value: object) -> tuple:
        if (array := _as_array(value)) is None:
            return _without_neighbours(value) if isinstance(value, torch.Tensor) else NotImplemented
        if array.flags.c_contiguous:  # Pickling a tensor as it is takes ten times as long.
            return _tensor, (array,)
        # The order of an image's axes in memory decides which kernels a model runs on it.
        order = np.argsort(np.negative(array.strides), kind='stable')
        in_order = torch.from_numpy(np.ascontiguousarray(array.transpose(order)))
        if id(value) in self._images:
            self._images.add(id(in_order))
        return _permuted, (in_order, np.argsort(order).tolist())


def _without_neighbours(tensor: torch.Tensor) -> tuple:
    """Pickle would send all of the storage that a view lies in."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_leaf
    if is_plain and tensor.nbytes < tensor.untyped_storage().nbytes():
        tensor = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return tensor.__reduce_ex__(_PROTOCOL)


def _permuted(tensor: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return tensor.permute(axes)


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(array) if array.size else torch.from_numpy(array).new_empty(array.shape)


class _Unpacker(pickle.Unpickler):
    images: list[torch.Tensor]

    def persistent_load(self, number: int) -> torch.Tensor:
        return self.images[number]


class _PackedBatch:
    """Unpickles as the batch that it was made from."""

    def __init__(self, batch: DataBatch) -> None:
        inputs = batch.get('inputs') if isinstance(batch, dict) else None
        packer = _Packer(stream := io.BytesIO(), flatten(inputs))
        packer.dump(batch)
        buffer, places = shm_pool.pack([tensor.numpy() for tensor in packer.shared])
        self._contents = DupFd(buffer.file.fd), buffer.used, places, stream.getvalue()

    def __reduce__(self) -> tuple:
        return _unpack, self._contents


def _unpack(
    descriptor: PassedDescriptor, size: int, places: list[ArrayPlace], rest: bytes
) -> DataBatch:
    images = unpack(MemoryFile(descriptor.detach()), size, places)
    unpacker = _Unpacker(io.BytesIO(rest))
    unpacker.images = list(map(torch.from_numpy, images))
    return unpacker.load()


def compact_if_stock(collate: Callable) -> Callable:
    is_stock = (collate.func if isinstance(collate, partial) else collate) is pseudo_collate
    return compact_collate if is_stock else collate


def compact_collate(data_batch: Sequence) -> DataBatch | _PackedBatch:
    """The loader gives the same batches as with MMEngine's ``pseudo_collate``, but sooner."""
    batch = pseudo_collate(data_batch)
    if get_worker_info() is None:
        return batch
    keep_freed_memory()
    return _PackedBatch(batch)
