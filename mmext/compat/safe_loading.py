"""Lets MMEngine's checkpoints load under ``weights_only``, which is torch's default from 2.6 on.

That mode builds only the classes on a list, so that opening a file runs none of its author's code.
"""

import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from mmengine.logging import HistoryBuffer

from mmext.core.errors import TRUST_VARIABLE, naming_unlisted_classes

from .patches import Patches

_PLAIN_TYPES = '?bBhHiIlLqQefdUS'  # numpy's codes for numbers and text.


def _statistic(owner: object, name: str) -> Callable:
    """The log's buffers store their methods through ``getattr``, which could reach any code."""
    is_statistic = owner is HistoryBuffer and name in ('min', 'max', 'mean', 'current')
    if is_statistic or getattr in torch.serialization.get_safe_globals():  # The user's own wish.
        return getattr(owner, name)
    raise pickle.UnpicklingError('Unsupported global: GLOBAL getattr')


def allow_mmengines_classes() -> None:
    if torch.__version__ < '2.6':
        return
    listed = [HistoryBuffer, (_statistic, 'builtins.getattr'), slice, np.ndarray, np.dtype]
    listed += [type(np.dtype(code)) for code in _PLAIN_TYPES]
    array, scalar = np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0]
    for module in ('numpy.core.multiarray', 'numpy._core.multiarray'):  # numpy 1's, and 2's.
        listed += [(array, f'{module}._reconstruct'), (scalar, f'{module}.scalar')]
    torch.serialization.add_safe_globals(listed)


@contextmanager
def trusting(is_own: bool) -> Iterator[None]:
    """A job's own last checkpoint may hold any class, since its hooks' state may be of any."""
    with Patches() as patches, warnings.catch_warnings():
        if is_own and 'TORCH_FORCE_WEIGHTS_ONLY_LOAD' not in os.environ:
            patches.set_variable(TRUST_VARIABLE, '1')
            warnings.filterwarnings('ignore', f'.*{TRUST_VARIABLE}')
        yield


def read_checkpoint(
    file: str | Path,
    map_location: str | Callable | None = 'cpu',
    is_own: bool = False,
    mmap: bool = False,
) -> dict:
    """Another's file is trusted as far as the installed MMEngine would, and no further."""
    from mmengine.runner.checkpoint import load_from_local  # Late, since it starts CUDA's driver.

    with trusting(is_own), naming_unlisted_classes(str(file)):
        if mmap:
            allow_mmengines_classes()  # onedl-mmengine takes some off the list after each load.
            with suppress(pickle.UnpicklingError):
                return torch.load(str(file), map_location=map_location, mmap=True)
        return load_from_local(str(file), map_location)
