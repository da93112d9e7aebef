"""How the first process, the leader, lends tasks to helpers through the store.

There is no process group, and the leader never waits for a helper. So a slow, late or dead helper
costs only time, and the machines need no disk in common. A helper draws a ticket for each task that
it can take. The leader serves the tickets in order, and collects the result of each ticket.
"""

import json
import time
from collections.abc import Iterator
from typing import NamedTuple

from mmext.dist.store import JobStore

from .tasks import SurfaceRecipe, Task

POLL_SECONDS = 0.02
_PATIENCE = 60  # Seconds to wait, when all is done, for a helper that has yet to connect.


class JobSettings(NamedTuple):
    settings: dict[str, str]
    scene_count: int
    cache_size: int
    channels: int  # Of a tile.
    recipes: list[SurfaceRecipe]


class Leader:
    def __init__(self, store: JobStore) -> None:
        self._store, self._served, self._answers = store, 0, 0
        self._lent: dict[int, Task] = {}

    def publish(self, job_settings: JobSettings) -> None:
        self._store.set('briefing', json.dumps(job_settings))
        self._store.add('briefed')

    def lend(self, tasks: Iterator[Task]) -> list[Task]:
        """Takes as many of ``tasks`` as helpers have asked for, and returns them."""
        tickets, lent = range(self._served + 1, self._store.count('asked') + 1), []
        for self._served, task in zip(tickets, tasks, strict=False):
            self._store.set(f'task/{self._served}', json.dumps(task))
            self._lent[self._served] = task
            lent.append(task)
        if lent:
            self._store.add('served', len(lent))
        return lent

    def collect(self) -> Iterator[tuple[Task, bytes | None]]:
        """The helpers' new results. The result is None if the helper could not do the task."""
        before, self._answers = self._answers, self._store.count('answers')
        for ticket in list(self._lent) if self._answers > before else ():
            if self._store.count(f'done/{ticket}'):
                stored = self._store.get(f'seen/{ticket}')
                for kind in ('task', 'seen', 'done'):
                    self._store.delete(f'{kind}/{ticket}')
                yield self._lent.pop(ticket), stored or None

    def dismiss(self, ranks: int) -> bool:
        """Tells the helpers to end, and returns whether all ``ranks`` have heard of it.

        The store ends with this process, so this waits for them.
        """
        self._store.add('over')
        return self._store.barrier('left', ranks, _PATIENCE)


class Helper:
    def __init__(self, store: JobStore) -> None:
        self._store = store

    def is_dismissed(self) -> bool:
        return bool(self._store.count('over'))

    def job_settings(self) -> JobSettings | None:
        """Waits for the leader's settings. None if the leader ends without publishing them."""
        while not self.is_dismissed():
            if self._store.count('briefed'):
                job = JobSettings(*json.loads(self._store.get('briefing')))
                return job._replace(recipes=list(map(SurfaceRecipe._make, job.recipes)))
            time.sleep(5 * POLL_SECONDS)
        return None

    def draw_ticket(self) -> int:
        return self._store.add('asked')

    def task(self, ticket: int) -> Task | None:
        if self._store.count('served') < ticket:
            return None
        return Task.from_json(self._store.get(f'task/{ticket}'))

    def answer(self, ticket: int, stored: bytes | None) -> None:
        self._store.set(f'seen/{ticket}', stored or b'')
        self._store.add(f'done/{ticket}')
        self._store.add('answers')

    def leave(self) -> None:
        self._store.add('left')
