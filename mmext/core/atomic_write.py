"""Makes a file appear whole or not at all, whenever the process dies or the disk fills."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = '.{}.partial'  # One name, so that the next run replaces what a killed one has left.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_write(path: Path, remedy: str) -> Iterator[Path]:
    """Write to the path that this gives. It becomes ``path`` once it is on the disk.

    Args:
        remedy: What to tell the user if the disk is full.
    """
    partial = path.with_name(PARTIAL.format(path.name))
    try:
        yield partial
        put_in_place(partial, path)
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
