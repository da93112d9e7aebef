"""Tasks, in which work is handed out, and the journal that keeps their results for a resume.

Tasks do not depend on the number of processes. docs/records.md has the journal's format.
"""

import hashlib
import json
import shutil
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from mmext.core.errors import check_format
from mmext.core.folder_lock import FolderLock
from mmext.geo.io.scene import Scene
from mmext.geo.tiling.windows import Tiling, meeting

_TASK_PIXELS = 2**20  # Takes some seconds on a CPU, and a tenth of a second on a GPU.
_TASKS_AT_A_TIME = 256
_VERSION = 2
_COMMIT_SECONDS = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS runs (settings TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS tasks (key TEXT PRIMARY KEY, faults TEXT, seen BLOB);
ALTER TABLE tasks ADD COLUMN format INTEGER DEFAULT 1;
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class Fit(NamedTuple):
    """The conversion that makes a scene match the training imagery."""

    bands: list[int]  # Empty to read the config's bands.
    size: list[int]  # Width and height, or empty to keep the scene's size.
    gain: float | None  # The factor that converts the values to uint8.


class SurfaceRecipe(NamedTuple):
    """How a helper makes a surface of its own copies. Files are indices in the list of paths."""

    joined: list[tuple[int, list[int]]]  # The files that give it its grid, each with its bands.
    kept: list[int]  # Each piece's file. The others are gaps.


class PlannedScene(NamedTuple):
    scene: Scene  # A file, or a surface.
    recipe: SurfaceRecipe
    fit: Fit
    area: shapely.Geometry | None  # The part of the aoi that the scene shows.

    @property
    def number(self) -> int:
        return self.recipe.kept[0]


class Task(NamedTuple):
    number: int  # That of its planned scene.
    scene_id: int
    fit: Fit
    tiles: list[int]
    pieces: list[int]  # Each once for each tile that shows it.
    key: str  # Changes with anything that could change the result.

    @property
    def id(self) -> tuple[int, str]:
        return self.number, self.key  # Two copies of a scene have the same keys.

    @classmethod
    def from_json(cls, text: bytes) -> 'Task':
        task = cls(*json.loads(text))
        return task._replace(fit=Fit._make(task.fit))


class Result(NamedTuple):
    stored: bytes
    faults: Sequence[tuple[int, str]] = ()  # A piece and its error, for each tile that lacks it.


def digest(*facts: object) -> str:
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()


def tasks_of(
    planned: PlannedScene, tiling: Tiling, batch_size: int, run: str, is_stretched: bool
) -> Iterator[Task]:
    """A scene's tasks, in the order of their tiles.

    Args:
        run: A digest of the model and the settings.
        is_stretched: Each tile's values depend on those of the whole scene.
    """
    scene, _, fit, area = planned
    identity = digest(run, scene.id, _stamps(scene), fit)
    if scene.pieces and not is_stretched:  # A file that is mended changes only its own tiles.
        identity = digest(run, scene.grid.width, scene.grid.height, scene.nodata, fit.gain)
    size = batch_size * -(-_TASK_PIXELS // (tiling.width * tiling.height * batch_size))
    shown, step = tiling.on(scene), size * _TASKS_AT_A_TIME
    for numbers in np.split(shown, shown.searchsorted(np.arange(step, shown[-1] + 1, step))):
        if area is not None:
            numbers = numbers[meeting(tiling.windows(numbers), area)]
        for part in np.split(numbers, np.flatnonzero(np.diff(numbers // size)) + 1):
            if not (tiles := part.tolist()):
                continue
            pieces, key = [0] * len(tiles), digest(identity, tiles)
            if scene.pieces:
                windows = map(tuple, tiling.windows(part).tolist())
                pieces = [n for window in windows for n in scene.pieces.meeting(window)[0].tolist()]
                files = (scene.pieces[number] for number in sorted(set(pieces)))
                key = digest(key, [(file.id, _stamps(file), *at) for file, *at in files])
            yield Task(planned.number, scene.id, fit, tiles, pieces, key)


def _stamps(scene: Scene) -> list[tuple]:
    return [stamp[:2] for stamp in scene.parts.stamps] if scene.parts else []


def connect(path: Path) -> sqlite3.Connection:
    """Turns off SQLite's locks, which many shared disks lack. The folder is locked instead."""
    return sqlite3.connect(f'{path.absolute().as_uri()}?nolock=1', uri=True)


class Journal:
    def __init__(self, output: Path) -> None:
        self.folder = output.with_name(f'{output.name}.resume')
        self.scratch = self.folder / 'scratch'  # For files that a resume makes anew.
        self.folder.mkdir(exist_ok=True)
        try:
            self._lock = FolderLock(self.folder / 'lock')
        except BlockingIOError:
            raise OSError(
                f'another process is writing {output}: wait for it, or choose another output. '
                'For tasks of srun to share the work, give --launcher slurm.'
            ) from None
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        self._file, self._committed = connect(self.folder / 'tiles.sqlite'), time.monotonic()
        self._is_empty, self._format = False, _VERSION
        self.can_resume = False  # It has work of a run with the same settings.

    def begin(self, settings: dict[str, str], resume: bool) -> None:
        try:
            (version,) = self._file.execute('PRAGMA user_version').fetchone()
        except sqlite3.DatabaseError as error:
            raise ValueError(f'{self.folder} is damaged ({error}): remove it') from None
        check_format(version, _VERSION, str(self.folder))
        if version < _VERSION:
            self._file.executescript(_SCHEMA)
        self._is_empty = not self._file.execute('SELECT 1 FROM tasks LIMIT 1').fetchone()
        runs = [json.loads(text) for (text,) in self._file.execute('SELECT * FROM runs')]
        self.can_resume = not self._is_empty and settings in runs
        if resume and not (self._is_empty or self.can_resume):
            changed = [name for name, value in settings.items() if runs[-1].get(name) != value]
            raise ValueError(
                f'{self.folder} is of a run with another {" and ".join(changed)}: give the same as '
                'then, or leave out --resume to start anew'
            )
        with self._file:
            self._file.execute('REPLACE INTO runs VALUES (?)', [json.dumps(settings)])
        query = 'SELECT format FROM tasks GROUP BY format ORDER BY count(*) DESC'
        if resume and self.can_resume:
            (self._format,) = self._file.execute(query).fetchone()

    @property
    def crosses_files(self) -> bool:
        """In format 1 no tile did, and a run that resumes such work keeps its tiles."""
        return self._format > 1

    def has(self, key: str) -> bool:
        """False for a task in which a tile could not be read, so that it is done again."""
        query = "SELECT 1 FROM tasks WHERE key = ? AND faults = '[]'"
        return self._file.execute(query, [key]).fetchone() is not None

    def get(self, key: str) -> Result:
        query = 'SELECT seen, faults FROM tasks WHERE key = ?'
        stored, faults = self._file.execute(query, [key]).fetchone()
        return Result(stored, json.loads(faults))

    def put(self, key: str, result: Result) -> None:
        row = key, json.dumps(result.faults), result.stored, self._format
        self._file.execute('REPLACE INTO tasks VALUES (?, ?, ?, ?)', row)
        self._is_empty = False

    def commit(self, at_once: bool = False) -> None:
        if at_once or time.monotonic() > self._committed + _COMMIT_SECONDS:
            self._file.commit()
            self._committed = time.monotonic()

    def close(self, is_needed: bool) -> None:
        self._file.close()
        shutil.rmtree(self.scratch, ignore_errors=True)
        if self._is_empty or not is_needed:
            # On NFS, a file that is still open keeps its folder from being removed.
            (self.folder / 'tiles.sqlite').unlink(missing_ok=True)
            self._lock.close()
            shutil.rmtree(self.folder, ignore_errors=True)
        self._lock.close()
