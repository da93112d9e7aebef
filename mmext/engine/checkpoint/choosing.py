"""Tells training's checkpoints from a user's own files, and finds the newest that is whole."""

import errno
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from mmengine.hooks import CheckpointHook

from mmext.compat.safe_loading import read_checkpoint
from mmext.core.errors import UnlistedClass, error_line
from mmext.core.storage import is_passing

STEP_NAME = 'step_{}.pth'  # Of the checkpoints that the runner writes itself.
_USUAL = {'epoch_{}.pth': True, 'iter_{}.pth': False, STEP_NAME: False}
JOB_KEY = 'mmext_job'  # In a checkpoint's meta.
_IS_FOLDER = 0x10
_PICKLE = b'\x80'  # How torch's format began before it became a zip archive.

Fetch = Callable[[str], Path]  # From a checkpoint's path to a file on this machine.


class CheckpointName(NamedTuple):
    series: str  # The name without its number.
    number: int
    by_epoch: bool
    is_best: bool

    def is_after(self, meta: dict) -> bool:
        """Whether it was saved later in training than the checkpoint with that meta."""
        return self.number > meta.get('epoch' if self.by_epoch else 'iter', 0)


class CheckpointNames:
    def __init__(self, hooks: Iterable[CheckpointHook]) -> None:
        templates = _USUAL | {hook.filename_tmpl: hook.by_epoch for hook in hooks}
        self._patterns = {_pattern(text): by_epoch for text, by_epoch in templates.items()}

    def parse(self, name: str) -> CheckpointName | None:
        for pattern, by_epoch in self._patterns.items():
            if match := pattern.fullmatch(name):
                number = int(match.groupdict().get('number') or 0)
                return CheckpointName(
                    re.sub(r'\d+', '', name), number, by_epoch, bool(match['best'])
                )
        return None


def _pattern(template: str) -> re.Pattern:
    """Also for the names that ``save_best`` makes of it."""
    parts = map(re.escape, re.split(r'\{[^}]*\}', template, maxsplit=1))
    return re.compile('(?P<best>best_.+_)?' + r'(?P<number> *\d+)'.join(parts))


def step_of(name: str) -> int | None:
    """That of a checkpoint which the runner has written itself."""
    match = re.fullmatch(STEP_NAME.format(r'(\d+)'), name)
    return int(match[1]) if match else None


@dataclass
class Choice:
    path: str | None = None
    meta: dict = field(default_factory=dict)
    has_optimizer: bool = True
    has_rival: bool = False  # It lies elsewhere, and the job's out_dir has older checkpoints.
    damaged: dict[str, str] = field(default_factory=dict)  # Path -> what is wrong with it.


def damage(path: str | Path) -> str | None:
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
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError, zlib.error):
        return 'it is cut short or overwritten'
    except OSError as error:
        if error.errno != errno.EINVAL:  # The index has sent zipfile to before the file's start.
            raise
        return 'its index is damaged'


def choose(named: str | None, paths: Sequence[str], fetch: Fetch, job: str | None) -> Choice:
    """The one that ``last_checkpoint`` names, or else the newest of ``paths``.

    Args:
        job: If given, only checkpoints of this job count.
    """
    choice = Choice()
    others = _newest_first([path for path in paths if path != named], fetch, choice)
    for path in chain([named] if named else [], (p for p, meta in others if _is_of(job, meta))):
        if (found := _trial(path, fetch, choice, path == named)) and _is_of(job, found[0]):
            choice.path, (choice.meta, choice.has_optimizer) = path, found
            break
    # Under save_optimizer=False, only the runner's own checkpoints resume exactly.
    if not choice.has_optimizer:
        for path, meta in others:
            is_earlier = meta['seed'] == choice.meta['seed'] and meta['iter'] <= choice.meta['iter']
            is_own = step_of(os.path.basename(path)) is not None
            if is_own and is_earlier and _trial(path, fetch, choice):
                return replace(choice, path=path, meta=meta, has_optimizer=True)
    return choice


def _is_of(job: str | None, meta: dict) -> bool:
    return job is None or meta.get(JOB_KEY) == job


def _trial(
    path: str, fetch: Fetch, choice: Choice, is_own: bool = False
) -> tuple[dict, bool] | None:
    """If the file is whole and loads, its meta and whether it has an optimizer."""
    try:
        file = fetch(path)
    except FileNotFoundError:
        choice.damaged[path] = 'it is missing'
        return None
    if not (fault := damage(file)):
        try:
            content = read_checkpoint(file, is_own=is_own)
            return content['meta'], 'optimizer' in content
        except Exception as error:  # Unpickling a damaged file can raise anything.
            if is_passing(error):
                raise
            fault = error_line(error).partition('\n')[0]
    choice.damaged[path] = fault
    return None


def _newest_first(paths: Sequence[str], fetch: Fetch, choice: Choice) -> Iterator[tuple[str, dict]]:
    """Each with its meta, those with an optimizer before all others. The tensors stay on the disk."""
    found = []
    for path in paths:
        file = str(fetch(path))
        try:
            content = read_checkpoint(file, mmap=True)
            meta = content['meta']
            # A file's own time would be that of the folder's last copying.
            found.append((('optimizer' in content, meta['time'], meta['iter']), path, meta))
        except UnlistedClass as error:
            choice.damaged[path] = damage(file) or str(error)
        except Exception:  # It is damaged, or is not a checkpoint of MMEngine.
            if fault := damage(file):
                choice.damaged[path] = fault
    for _, path, meta in sorted(found, reverse=True):
        yield path, meta
