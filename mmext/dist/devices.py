"""Choosing GPUs before the CUDA driver has started, and making sure that they get used."""

import ctypes
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from mmext.core.options import whole_number

from .env import job_env

_VISIBLE = 'CUDA_VISIBLE_DEVICES'
# Child processes read the choice here, so that they do not index into the list a second time.
_CHOICE = 'MMEXT_DEVICE_CHOICE'
_NONE_VISIBLE = ('', '-1', 'NoDevFiles')  # The last is Slurm's, for a job without GPUs.
_DEVICE_FILES = Path('/dev')

Devices = int | Sequence[int] | Literal['cpu']


def loaded_driver() -> ctypes.CDLL | None:
    """The CUDA driver's library if this process has loaded it. This never loads it."""
    try:
        return ctypes.CDLL('libcuda.so.1', mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def driver_started() -> bool:
    """Whether ``cuInit`` has run. ``torch.cuda.is_initialized()`` stays False after it."""
    driver = loaded_driver()
    # Until then, the driver answers CUDA_ERROR_NOT_INITIALIZED.
    return driver is not None and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _choice() -> dict | None:
    choice = json.loads(os.environ.get(_CHOICE, 'null'))
    return choice if choice and choice['visible'] == os.environ.get(_VISIBLE) else None


def _indices(devices: Devices) -> list[int]:
    if devices == 'cpu':
        return []
    listed = devices if isinstance(devices, list | tuple | range) else [devices]
    indices = [whole_number(index, 'a device in visible_devices', least=0) for index in listed]
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f'visible_devices={devices!r} must name each GPU once, as in [2, 3]')
    return indices


def devices_in_effect(devices: Devices) -> bool:
    """Whether this process runs on the GPUs that ``select_devices(devices)`` would give it."""
    choice = _choice()
    return choice is not None and choice['indices'] == _indices(devices)


def select_devices(devices: Devices) -> None:
    """Let this process and its children see only these GPUs, or with ``'cpu'`` none.

    The numbers index into the ``CUDA_VISIBLE_DEVICES`` that the program inherited, if it did.
    Otherwise they are those of nvidia-smi, unless ``CUDA_DEVICE_ORDER`` is set.
    Raises RuntimeError once the CUDA driver has started, since the choice would be ignored.
    """
    if devices_in_effect(devices):
        return
    indices = _indices(devices)
    choice = _choice()
    inherited = choice['inherited'] if choice else os.environ.get(_VISIBLE)
    if inherited is None:
        visible = ','.join(map(str, indices))
    else:
        allowed = [name.strip() for name in inherited.split(',') if name.strip()]
        if max(indices, default=-1) >= len(allowed):
            raise ValueError(
                f'visible_devices={indices} reaches outside the {len(allowed)} GPUs of the '
                f'inherited {_VISIBLE}={inherited!r}: count within that list, from 0'
            )
        visible = ','.join(allowed[index] for index in indices)
    if visible != os.environ.get(_VISIBLE) and driver_started():
        order = 'CUDA_DEVICE_ORDER=PCI_BUS_ID ' if inherited is None else ''
        raise RuntimeError(
            f'too late to select devices {devices}: the CUDA driver has started, as it does on '
            'importing mmengine.runner, mmcv.ops or mmdet.datasets. Call select_devices before '
            f'those imports, launch with `mmext train`, or set {order}{_VISIBLE}={visible} in the shell'
        )
    os.environ[_VISIBLE] = visible
    if inherited is None:  # By itself CUDA counts from the fastest GPU, and nvidia-smi by the bus.
        os.environ.setdefault('CUDA_DEVICE_ORDER', 'PCI_BUS_ID')
    os.environ[_CHOICE] = json.dumps(dict(indices=indices, inherited=inherited, visible=visible))
    # torch 2.1 counts GPUs without starting the driver, and remembers the answer.
    count = getattr(sys.modules.get('torch.cuda'), 'device_count', None)
    if count is not None and hasattr(count, 'cache_clear'):
        count.cache_clear()


def _sign_of_gpus() -> str | None:
    """What shows that this job has been given GPUs, or has asked for some."""
    if _VISIBLE in os.environ:
        if os.environ[_VISIBLE].strip() in _NONE_VISIBLE:
            return None
        choice = _choice()
        return (
            f'visible_devices={choice["indices"]}'
            if choice
            else f'{_VISIBLE}={os.environ[_VISIBLE]}'
        )
    if job_env.is_slurm_job:  # The machine's other GPUs are other jobs'.
        return job_env.slurm_gpus
    for file in sorted(_DEVICE_FILES.glob('nvidia[0-9]*')):
        # A container may be shown some that it cannot open.
        with suppress(OSError), file.open('rb'):
            return str(file)
    return None


def refuse_unusable_gpus() -> None:
    """MMEngine would work on the CPU without a word, while the job's GPUs stand idle."""
    import torch  # Late, since the GPUs must be chosen first.
    from mmengine.device import get_device

    if get_device() != 'cpu' or not (sign := _sign_of_gpus()):
        return
    if torch.version.cuda:
        cause = f'torch {torch.__version__} finds none that it can use'
        remedy = (
            'Check that nvidia-smi lists them, and a "CUDA Version" of '
            f'{torch.version.cuda.partition(".")[0]} or more; for a lower one, install a torch for it'
        )
    else:
        cause = f'torch {torch.__version__} was built without CUDA'
        remedy = (
            'Install one with CUDA. `make env` does where it finds a driver; on a login node, give '
            'it the "CUDA Version" of the GPUs\' nvidia-smi, as in CONDA_OVERRIDE_CUDA=12.8 make env'
        )
    raise ValueError(
        f'this job has GPUs ({sign}), but {cause}. {remedy}. If the CPU is meant, set '
        f"{_VISIBLE}='' in the shell, or give mmext's commands --devices cpu"
    )
