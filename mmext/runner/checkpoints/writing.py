"""Makes a file appear whole or not at all, whenever the process dies or the disk fills."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from mmext.core.errors import DeliberateError

POINTER = 'last_checkpoint'  # MMEngine's file with the path of the newest checkpoint.
OWN_NAME = re.compile(r'step_(\d+)\.pth')  # Of the checkpoints that the runner writes itself.
_PARTIAL = '.{}.partial'


@contextmanager
def whole_or_absent(path: Path) -> Iterator[Path]:
    """Write to the path that this gives. It becomes ``path`` once it is on the disk."""
    partial = path.with_name(_PARTIAL.format(path.name))
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            error.errno,
            f'{path} could not be written: {error.strerror}. The earlier checkpoints are whole. '
            'Make room for one more than max_keep_ckpts, and go on with --resume.',
        ) from error
    finally:
        partial.unlink(missing_ok=True)
    # The new name must be on the disk before an older checkpoint is removed.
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


def remove_partial_files(folder: Path) -> None:
    """Those of a run that was killed while it saved."""
    for path in folder.glob(_PARTIAL.format('*')):
        with suppress(FileNotFoundError):
            path.unlink()


def refuse_spoilt_weights(model: torch.nn.Module, step: int) -> None:
    """An update can overflow although its gradients were finite."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trained:
        return
    finite = torch.stack([parameter.isfinite().all() for parameter in trained.values()]).tolist()
    if not all(finite):
        raise DeliberateError(
            f'{list(trained)[finite.index(False)]} is not finite by step {step + 1}, so no '
            'checkpoint is written. Lower the learning rate or set clip_grad, and go on from an '
            'earlier checkpoint.'
        )
