"""Gets a dataset's index: from another rank, from ``index_dir``, or by building it."""

import fcntl
import os
from collections import Counter
from collections.abc import Callable
from itertools import count
from logging import INFO, WARNING
from pathlib import Path

from mmext.core.errors import CannotShare
from mmext.core.log import get_logger
from mmext.core.memory_file import MemoryFile
from mmext.core.processes import boot_id
from mmext.core.protocols import BuildIndex, Index
from mmext.dist.store import job_store

from .builder import BuilderDied, BuildOutcome, LogLine, build_apart, conclude, is_concluded, unpack
from .dependencies import Dependencies, code_digest, options_digest
from .stored_index import Outdated, StoredIndex

# A dataset that is built a second time may find its files changed, so it gets a new election.
_elections: Counter = Counter()


def shared_index(
    kind: type, options: dict[str, object], build: BuildIndex, index_dir: Path | None
) -> Index | None:
    """None if this rank has to read the annotations for itself."""
    logger = get_logger()
    try:
        key = f'{kind.__name__}-{options_digest(kind, options)}'
    except CannotShare as reason:
        logger.log(*_unshared(kind, reason))
        return None

    def fill(file: MemoryFile) -> None:
        stored = StoredIndex(index_dir / f'{key}.index', code_digest(kind)) if index_dir else None
        conclude(file, _load_or_build(kind, build, stored, file))

    outcome, index = unpack(once_a_machine(key, fill))
    if outcome.status == 'fatal':
        raise BuilderDied(outcome.log[-1][1])
    if outcome.variables and (name := outcome.variables.changed()):
        logger.log(*_unshared(kind, f'they depend on {name}, in which ranks differ'))
        return None
    for level, text in outcome.log:
        logger.log(level, text)
    return index


def _load_or_build(
    kind: type, build: BuildIndex, stored: StoredIndex | None, file: MemoryFile
) -> BuildOutcome:
    log: list[LogLine] = []
    why = ''
    if stored:
        try:
            line = INFO, f'{kind.__name__} starts from {stored.path}'
            return BuildOutcome('ready', [line], stored.load(file).variables())
        except Outdated as reason:
            why = str(reason)
        except OSError as error:
            log.append((WARNING, f'index_dir is not used: {error}'))
            stored = None
        os.ftruncate(file.fd, 0)
    try:
        sources = build_apart(build, file)
    except CannotShare as reason:
        os.ftruncate(file.fd, 0)
        return BuildOutcome('private', [*log, _unshared(kind, reason)])
    except BuilderDied as death:
        text = (
            f'the process that was reading the annotations of {kind.__name__} {death}. If RAM ran '
            'out, free some or split the annotations. Otherwise try without SharedDataset, and '
            'with resilience=dict(share_datasets=False)'
        )
        return BuildOutcome('fatal', [(WARNING, text)])
    if stored:
        log.append(_save(stored, file, sources, why))
    return BuildOutcome('ready', log, sources.variables())


def _save(stored: StoredIndex, file: MemoryFile, sources: Dependencies, why: str) -> LogLine:
    if sources.remote:
        return WARNING, 'index_dir is not used: a change to the remote files would go unnoticed'
    try:
        stored.save(file, sources)
    except OSError as error:
        return WARNING, f'The index cannot be stored in {stored.path.parent}: {error}'
    return INFO, f'Stored a new index, since {why}: {stored.path}'


def _unshared(kind: type, reason: CannotShare | str) -> LogLine:
    return INFO, f'Each rank reads the annotations of {kind.__name__} for itself, since {reason}'


def once_a_machine(key: str, fill: Callable[[MemoryFile], None]) -> MemoryFile:
    """The first rank of a machine to arrive fills a file, which all its ranks then open.

    No rank waits for a rank that has yet to arrive. They wait on a lock that ends with its holder.
    """
    _elections[key] += 1
    # Ranks reach each other's files through /proc, so each PID namespace counts as a machine.
    machine = f'{boot_id()}-{os.stat("/proc/self/ns/pid").st_ino}'
    attempts = (f'index/{machine}/{key}/{_elections[key]}/{number}' for number in count())
    while True:
        file = MemoryFile.create('mmext-index')
        fcntl.lockf(file.fd, fcntl.LOCK_EX)
        try:
            offer = f'/proc/{os.getpid()}/fd/{file.fd} {os.fstat(file.fd).st_ino}'
            elected = job_store().agree(next(attempts), offer)
            if elected == offer:
                fill(file)
                return file
        finally:
            fcntl.lockf(file.fd, fcntl.LOCK_UN)
        if theirs := _wait_for(*elected.split()):
            return theirs


def _wait_for(path: str, inode: str) -> MemoryFile | None:
    """The elected rank's file. None if that rank has died, given up, or dropped its dataset."""
    try:
        if not os.readlink(path).startswith('/memfd:mmext-index'):
            return None
        file = MemoryFile(os.open(path, os.O_RDONLY))
    except OSError:
        return None
    if os.fstat(file.fd).st_ino != int(inode):
        return None
    fcntl.lockf(file.fd, fcntl.LOCK_SH)
    fcntl.lockf(file.fd, fcntl.LOCK_UN)
    return file if is_concluded(file) else None
