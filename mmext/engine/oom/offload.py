"""Keeps what autograd saves for the backward pass off the device, bit for bit."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, NamedTuple
from weakref import WeakValueDictionary

import torch
from mmengine.dist import get_world_size
from torch.multiprocessing.reductions import StorageWeakRef

from mmext.compat.torch_internals import versions
from mmext.core.errors import CannotRepeat
from mmext.core.processes import host_memory
from mmext.dist.env import job_env


@dataclass
class _Bytes:
    """Of one storage."""

    size: int
    in_ram: torch.Tensor | None = None
    place: int = 0  # Otherwise, in the file.


class _View(NamedTuple):
    """Kernels are chosen by layout, so a tensor must come back with the one that it had."""

    stored: _Bytes
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


class _OffloadStore:
    def __init__(self, model: torch.nn.Module, ram: int, file: IO[bytes]) -> None:
        resident = [t for t in (*model.parameters(), *model.buffers()) if not t.is_sparse]
        self._device, self._ram, self._file = resident[0].device, ram, file
        self._resident = {StorageWeakRef(tensor.untyped_storage()) for tensor in resident}
        # Neighbouring operators often save the same tensor.
        self._stored: WeakValueDictionary[tuple, _Bytes] = WeakValueDictionary()

    def put(self, tensor: torch.Tensor) -> torch.Tensor | _View:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not is_plain or tensor.device != self._device or tensor.is_conj() or tensor.is_neg():
            return tensor.detach()
        storage = tensor.untyped_storage()
        if (identity := StorageWeakRef(storage)) in self._resident:
            return tensor.detach()
        key = identity, *versions([tensor])
        if (stored := self._stored.get(key)) is None:
            stored = self._stored[key] = self._store(self._empty(torch.uint8).set_(storage))
        return _View(stored, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    def take(self, saved: torch.Tensor | _View) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        stored, dtype, *layout = saved
        if (raw := stored.in_ram) is None:
            raw = torch.empty(stored.size, dtype=torch.uint8)
            self._file.seek(stored.place)
            self._file.readinto(raw.numpy())  # type: ignore[attr-defined]
        return self._empty(dtype).set_(raw.to(self._device).untyped_storage(), *layout)

    def _empty(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(0, dtype=dtype, device=self._device)

    def _store(self, raw: torch.Tensor) -> _Bytes:
        if len(raw) <= self._ram:
            self._ram -= len(raw)
            return _Bytes(len(raw), in_ram=raw.to('cpu', copy=True))
        try:
            place = self._file.seek(0, os.SEEK_END)
            self._file.write(raw.cpu().numpy().data)
            self._file.flush()
        except OSError as error:
            raise CannotRepeat(
                f'the activations fit neither in RAM nor in {tempfile.gettempdir()} '
                f'({error.strerror}): set TMPDIR to a larger disk'
            ) from error
        return _Bytes(len(raw), place=place)


@contextmanager
def saved_off_the_device(model: torch.nn.Module, ram: int | None = None) -> Iterator[None]:
    """The block's forward and backward passes save up to ``ram`` bytes in RAM, and then in a file."""
    if ram is None:
        # All ranks of this machine may be doing the same.
        ranks = job_env.local_ranks(get_world_size())
        ram = host_memory().available // (2 * ranks) if next(model.parameters()).is_cuda else 0
    with tempfile.TemporaryFile() as file:
        shelf = _OffloadStore(model, ram, file)
        with torch.autograd.graph.saved_tensors_hooks(shelf.put, shelf.take):
            yield
