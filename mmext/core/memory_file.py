"""Memory that processes share. It has no name on any disk, so no kill can leave it behind."""

import ctypes
import mmap
import os
import resource
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Protocol, SupportsIndex
from weakref import finalize

import numpy as np

_MFD_CLOEXEC = 1


class PassedDescriptor(Protocol):
    def detach(self) -> int: ...


class MemoryFile:
    """A file in RAM, which the size of /dev/shm does not limit. Spawned workers get it too."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        finalize(self, os.close, fd)
        self._map: mmap.mmap | None = None
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft < 2 * fd < hard:  # A mix of hundreds of datasets would use up the usual 1,024.
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * fd), hard))

    @classmethod
    def create(cls, name: str) -> 'MemoryFile':
        # conda-forge's Python is built without os.memfd_create.
        fd = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.fchmod(fd, 0o600)
        return cls(fd)

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def write(self, data: bytes | memoryview, offset: int | None = None) -> int:
        """At ``offset``, or else at the end. Returns where that was."""
        start = self.size if offset is None else offset
        view, done = memoryview(data), 0
        while done < len(view):  # One call writes 2 GiB at most.
            done += os.pwrite(self.fd, view[done:], start + done)
        return start

    def view(self) -> memoryview:
        """All of it, read-only."""
        if self._map is None or len(self._map) < self.size:
            self._map = mmap.mmap(self.fd, self.size, prot=mmap.PROT_READ)
        return memoryview(self._map)

    def array(self, dtype: np.dtype, shape: tuple[int, ...], offset: int) -> 'MappedArray':
        mapped = np.ndarray(shape, dtype, self.view(), offset).view(MappedArray)
        mapped.origin = self.array, (dtype, shape, offset)
        return mapped

    @staticmethod
    def can_be_sent() -> bool:
        """Whether what is being pickled goes to a process that is being started."""
        return get_spawning_popen() is not None

    def __reduce__(self) -> tuple:
        if not self.can_be_sent():
            raise TypeError('a MemoryFile can be handed only to a process that is being started')
        return _receive, (DupFd(self.fd),)


def _receive(descriptor: PassedDescriptor) -> MemoryFile:
    return MemoryFile(descriptor.detach())


class MappedArray(np.ndarray):
    """An array in a ``MemoryFile``, which a spawned worker maps where it would copy another."""

    origin: tuple[Callable, tuple] | None = None  # Slices and copies have none.

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple:
        if self.origin and MemoryFile.can_be_sent():
            return self.origin
        return np.asarray(self).__reduce_ex__(protocol)

    def __array_wrap__(
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> np.ndarray:
        """The results of arithmetic are plain arrays and numbers."""
        return np.asarray(array)[()]
