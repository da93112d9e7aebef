"""Moves an earlier run's checkpoints out of the way of a run that would overwrite them."""

import re
from collections.abc import Collection
from itertools import count

from .folder import Folder


def run_of(meta: dict) -> str | None:
    """The name of the folder in which the run that wrote a checkpoint keeps its log."""
    match = re.search(r'\d{8}_\d{6}$', str(meta.get('experiment_name')))
    return match[0] if match else None


def set_aside(folder: Folder, run: str, moved: Collection[str], copied: Collection[str]) -> str:
    """Into the folder of ``run``, in the given order. Returns the place's name within ``folder``."""
    places = (f'{run}/checkpoints{f"_{n}" if n > 1 else ""}' for n in count(1))
    place = next(p for p in places if not any(folder.has(f'{p}/{n}') for n in (*moved, *copied)))
    for name in copied:
        folder.copy(name, place)
    for name in moved:
        folder.move(name, place)
    return place
