"""Finds the newest checkpoint that is whole."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import torch

from mmext.core.errors import error_line
from mmext.upstream.checkpoint_hook import is_local

from .writing import OWN_NAME, POINTER

JOB_KEY = 'mmext_job'  # In a checkpoint's meta.
_IS_FOLDER = 0x10
_PICKLE = b'\x80'  # How torch's format began before it became a zip archive.


@dataclass
class Choice:
    path: str | None = None
    damaged: dict[str, str] = field(default_factory=dict)  # Path -> what is wrong with it.
    has_optimizer: bool = True
    others: list[str] = field(default_factory=list)  # Whole, but nothing to resume from.


def damage(path: str) -> str | None:
    """What is wrong with a local checkpoint. torch.load would not notice a changed byte."""
    try:
        with open(path, 'rb') as file:
            if file.read(1) == _PICKLE:
                return None
        with zipfile.ZipFile(path) as archive:
            # No checksum covers this flag, and torch reads no data for an entry that has it.
            if any(
                entry.external_attr & _IS_FOLDER for entry in archive.infolist() if entry.file_size
            ):
                return 'its index is damaged'
            return 'its checksum is wrong' if archive.testzip() else None
    except FileNotFoundError:
        return 'it is missing'
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError, zlib.error):
        return 'it is cut short or overwritten'


def choose(work_dir: Path, folder: Path, suffixes: set[str], job: str | None) -> Choice:
    """The one that ``last_checkpoint`` names, or else the newest of ``folder``.

    Args:
        job: If given, only checkpoints of this job count.
    """
    choice, named = Choice(), _named(work_dir, folder)
    if named and not is_local(named):
        return Choice(named)
    files = _resumable_files(folder, suffixes, named, choice)
    for path in chain([named] if named else [], (p for p, meta in files if _is_of(job, meta))):
        if (found := _trial(path, choice)) and _is_of(job, found[0]):
            choice.path, (meta, choice.has_optimizer) = path, found
            break
    # Under save_optimizer=False, only the runner's own checkpoints resume exactly.
    if not choice.has_optimizer:
        for path, other in files:
            is_same_run = other.get('seed') == meta.get('seed') and other['iter'] <= meta['iter']
            if OWN_NAME.fullmatch(Path(path).name) and is_same_run and _trial(path, choice):
                return replace(choice, path=path, has_optimizer=True)
    return choice


def _is_of(job: str | None, meta: dict) -> bool:
    return job is None or meta.get(JOB_KEY) == job


def _trial(path: str, choice: Choice) -> tuple[dict, bool] | None:
    """If the file is whole and loads, its meta and whether it has an optimizer."""
    if not (fault := damage(path)):
        try:
            content = torch.load(path, map_location='cpu', weights_only=False)
            return content['meta'], 'optimizer' in content
        except Exception as error:  # Unpickling a damaged file can raise anything.
            fault = error_line(error).partition('\n')[0]
    choice.damaged[path] = fault
    return None


def _named(work_dir: Path, folder: Path) -> str | None:
    pointer = work_dir / POINTER
    path = (
        pointer.read_text(errors='replace').replace('\0', '').strip() if pointer.is_file() else ''
    )
    if not path or not is_local(path):
        return path or None
    # The work folder may have been moved, or copied from a place that has changed since.
    here = folder / os.path.basename(path)
    is_elsewhere = not here.exists() and os.path.exists(path)
    return path if is_elsewhere and not Path(path).with_name(POINTER).exists() else str(here)


def _resumable_files(
    folder: Path, suffixes: set[str], named: str | None, choice: Choice
) -> Iterator[tuple[str, dict]]:
    """Those with an optimizer, newest first, each with its meta. The tensors stay on the disk."""
    metas = {}
    for path in map(str, sorted(folder.glob('[!.]*'))):
        if Path(path).suffix not in suffixes or path == named or not os.path.isfile(path):
            continue
        content = {}
        try:
            content = dict(torch.load(path, map_location='cpu', mmap=True, weights_only=False))
        except Exception:  # It is damaged, or is not a checkpoint of MMEngine.
            if fault := damage(path):
                choice.damaged[path] = fault
                continue
        if {'optimizer', 'message_hub', 'meta'} <= set(content):
            metas[path] = content['meta']
        else:
            choice.others.append(path)
    # A file's own time would be that of the folder's last copying.
    yield from sorted(
        metas.items(), key=lambda item: (item[1]['time'], item[1]['iter']), reverse=True
    )
