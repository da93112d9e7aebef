"""How the first process lends tasks to helpers, through the store.

There is no process group, and the leader never waits for a helper. So one that is slow, late or dead
costs only time, and the machines need no disk in common. A helper draws a ticket for each task
that it has room for. The leader serves the tickets in order, and collects what is left under them.
"""

import json
import time
from collections.abc import Iterator
from typing import NamedTuple

from mmext.dist.store import JobStore

from .tasks import Task

POLL_SECONDS = 0.02
_PATIENCE = 60  # For a helper that has yet to connect when all is done.


class JobSettings(NamedTuple):
    settings: dict[str, str]
    scene_count: int
    cache_size: int
    channels: int  # Of a tile.


class Leader:
    def __init__(self, store: JobStore) -> None:
        self._store, self._served, self._answers = store, 0, 0
        self._lent: dict[int, Task] = {}

    def brief(self, job_settings: JobSettings) -> None:
        self._store.set('briefing', json.dumps(job_settings))
        self._store.add('briefed')

    def lend(self, tasks: Iterator[Task]) -> list[Task]:
        """As many as helpers have asked for."""
        tickets, lent = range(self._served + 1, self._store.count('asked') + 1), []
        for self._served, task in zip(tickets, tasks, strict=False):
            self._store.set(f'task/{self._served}', task.to_json())
            self._lent[self._served] = task
            lent.append(task)
        if lent:
            self._store.add('served', len(lent))
        return lent

    def collect(self) -> Iterator[tuple[Task, bytes | None]]:
        """What helpers have seen. None for a task that one could not do."""
        before, self._answers = self._answers, self._store.count('answers')
        for ticket in list(self._lent) if self._answers > before else ():
            if self._store.count(f'done/{ticket}'):
                seen = self._store.get(f'seen/{ticket}')
                for kind in ('task', 'seen', 'done'):
                    self._store.delete(f'{kind}/{ticket}')
                yield self._lent.pop(ticket), seen or None

    def dismiss(self, ranks: int) -> bool:
        """The store ends with this process, so the other ``ranks`` get time to hear of it.

        Returns whether all have.
        """
        self._store.add('over')
        return self._store.barrier('left', ranks, _PATIENCE)


class Helper:
    def __init__(self, store: JobStore) -> None:
        self._store = store

    def is_dismissed(self) -> bool:
        return bool(self._store.count('over'))

    def job_settings(self) -> JobSettings | None:
        """Waits for it. None if the leader has ended before."""
        while not self.is_dismissed():
            if self._store.count('briefed'):
                return JobSettings(*json.loads(self._store.get('briefing')))
            time.sleep(5 * POLL_SECONDS)
        return None

    def draw_ticket(self) -> int:
        return self._store.add('asked')

    def task(self, ticket: int) -> Task | None:
        if self._store.count('served') < ticket:
            return None
        return Task.from_json(self._store.get(f'task/{ticket}'))

    def answer(self, ticket: int, seen: bytes | None) -> None:
        self._store.set(f'seen/{ticket}', seen or b'')
        self._store.add(f'done/{ticket}')
        self._store.add('answers')

    def leave(self) -> None:
        self._store.add('left')
