"""Moves an earlier run's checkpoints out of the way of a run that would overwrite them."""

import os
import re
from collections.abc import Callable, Collection
from itertools import count
from typing import NamedTuple

from mmengine.runner import Runner

from .checkpoint_hook import checkpoint_hooks
from .choosing import CheckpointNames, Choice
from .folder import Folder


class StartFile(NamedTuple):
    """A file in the folder, from which the new run starts."""

    name: str
    meta: dict | None  # None if the run takes only its weights.


def set_aside(
    runner: Runner, folder: Folder, source: StartFile | None, find_newest: Callable[[], Choice]
) -> None:
    """If the run goes on from ``source``, the checkpoints up to that one are its own, and stay."""
    names, branch = CheckpointNames(checkpoint_hooks(runner)), source and source.meta
    found = {name: parsed for name in folder.names() if (parsed := names.parse(name))}
    theirs = {name for name, parsed in found.items() if not branch or parsed.is_after(branch)}
    if not branch:  # The earlier run may have had another filename_tmpl.
        theirs |= {os.path.basename(folder.pointer())} & folder.names()
    if not theirs:
        return
    # These stay too, but the run may come to overwrite its source, or to replace the best so far.
    copied = {name for name in found.keys() - theirs if found[name].is_best}
    copied |= {source.name} & (theirs | found.keys()) if source else set()

    newest = find_newest()
    last = os.path.basename(newest.path or '')
    place = _free_place(folder, _run_of(newest) or f'before_{runner.timestamp}', theirs | copied)
    for name in sorted(copied):
        folder.copy(name, place)
    # The newest goes last, so that after a kill in between the earlier run can still be resumed.
    for name in sorted(theirs - copied, key=lambda name: (name == last, name)):
        folder.move(name, place)

    lines = [f"An earlier run's checkpoints are set aside in {folder.path(place)}"]
    if last in theirs:
        lines.append(f'To go on with that run instead, give --resume {folder.path(place)}/{last}')
    if source and source.name in copied and not branch:
        lines.append(
            f'This run may overwrite its source. To start from the same weights again, set '
            f'load_from to {folder.path(place)}/{source.name}'
        )
    runner.logger.warning('\n'.join(lines))


def _run_of(checkpoint: Choice) -> str | None:
    """The name of the folder in which the run that wrote it keeps its log."""
    match = re.search(r'\d{8}_\d{6}$', str(checkpoint.meta.get('experiment_name')))
    return match[0] if match else None


def _free_place(folder: Folder, run: str, names: Collection[str]) -> str:
    places = (f'{run}/checkpoints{f"_{number}" if number > 1 else ""}' for number in count(1))
    return next(place for place in places if not any(folder.has(f'{place}/{n}') for n in names))
