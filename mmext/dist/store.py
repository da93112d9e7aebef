"""The key-value store through which a job's processes talk without a collective."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Protocol

import torch.distributed as dist

from mmext.compat.collectives import default_store

from .env import job_env
from pathlib import Path


class KeyValueStore(Protocol):
    """The part of torch's ``Store`` that mmext uses."""

    def set(self, key: str, value: str | bytes, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...

    def add(self, key: str, amount: int, /) -> int: ...

    def delete_key(self, key: str, /) -> object: ...


@dataclass(frozen=True)
class JobStore:
    """Values, counters, an agreement and a barrier, under a prefix. ``StoreQueue`` adds a queue."""

    backend: KeyValueStore
    prefix: str = 'mmext'

    def under(self, name: str) -> 'JobStore':
        return replace(self, prefix=f'{self.prefix}/{name}')

    def set(self, key: str, value: str | bytes) -> None:
        self.backend.set(f'{self.prefix}/{key}', value)

    def get(self, key: str) -> bytes:
        """Blocks until the key has a value, so ask a counter first whether it has."""
        return self.backend.get(f'{self.prefix}/{key}')

    def delete(self, key: str) -> None:
        self.backend.delete_key(f'{self.prefix}/{key}')

    def add(self, key: str, amount: int = 1) -> int:
        return self.backend.add(f'{self.prefix}/{key}', amount)

    def count(self, key: str) -> int:
        """A counter's value. It never blocks."""
        return self.add(key, 0)

    def is_first(self, key: str) -> bool:
        """True for one caller in the whole job."""
        return self.add(key) == 1

    def agree(self, key: str, proposal: str) -> str:
        """The proposal of whichever rank came first. It waits for no rank that comes later."""
        # compare_set would do this in one call, but crashes the interpreter in torch 2.1.2.
        if self.is_first(f'{key}/proposals'):
            self.set(key, proposal)
        return self.get(key).decode()

    def forget_agreement(self, key: str) -> None:
        self.delete(key)
        self.delete(f'{key}/proposals')

    def barrier(
        self, key: str, ranks: int, timeout: float, gives_up: Callable[[], int] = lambda: False
    ) -> bool:
        """Whether ``ranks`` ranks have come here within ``timeout`` seconds."""
        came, deadline, pause = self.add(key), time.monotonic() + timeout, 0.001
        while came < ranks and time.monotonic() < deadline and not gives_up():
            time.sleep(pause)
            came, pause = self.count(key), min(2 * pause, 0.05)
        return came >= ranks

    def for_another_thread(self) -> 'JobStore':
        """On one connection, that thread would block while the first waits on the store."""
        store = self.backend
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if isinstance(store, dist.TCPStore):
            store = _connect(store.host, store.port, timeout=60)
        return replace(self, backend=store)


class StoreQueue:
    """Texts from any rank. Each is counted only once it is there, so that no reader can block."""

    def __init__(self, store: JobStore, rank: int, world_size: int) -> None:
        self._store, self._rank = store, rank
        self._posted = self._total = 0
        self._fetched = [0] * world_size

    def post(self, text: str) -> None:
        self._store.set(f'{self._rank}/{self._posted}', text)
        self._posted += 1
        # Unlike add, set awaits no answer.
        self._store.set(f'{self._rank}/count', str(self._posted))
        self._store.add('total')

    def fetch(self, remove: bool = False) -> list[str]:
        """Those that are new to this reader. If none is, that takes one request."""
        texts: list[str] = []
        if (total := self._store.count('total')) == self._total:
            return texts
        self._total = total
        for rank, first in enumerate(self._fetched):
            if rank == self._rank and first == self._posted:
                continue
            self._fetched[rank] = self._store.count(f'{rank}/count')
            for key in (f'{rank}/{number}' for number in range(first, self._fetched[rank])):
                texts.append(self._store.get(key).decode())
                if remove:
                    self._store.delete(key)
        return texts


class FolderStore:
    """A file for each key, which a shell script can look for. A counter is its file's size."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _file(self, key: str) -> Path:
        return self._folder / key.replace('/', '.')

    def set(self, key: str, value: str | bytes) -> None:
        self._file(key).write_bytes(value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._file(key).read_bytes()

    def add(self, key: str, amount: int) -> int:
        with self._file(key).open('ab') as file:
            file.write(bytes(amount))
            return file.tell()

    def delete_key(self, key: str) -> None:
        self._file(key).unlink()


_own_stores: list[JobStore] = []


def job_store() -> JobStore:
    """The job's store. A process that is alone gets a new, empty one at each call."""
    if _own_stores:
        return _own_stores[-1]
    return JobStore(default_store() or dist.HashStore())


@contextmanager
def as_job_store(store: JobStore) -> Iterator[None]:
    """For a job whose processes share a store, but have no process group."""
    _own_stores.append(store)
    try:
        yield
    finally:
        _own_stores.pop()


def torchrun_store(timeout: float = 5) -> JobStore:
    """In a rank, the store that all of the job's launchers share. It outlasts a restart."""
    store = _connect(job_env.address('pytorch'), job_env.port, timeout)
    return JobStore(dist.PrefixStore(job_env.torchrun_id, store))


def _connect(host: str, port: int, timeout: float) -> dist.TCPStore:
    return dist.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=timeout))
