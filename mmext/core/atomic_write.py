"""Makes a file appear whole or not at all, whenever the process dies or the disk fills."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = '.{}.partial'  # One name, so that the next run replaces what a killed one has left.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_write(
    path: Path, remedy: str = 'Make room.', writer: str = '', flush: bool = True
) -> Iterator[Path]:
    """Write to the path that this gives. It becomes ``path`` once it is complete.

    Args:
        remedy: What to tell the user if the disk is full.
        writer: Tells apart processes that may write the same file at the same time.
        flush: Wait for the disk, so that the file also outlasts a loss of power.
    """
    partial = path.with_name(PARTIAL.format(path.name + writer))
    try:
        yield partial
        if flush:
            put_in_place(partial, path)
        else:
            partial.replace(path)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise OSError(
            error.errno, f'{path} could not be written: {error.strerror}. {remedy}'
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def put_in_place(draft: Path, path: Path) -> None:
    _flush(draft)
    draft.replace(path)
    # The new name must be on the disk before the caller removes an older file.
    _flush(path.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot flush.
            raise
    finally:
        os.close(descriptor)
