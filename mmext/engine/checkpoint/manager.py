"""A job's folders of checkpoints: locked while it trains, and cleared of other runs' files."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from mmext.compat.object_stores import remote_backend
from mmext.compat.runners import done_on_rank_0
from mmext.compat.safe_loading import read_checkpoint
from mmext.dist.siblings import saving

from .checkpoint_hook import checkpoint_hooks
from .choosing import CheckpointNames, Choice, choose
from .folder import POINTER, Folder
from .remote import SCRATCH, RemoteFolder

_FETCHED_OF_A_SERIES = 3  # To be looked into, a remote checkpoint has to be downloaded.


class Checkpoints:
    """The runner's ``checkpoints``. Unless a method says otherwise, only rank 0 calls it."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.work = runner, Folder(runner.work_dir)
        self._locations: dict[CheckpointHook, str] = {}  # The hooks later change their out_dir.
        self._folders: dict[str, Folder] = {}
        self._is_open = False
        self._newest: str | None = None  # That this run has saved or goes on from.
        self._unclaimed: tuple[str | None, dict | None] | None = None
        self.on_complete_save: Callable[[str], None] | None = None
        self.spared: set[str] = set()  # Names that a rollback may need, and `remove` leaves alone.
        self.overdue: set[str] = set()  # Those of them that it has been asked for.

    # Folders, on any rank

    def folder_of(self, hook: CheckpointHook) -> Folder:
        if hook not in self._locations:
            work_dir, given = self._runner.work_dir, str(hook.out_dir or self._runner.work_dir)
            own = os.path.join(given, os.path.basename(work_dir))  # As MMEngine names it.
            self._locations[hook] = work_dir if given == work_dir else own
        return self.folder_at(self._locations[hook], hook.backend_args, hook.file_client_args)

    def folder_at(
        self,
        location: str,
        backend_args: Mapping | None = None,
        file_client_args: Mapping | None = None,
    ) -> Folder:
        if location not in self._folders:
            if backend := remote_backend(location, backend_args, file_client_args):
                self._folders[location] = RemoteFolder(
                    location, backend, self._runner.work_dir, self._runner.storage
                )
            else:
                local = os.path.abspath(os.path.expanduser(location))
                is_work = os.path.realpath(local) == os.path.realpath(self.work.location)
                self._folders[location] = self.work if is_work else Folder(local)
        return self._folders.setdefault(self._folders[location].location, self._folders[location])

    @property
    def saving(self) -> list[Folder]:
        """Where the hooks save. The first also gets the runner's own checkpoints."""
        folders = dict.fromkeys(map(self.folder_of, checkpoint_hooks(self._runner)))
        return sorted(folders, key=lambda folder: folder is self.work) or [self.work]

    @property
    def own(self) -> list[Folder]:
        return list(dict.fromkeys([self.work, *self.saving]))

    def folder_with(self, path: str) -> Folder | None:
        """That of the job's folders in which the file lies."""
        place = os.path.realpath(os.path.expanduser(os.path.dirname(path)))
        return next((f for f in self.own if os.path.realpath(f.location) == place), None)

    def fetch(self, path: str) -> Path:
        """Through the job's own folders if it lies below one, since those have the store's options."""
        holders = (folder for folder in self.own if path.startswith(folder.path('')))
        if folder := next(holders, None):
            return folder.fetch(path.removeprefix(folder.path('')))
        return self.folder_at(os.path.dirname(path)).fetch(os.path.basename(path))

    @contextmanager
    def open(self) -> Iterator[None]:
        """On every rank, around training. When it ends, all checkpoints have reached their stores."""
        with ExitStack() as stack:
            stack.callback(self.close)
            done_on_rank_0(self._lock)
            self._is_open = True
            yield

    def _lock(self) -> None:
        self.work.lock()
        for leftover in Path(self.work.location).glob(SCRATCH.format('*')):
            shutil.rmtree(leftover, ignore_errors=True)
        for folder in self.own[1:]:
            folder.lock()

    def close(self) -> None:
        self._is_open = False
        for folder in {self.work, *self._folders.values()}:
            folder.close()
        self._folders.clear()

    def drop_downloads(self) -> None:
        for folder in self._folders.values():
            if isinstance(folder, RemoteFolder):
                folder.drop_copies()
        if not self._is_open:
            self.close()

    # Saving

    def write(self, folder: Folder, name: str, save: Callable[[Path], None]) -> None:
        """What ``save`` writes to the path that it is given appears under ``name``."""

        def attempt() -> None:
            self.claim()
            self.overdue.discard(name)  # It is a new checkpoint now.
            with saving(), folder.writing(name) as file:
                save(file)

        self._runner.storage.call(attempt, folder.path(name))
        if not (self._is_open and folder in self.saving):  # A user's script may read it next.
            folder.wait()
            self.drop_downloads()

    def remove(self, folder: Folder, name: str) -> None:
        if name in self.spared:
            self.overdue.add(name)
        else:
            self._runner.storage.call(partial(folder.remove, name), folder.path(name))

    def spare(self, names: set[str]) -> None:
        """On any rank. Those that are spared no longer go now, if they were due to."""
        self.spared, due = names, self.overdue - names
        self.overdue &= names
        for name in due if self._runner.rank == 0 else ():
            for folder in self.saving:
                self.remove(folder, name)

    def names_in(self, folder: Folder) -> set[str]:
        return set(self._runner.storage.call(folder.names, folder.location))

    def mark_newest(self, folder: Folder, path: str, is_complete: bool = True) -> None:
        """On every rank. ``is_complete`` if it has the optimizer and the schedules."""
        self._newest = path
        for each in dict.fromkeys([folder, self.work]) if self._runner.rank == 0 else ():
            self._runner.storage.call(partial(each.point_to, path), each.path(POINTER))
        if is_complete and self.on_complete_save:
            self.on_complete_save(path)

    def amend_newest(self, change: Callable[[dict], bool]) -> None:
        """Write the newest checkpoint again, if ``change`` says that it has changed the content."""
        if self._newest and (folder := self.folder_with(self._newest)):
            name = os.path.basename(self._newest)
            content = self._runner.storage.call(
                lambda: read_checkpoint(folder.fetch(name), is_own=True), self._newest
            )

            def save(path: Path) -> None:
                with path.open('wb') as file:
                    torch.save(content, file)

            if change(content):
                self.write(folder, name, save)

    def wait(self) -> None:
        for folder in self.saving:
            folder.wait()

    @property
    def has_failed(self) -> bool:
        return any(folder.has_failed for folder in self._folders.values())

    # What earlier runs have left

    def find_newest(self, job: str | None = None, weights: str | None = None) -> Choice:
        """The newest that is whole, in all folders.

        Args:
            job: If given, only checkpoints of this job count.
            weights: The config's ``load_from``, which lying here does not make one of this job's.
        """
        choices = [self._newest_in(folder, job, weights) for folder in self.saving]
        newest = max(choices, key=lambda c: (c.meta.get('iter', -1), bool(c.damaged)))
        # The job may have had this out_dir before, and another in between.
        last = self._saved_last()
        if not (newest.path and last) or self.folder_with(last) in self.saving:
            return newest
        if os.path.basename(last) == os.path.basename(newest.path):  # The files have been copied.
            return newest
        other = choose(last, [], self.fetch, job)
        is_newer = other.path and _saved_at(other) > _saved_at(newest)
        return replace(other, has_rival=True) if is_newer else newest

    def _newest_in(self, folder: Folder, job: str | None, weights: str | None = None) -> Choice:
        names = CheckpointNames(checkpoint_hooks(self._runner))
        skipped = weights and self.folder_with(weights) is folder and os.path.basename(weights)
        series: dict[str, list[str]] = {}
        for parsed, name in sorted((p, n) for n in folder.names() if (p := names.parse(n))):
            if name != skipped:
                series.setdefault(parsed.series, []).append(folder.path(name))
        first = -_FETCHED_OF_A_SERIES if isinstance(folder, RemoteFolder) else 0
        paths = [path for paths in series.values() for path in paths[first:]]
        return choose(self._named_by_pointer(folder), paths, self.fetch, job)

    def _named_by_pointer(self, folder: Folder) -> str | None:
        """The path in it may be an old one: folders are moved and copied, and out_dir is edited."""
        own = folder.pointer()
        if not (path := own or self.work.pointer()):
            return None
        name = os.path.basename(path)
        if name in folder.names() or (own and folder is not self.work):
            return folder.path(name)
        if '://' in path and path == folder.path(name):  # Its upload never ended.
            return None
        return self._saved_last() or folder.path(name)

    def _saved_last(self) -> str | None:
        """The checkpoint that this work folder's job saved last, under whichever out_dir."""
        path = self.work.pointer()
        if not path:
            return None
        if (name := os.path.basename(path)) in self.work.names():
            return self.work.path(name)
        # The work folder from which this one was copied may have changed since.
        is_of_other_job = any(Path(path).parent.glob('*/*.log'))
        return path if '://' in path or (os.path.exists(path) and not is_of_other_job) else None

    def had_any(self) -> bool:
        """Whether a checkpoint has ever been complete here."""
        is_local = not isinstance(self.saving[0], RemoteFolder)
        return any(POINTER in f.names() for f in (self.own if is_local else self.saving))

    def are_anothers(self) -> bool:
        """On any rank, but only rank 0 knows: whether ``claim`` has yet to set some aside."""
        return bool(self._unclaimed) and self.had_any()

    def expect_run(self, source: str | None, resumed: dict | None, is_newest: bool) -> None:
        """On every rank.

        Args:
            source: The file from which the run has its weights.
            resumed: That file's meta, if the run goes on from its step.
            is_newest: Whether it is this job's newest, so that all checkpoints are the run's own.
        """
        self._newest = source if resumed else None
        self._unclaimed = None if is_newest or self._runner.rank else (source, resumed)

    def claim(self) -> None:
        """On any rank, before the run trains or saves: set other runs' checkpoints aside."""
        if not (self._is_open and self._unclaimed):
            return
        (source, resumed), self._unclaimed = self._unclaimed, None
        holder, name = source and self.folder_with(source), os.path.basename(source or '')
        for folder in self.own:
            own_source = StartFile(name, resumed) if folder is holder else None
            find_newest = partial(self._newest_in, folder, job=None)
            set_aside(self._runner, folder, own_source, find_newest)
        for folder in self.own:
            if not (resumed and folder.pointer() == source):
                folder.remove(POINTER)
        if resumed and holder:
            self.mark_newest(holder, holder.path(name), is_complete=False)


def _saved_at(choice: Choice) -> tuple[str, int]:
    return choice.meta['time'], choice.meta['iter']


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
