"""The loop of every process but the first."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing

from mmengine.logging import MMLogger

from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import is_url

from .detector import Detector
from .replicas import Lanes
from .task_queue import POLL_SECONDS, Briefing, Helper
from .tasks import Result, Task


def help_out(
    helper: Helper, briefing: Briefing, detector: Detector, paths: Sequence[str], sharers: int
) -> None:
    differing = [name for name, own in detector.settings.items() if briefing.settings[name] != own]
    if differing := differing + ['number of scenes'] * (len(paths) != briefing.scene_count):
        raise ValueError(
            f'this process has another {" and ".join(differing)} than the first: give all machines '
            'the same files and arguments'
        )
    detector.tiles.open_cache(briefing.cache_size)
    scenes, tickets = _Scenes(detector, paths), deque[int]()
    running: dict[int, Future[Result]] = {}
    with closing(Lanes(detector, sharers, briefing.channels, any(map(is_url, paths)))) as lanes:
        while not helper.is_dismissed():
            for ticket in [ticket for ticket, future in running.items() if future.done()]:
                seen, faults = running.pop(ticket).result()
                helper.answer(ticket, None if faults else seen)
            while len(tickets) + len(running) < lanes.room:
                tickets.append(helper.draw_ticket())
            while tickets and (task := helper.task(tickets[0])):
                if scene := scenes.of(task):
                    running[tickets.popleft()] = lanes.submit(task, scene)
                else:
                    helper.answer(tickets.popleft(), None)
            time.sleep(POLL_SECONDS)


class _Scenes:
    """This machine's copies. Tasks come scene by scene, so only the last is kept."""

    def __init__(self, detector: Detector, paths: Sequence[str]) -> None:
        self._tiles, self._paths = detector.tiles, paths
        self._number, self._has_warned = -1, False
        self._scene: Scene | None = None

    def of(self, task: Task) -> Scene | None:
        if task.number != self._number:
            self._number, self._scene = task.number, None
            try:
                scene = self._tiles.describe(self._paths[task.number], task.fit)
                if scene.id != task.scene_id:
                    raise ValueError(f"{scene.name} is not the same as the first machine's")
                self._scene = scene
            except (OSError, ValueError) as error:
                if not self._has_warned:
                    text = f'Such scenes are left to the first process: {error}'
                    MMLogger.get_current_instance().warning(text)
                self._has_warned = True
        return self._scene
