"""torch.distributed's key-value store, through which ranks talk without a collective."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

_own_stores: list[dist.Store] = []


@contextmanager
def as_job_store(store: dist.Store) -> Iterator[None]:
    """For a job whose processes share a store, but have no process group."""
    _own_stores.append(store)
    try:
        yield
    finally:
        _own_stores.pop()


def job_store() -> dist.Store | None:
    """The store behind the default process group, or None without a group."""
    if _own_stores:
        return _own_stores[-1]
    if dist.is_available() and dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    return None


def second_connection(store: dist.Store) -> dist.Store:
    """The same store for another thread, which would block while the first thread waits on it."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return store
    return dist.TCPStore(store.host, store.port, is_master=False, timeout=timedelta(seconds=60))


def agree(key: str, proposal: str) -> str:
    """The proposal of whichever rank came first. It waits for no rank that comes later."""
    store = job_store()
    if store is None:
        return proposal
    # store.compare_set would do this in one call, but crashes the interpreter in torch 2.1.2.
    if store.add(f'mmext/{key}/proposals', 1) == 1:
        store.set(f'mmext/{key}', proposal)
    return store.get(f'mmext/{key}').decode()


def meet(
    store: dist.Store,
    key: str,
    ranks: int,
    patience: float,
    gives_up: Callable[[], object] = lambda: False,
) -> bool:
    """Sign in under ``key``, and say whether ``ranks`` ranks have within ``patience`` seconds."""
    came, deadline, pause = store.add(key, 1), time.monotonic() + patience, 0.001
    while came < ranks and time.monotonic() < deadline and not gives_up():
        time.sleep(pause)
        # Adding 0 reads a counter, and unlike store.get it never blocks.
        came, pause = store.add(key, 0), min(2 * pause, 0.05)
    return came >= ranks


class Mailbox:
    """Texts from any rank. Each is counted only once it is there, so that no reader can block."""

    def __init__(self, store: dist.Store, prefix: str, rank: int, world_size: int) -> None:
        self._store, self._rank = dist.PrefixStore(prefix, store), rank
        self._posted = self._total = 0
        self._fetched = [0] * world_size

    def post(self, text: str) -> None:
        self._store.set(f'{self._rank}/{self._posted}', text)
        self._posted += 1
        self._store.set(
            f'{self._rank}/count', str(self._posted)
        )  # Unlike add, it awaits no answer.
        self._store.add('total', 1)

    def fetch(self, remove: bool = False) -> list[str]:
        """Those that are new to this reader. If none is, that takes one request."""
        texts: list[str] = []
        if (total := self._store.add('total', 0)) == self._total:
            return texts
        self._total = total
        for rank, first in enumerate(self._fetched):
            if rank == self._rank and first == self._posted:
                continue
            self._fetched[rank] = self._store.add(f'{rank}/count', 0)
            for key in (f'{rank}/{number}' for number in range(first, self._fetched[rank])):
                texts.append(self._store.get(key).decode())
                if remove:
                    self._store.delete_key(key)
        return texts
