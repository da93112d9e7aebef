"""The loop of the leader, which runs tasks and lends others, and the loop of its helpers."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing

from mmext.core.log import get_logger
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import is_url

from .replicas import Replicas
from .task_queue import POLL_SECONDS, Helper, JobSettings, Leader
from .tasks import Result, SurfaceRecipe, Task
from .tile_source import TileSource
from .trained_model import TrainedModel


def lead(
    tasks: Iterator[Task], scenes: Mapping[int, Scene], replicas: Replicas, leader: Leader | None
) -> Iterator[list[tuple[Task, Result]]]:
    """Each turn yields the tasks that have ended since the last. Each comes once, in any order."""
    running: dict[Future[Result], Task] = {}
    unfinished: set[tuple[int, str]] = set()
    lent: dict[tuple[int, str], Task] = {}
    handed_back: deque[Task] = deque()

    def next_local() -> Task | None:
        if task := handed_back.popleft() if handed_back else next(tasks, None):
            return task
        # An idle leader also runs a lent task, since its helper may have died.
        return lent.popitem()[1] if lent and len(running) < replicas.count else None

    while True:
        while len(running) < replicas.max_tasks and (task := next_local()):
            unfinished.add(task.id)
            running[replicas.submit(task, scenes[task.number])] = task
        if not unfinished:
            return
        for task in leader.lend(tasks) if leader else ():
            unfinished.add(task.id)
            lent[task.id] = task

        done = wait(running, POLL_SECONDS if leader else 0.5, FIRST_COMPLETED).done
        ended = {running[future].id: (running.pop(future), future.result()) for future in done}
        for task, stored in leader.collect() if leader else ():
            is_still_theirs = lent.pop(task.id, None)
            if stored is not None:
                ended[task.id] = task, Result(stored)
            elif is_still_theirs:
                handed_back.append(task)
        yield [outcome for key, outcome in ended.items() if key in unfinished]
        unfinished -= ended.keys()


def help_out(
    helper: Helper, job: JobSettings, model: TrainedModel, paths: Sequence[str], sharers: int
) -> None:
    differing = [name for name, value in model.settings.items() if job.settings.get(name) != value]
    if differing := differing + ['number of scenes'] * (len(paths) != job.scene_count):
        raise ValueError(
            f'this process has another {" and ".join(differing)} than the first: give all machines '
            'the same files and arguments'
        )
    model.tiles.open_cache(job.cache_size)
    scenes, tickets = _Scenes(model.tiles, paths, job.recipes), deque[int]()
    running: dict[int, Future[Result]] = {}
    with closing(Replicas(model, sharers, job.channels, any(map(is_url, paths)))) as replicas:
        while not helper.is_dismissed():
            for ticket in [ticket for ticket, future in running.items() if future.done()]:
                stored, faults = running.pop(ticket).result()
                helper.answer(ticket, None if faults else stored)
            while len(tickets) + len(running) < replicas.max_tasks:
                tickets.append(helper.draw_ticket())
            while tickets and (task := helper.task(tickets[0])):
                if scene := scenes.of(task):
                    running[tickets.popleft()] = replicas.submit(task, scene)
                else:
                    helper.answer(tickets.popleft(), None)
            time.sleep(POLL_SECONDS)


class _Scenes:
    """This machine's copies of the scenes. Tasks come scene by scene, so only the last is kept."""

    def __init__(
        self, tiles: TileSource, paths: Sequence[str], recipes: list[SurfaceRecipe]
    ) -> None:
        self._tiles, self._paths = tiles, paths
        self._recipes = {recipe.kept[0]: recipe for recipe in recipes}
        self._number, self._has_warned = -1, False
        self._scene: Scene | None = None

    def of(self, task: Task) -> Scene | None:
        if task.number != self._number:
            self._number, self._scene = task.number, None
            try:
                scene = self._tiles.rebuilt(self._recipes[task.number], self._paths, task.fit.size)
                if scene.id != task.scene_id:
                    raise ValueError(f"{scene.name} is not the same as the first machine's")
                self._scene = scene
            except (OSError, ValueError) as error:
                if not self._has_warned:
                    text = f'Such scenes are left to the first process: {error}'
                    get_logger().warning(text)
                self._has_warned = True
        return self._scene
