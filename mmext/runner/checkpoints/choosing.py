"""Finds the newest checkpoint that is whole."""

import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mmext.core.errors import error_line
from mmext.upstream.checkpoint_hook import is_local

from .writing import POINTER

JOB_KEY = 'mmext_job'  # In a checkpoint's meta.
_PICKLE = b'\x80'  # How torch's format began before it became a zip archive.


@dataclass
class Choice:
    path: str | None = None
    damaged: dict[str, str] = field(default_factory=dict)  # Path -> what is wrong with it.
    others: list[str] = field(default_factory=list)  # Whole, but nothing to resume from.


def damage(path: str) -> str | None:
    """What is wrong with a local checkpoint. torch.load would not notice a changed byte."""
    try:
        with open(path, 'rb') as file:
            if file.read(1) == _PICKLE:
                return None
        with zipfile.ZipFile(path) as archive:
            return 'its checksum is wrong' if archive.testzip() else None
    except FileNotFoundError:
        return 'it is missing'
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        return 'it is cut short or overwritten'


def choose(work_dir: Path, folder: Path, suffixes: set[str], job: str | None) -> Choice:
    """The one that ``last_checkpoint`` names, or else the newest of ``folder``.

    Args:
        job: If given, only checkpoints of this job count.
    """
    choice = Choice()
    for path in _newest_first(_named(work_dir, folder), folder, suffixes, choice):
        if not is_local(path):
            choice.path = path
        elif fault := damage(path):
            choice.damaged[path] = fault
        elif job is None or _outline(path, choice).get('meta', {}).get(JOB_KEY) == job:
            choice.path = path
        if choice.path:
            break
    return choice


def _named(work_dir: Path, folder: Path) -> str | None:
    pointer = work_dir / POINTER
    path = pointer.read_text(errors='replace').strip('\0 \n') if pointer.is_file() else ''
    if not path or not is_local(path):
        return path or None
    # The work folder may have been moved, or copied from a place that has changed since.
    here = folder / os.path.basename(path)
    is_elsewhere = not here.exists() and os.path.exists(path)
    return path if is_elsewhere and not Path(path).with_name(POINTER).exists() else str(here)


def _newest_first(
    named: str | None, folder: Path, suffixes: set[str], choice: Choice
) -> Iterator[str]:
    if named:
        yield named
    ages = {}
    for path in map(str, sorted(folder.glob('[!.]*'))):
        if Path(path).suffix in suffixes and path != named and os.path.isfile(path):
            outline = _outline(path, choice)
            if {'optimizer', 'message_hub', 'meta'} <= set(outline):
                # A file's own time would be that of the folder's last copying.
                ages[path] = outline['meta'].get('time', ''), outline['meta']['iter']
            elif path not in choice.damaged:
                choice.others.append(path)
    yield from sorted(ages, key=ages.__getitem__, reverse=True)


def _outline(path: str, choice: Choice) -> dict:
    """The checkpoint, with its tensors left on the disk. Empty if it cannot be opened so."""
    try:
        content = torch.load(path, map_location='cpu', mmap=True, weights_only=False)
    except Exception as error:  # Unpickling a damaged file can raise anything.
        if fault := damage(path) or (zipfile.is_zipfile(path) and error_line(error)):
            choice.damaged[path] = fault
        return {}
    return content if isinstance(content, dict) else {}
