"""Which tasks of a run are done. They end in any order, and are merged in their own."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, count

from .survey import Skipped
from .tasks import Journal, PlannedScene, Result, Task

END_OF_SCENE = b''


class Backlog:
    """``tasks_in`` makes the tasks of some scenes anew, so that each takes only a byte here."""

    def __init__(
        self,
        journal: Journal,
        tasks_in: Callable[..., Iterator[Task]],
        planned: Sequence[PlannedScene],
        resume: bool,
    ) -> None:
        self.journal, self._tasks_in, self._planned = journal, tasks_in, planned
        self.total = self.kept = self.passed_on = 0  # These count tiles, as ``done`` does.
        self._is_due = bytearray()
        self._places: dict[tuple[int, str], int] = {}  # Of the tasks that are under way.
        for task in tasks_in(*planned):
            is_kept = journal.has(task.key)
            self.total += len(task.tiles)
            self.kept += is_kept * len(task.tiles)
            self._is_due.append(not (is_kept and resume))
        self.done = self.kept if resume else 0

    def to_do(self) -> Iterator[Task]:
        for place, task in compress(enumerate(self._tasks_in(*self._planned)), self._is_due):
            self._places[task.id] = place
            yield task

    def put(self, task: Task, result: Result) -> None:
        self.journal.put(task.key, result)
        self._is_due[self._places.pop(task.id)] = False
        self.done += len(task.tiles)

    def in_order(self, skipped: Skipped) -> Iterator[bytes | None]:
        """Each scene's results and ``END_OF_SCENE``. None while the next task is not done."""
        places, read = count(), 0
        for planned in self._planned:
            tiles, unread, errors = Counter[int](), Counter[int](), dict[int, str]()  # By piece.
            for task, place in zip(self._tasks_in(planned), places, strict=False):
                # The journal cannot tell: it may have the result of a run that is not resumed.
                while self._is_due[place]:
                    yield None
                stored, faults = self.journal.get(task.key)
                tiles.update(task.pieces)
                for piece, error in faults:
                    unread[piece] += 1
                    errors.setdefault(piece, error)
                self.passed_on += len(task.tiles)
                yield stored
            read += tiles.total() - unread.total()
            for piece, error in errors.items():
                text = f'{unread[piece]:,} of its {tiles[piece]:,} tiles are left out. {error}'
                skipped.add(planned.recipe.kept[piece], OSError(text))
            # Not after the last END_OF_SCENE, when the map may be complete.
            if planned is self._planned[-1] and skipped.reasons and not read:
                raise skipped.all_of_them()
            yield END_OF_SCENE
