"""The job's loss and scores, and the seconds of its steps: how they are recorded, and what was kept."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from statistics import fmean

from .record_files import append, read, record_file, stamp

_CHANNEL = 'curve'
_POINTS, _MOST_SECONDS = 200, 30.0  # A record covers a 200th of the steps so far, or less.


class CurveWriter:
    """``folder`` is None on every rank but 0."""

    def __init__(self, folder: Path | None) -> None:
        self._file = folder and record_file(folder, _CHANNEL, 0)
        self._losses: list[float] = []
        self._step, self._seconds, self._written = 0, 0.0, time.monotonic()

    def go_on_from(self, step: int) -> None:
        """Any later steps so far have been undone."""
        self.flush()
        self._write(step=step, goes_on=True)

    def add_step(self, step: int, loss: float | None, seconds: float) -> None:
        """Without a loss, the step was left out."""
        if loss is not None:
            self._losses.append(loss)
            self._step, self._seconds = step, self._seconds + max(0, seconds)
        if len(self._losses) > step // _POINTS or time.monotonic() > self._written + _MOST_SECONDS:
            self.flush()

    def add_scores(self, step: int, scores: Mapping) -> None:
        self.flush()
        numbers = {name: float(v) for name, v in scores.items() if isinstance(v, Real)}
        self._write(step=step, scores=numbers)

    def flush(self) -> None:
        if losses := self._losses:
            seconds = round(self._seconds, 4)
            self._write(step=self._step, steps=len(losses), loss=fmean(losses), seconds=seconds)
        self._losses, self._seconds, self._written = [], 0, time.monotonic()

    def _write(self, **fields: object) -> None:
        with suppress(OSError):
            if self._file:
                append(self._file, stamp(fields, 0))


def read_curve(folders: Iterable[Path]) -> tuple[list[dict], list[list[dict]]]:
    """Of a job's runs, oldest first: the records that still hold, and each stretch that was undone."""
    kept: list[dict] = []
    undone = []
    for record in (r for folder in folders for r in read(folder, _CHANNEL).get(0, ())):
        if not record.get('goes_on'):
            kept.append(record)
            continue
        undone.append([one for one in kept if one['step'] > record['step']])
        kept = [one for one in kept if one['step'] <= record['step']]
    return kept, [stretch for stretch in undone if stretch]
