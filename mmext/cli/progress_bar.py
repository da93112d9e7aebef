"""A bar with the time left or, where the output is a log file, a line with it now and then."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import get_console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from mmext.inference.request import OnProgress, Stage

_LINE_SECONDS = 30


@contextmanager
def shown_progress() -> Iterator[OnProgress]:
    columns = [*Progress.get_default_columns(), TextColumn('left'), MofNCompleteColumn()]
    is_log = not get_console().is_terminal
    with Progress(*columns, transient=True, disable=is_log, speed_estimate_period=300) as bar:
        last_line = time.monotonic()

        def show(stage: Stage, done: int, total: int | None) -> None:
            nonlocal last_line
            task = bar.tasks[0] if bar.tasks else None
            # A resumed run's first count is earlier work, so it must not count as speed.
            if task is None or task.description != stage or done < task.completed:
                if task:
                    bar.remove_task(task.id)
                bar.add_task(stage, total=total, completed=done)
                return
            bar.update(task.id, completed=done)
            is_due = bar.disable and time.monotonic() > last_line + _LINE_SECONDS
            if is_due and task.time_remaining is not None:
                left, last_line = timedelta(seconds=task.time_remaining), time.monotonic()
                print(f'{stage}: {done:,} of {total:,}, {left} left', flush=True)

        yield show
