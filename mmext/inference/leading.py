"""The first process's loop: it does tasks, and lends others to its helpers."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait

from mmext.geo.io.scene import Scene

from .replicas import Lanes
from .task_queue import POLL_SECONDS, Leader
from .tasks import Result, Task


def lead(
    tasks: Iterator[Task], scenes: Mapping[int, Scene], lanes: Lanes, leader: Leader | None
) -> Iterator[list[tuple[Task, Result]]]:
    """At each turn, the tasks that have ended since the last. Each comes once, in any order."""
    running: dict[Future[Result], Task] = {}
    unfinished: set[tuple[int, str]] = set()
    lent: dict[tuple[int, str], Task] = {}
    handed_back: deque[Task] = deque()

    def next_own() -> Task | None:
        if task := handed_back.popleft() if handed_back else next(tasks, None):
            return task
        # With nothing else to do, it does a helper's task too, since that helper may have died.
        return lent.popitem()[1] if lent and len(running) < lanes.count else None

    while True:
        while len(running) < lanes.room and (task := next_own()):
            unfinished.add(_name(task))
            running[lanes.submit(task, scenes[task.number])] = task
        if not unfinished:
            return
        for task in leader.lend(tasks) if leader else ():
            unfinished.add(_name(task))
            lent[_name(task)] = task

        done = wait(running, POLL_SECONDS if leader else 0.5, FIRST_COMPLETED).done
        ended = {_name(running[future]): (running.pop(future), future.result()) for future in done}
        for task, seen in leader.collect() if leader else ():
            is_still_theirs = lent.pop(_name(task), None)
            if seen is not None:
                ended[_name(task)] = task, Result(seen)
            elif is_still_theirs:
                handed_back.append(task)
        yield [outcome for name, outcome in ended.items() if name in unfinished]
        unfinished -= ended.keys()


def _name(task: Task) -> tuple[int, str]:
    return task.number, task.key  # Two copies of a scene have the same keys.
