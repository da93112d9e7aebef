"""The pieces in which work is handed out, kept and resumed. They do not depend on who does them."""

import hashlib
import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely

from mmext.geo.io.scene import Scene
from mmext.geo.tiling.windows import Tiling, meeting

_TASK_PIXELS = 2**20  # Some seconds of a CPU, and a tenth of a second of a GPU.
_TASKS_AT_A_TIME = 256


class Fit(NamedTuple):
    """What brings a scene to the training imagery."""

    bands: list[int]  # Empty for the config's.
    size: list[int]  # Width and height, or empty for its own.
    gain: float | None  # To uint8.


class PlannedScene(NamedTuple):
    number: int  # Among the paths.
    scene: Scene
    fit: Fit
    area: shapely.Geometry | None  # Its share of the aoi.


class Task(NamedTuple):
    number: int  # Of its scene, among the paths.
    scene_id: int
    fit: Fit
    tiles: list[int]
    key: str  # Differs if the result may.

    def to_json(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_json(cls, text: bytes) -> 'Task':
        task = cls(*json.loads(text))
        return task._replace(fit=Fit._make(task.fit))


class Result(NamedTuple):
    seen: bytes
    faults: tuple[str, ...] = ()  # One for each tile that could not be read.


def digest(*facts: object) -> str:
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()


def tasks_of(planned: PlannedScene, tiling: Tiling, batch_size: int, run: str) -> Iterator[Task]:
    """In the order of their tiles. ``run`` stands for the model and its settings."""
    number, scene, fit, area = planned
    stamps = [stamp[:2] for stamp in scene.parts.stamps] if scene.parts else []
    identity = digest(run, scene.id, stamps, fit)
    size = batch_size * -(-_TASK_PIXELS // (tiling.width * tiling.height * batch_size))
    count, step = len(tiling.cols) * len(tiling.rows), size * _TASKS_AT_A_TIME
    for start in range(0, count, step):
        numbers = np.arange(start, min(count, start + step))
        if area is not None:
            numbers = numbers[meeting(tiling.windows(numbers), area)]
        for part in np.split(numbers, np.flatnonzero(np.diff(numbers // size)) + 1):
            if tiles := part.tolist():
                yield Task(number, scene.id, fit, tiles, digest(identity, tiles))
