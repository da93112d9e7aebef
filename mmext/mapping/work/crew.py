"""How the first process lends tasks to helpers, through torch.distributed's key-value store.

There is no process group, and the leader never waits for a helper. So one that is slow, late or dead
costs only time, and the machines need no disk in common. A helper draws a ticket for each task
that it has room for. The leader serves the tickets in order, and collects what is left under them.
"""

import json
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from mmext.upstream.store import meet

from .tasks import Task

POLL_SECONDS = 0.02
_CHUNK = 4 * 2**20  # The store refuses a value of more than 8 MiB.
_PATIENCE = 60  # For a helper that has yet to connect when all is done.
_HANDED_BACK = -1


class Briefing(NamedTuple):
    settings: dict[str, str]
    scene_count: int
    cache_size: int
    channels: int  # Of a tile.


def connect(address: str, port: int, hosts: bool, attempt: int) -> dist.Store:
    timeout = timedelta(minutes=10)
    store = dist.TCPStore(address, port, is_master=hosts, timeout=timeout, wait_for_workers=False)
    # torchrun's own store outlives a restart.
    return dist.PrefixStore(f'mmext/predict/{attempt}', store)


def _count(store: dist.Store, key: str) -> int:
    return store.add(key, 0)  # Unlike store.get, it never blocks.


class Leader:
    def __init__(self, store: dist.Store) -> None:
        self._store, self._served, self._answers = store, 0, 0
        self._lent: dict[int, Task] = {}

    def brief(self, briefing: Briefing) -> None:
        self._store.set('briefing', json.dumps(briefing))
        self._store.add('briefed', 1)

    def lend(self, tasks: Iterator[Task]) -> list[Task]:
        """As many as helpers have asked for."""
        tickets, lent = range(self._served + 1, _count(self._store, 'asked') + 1), []
        for self._served, task in zip(tickets, tasks, strict=False):
            self._store.set(f'task/{self._served}', task.to_json())
            self._lent[self._served] = task
            lent.append(task)
        if lent:
            self._store.add('served', len(lent))
        return lent

    def collect(self) -> Iterator[tuple[Task, bytes | None]]:
        """What helpers have seen. None for a task that one could not do."""
        before, self._answers = self._answers, _count(self._store, 'answers')
        for ticket in list(self._lent) if self._answers > before else ():
            if chunks := _count(self._store, f'chunks/{ticket}'):
                keys = [f'seen/{ticket}/{number}' for number in range(chunks)]
                seen = None if chunks == _HANDED_BACK else b''.join(map(self._store.get, keys))
                for key in (*keys, f'chunks/{ticket}', f'task/{ticket}'):
                    self._store.delete_key(key)
                yield self._lent.pop(ticket), seen

    def dismiss(self, ranks: int) -> None:
        """The store may end with this process, so the other ``ranks`` get time to hear of it."""
        self._store.add('over', 1)
        meet(self._store, 'left', ranks, _PATIENCE)


class Helper:
    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def is_dismissed(self) -> bool:
        return bool(_count(self._store, 'over'))

    def briefing(self) -> Briefing | None:
        """Waits for it. None if the leader has ended before."""
        while not self.is_dismissed():
            if _count(self._store, 'briefed'):
                return Briefing(*json.loads(self._store.get('briefing')))
            time.sleep(5 * POLL_SECONDS)
        return None

    def draw_ticket(self) -> int:
        return self._store.add('asked', 1)

    def task(self, ticket: int) -> Task | None:
        if _count(self._store, 'served') < ticket:
            return None
        return Task.from_json(self._store.get(f'task/{ticket}'))

    def answer(self, ticket: int, seen: bytes | None) -> None:
        chunks = [seen[at : at + _CHUNK] for at in range(0, len(seen), _CHUNK)] if seen else []
        for number, chunk in enumerate(chunks):
            self._store.set(f'seen/{ticket}/{number}', chunk)
        self._store.add(f'chunks/{ticket}', len(chunks) or _HANDED_BACK)
        self._store.add('answers', 1)

    def leave(self) -> None:
        self._store.add('left', 1)
