"""Choosing GPUs after the program has started, but before the CUDA driver has."""

import ctypes
import json
import os
import sys
from collections.abc import Sequence

from .options import whole_number

_VISIBLE = 'CUDA_VISIBLE_DEVICES'
# Child processes read the choice here, so that they do not index into the list a second time.
_CHOICE = 'MMEXT_DEVICE_CHOICE'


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


def _indices(devices: int | Sequence[int]) -> list[int]:
    listed = devices if isinstance(devices, list | tuple | range) else [devices]
    indices = [whole_number(index, 'a device in visible_devices', least=0) for index in listed]
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f'visible_devices={devices!r} must name each GPU once, as in [2, 3]')
    return indices


def devices_in_effect(devices: int | Sequence[int]) -> bool:
    """Whether this process runs on the GPUs that ``select_devices(devices)`` would give it."""
    choice = _choice()
    return choice is not None and choice['indices'] == _indices(devices)


def select_devices(devices: int | Sequence[int]) -> None:
    """Let this process and its children see only these GPUs.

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
        if max(indices) >= len(allowed):
            raise ValueError(
                f'visible_devices={indices} reaches outside the {len(allowed)} GPUs of the '
                f'inherited {_VISIBLE}={inherited!r}: count within that list, from 0'
            )
        visible = ','.join(allowed[index] for index in indices)
    if visible != os.environ.get(_VISIBLE) and driver_started():
        order = 'CUDA_DEVICE_ORDER=PCI_BUS_ID ' if inherited is None else ''
        raise RuntimeError(
            f'too late to select GPUs {indices}: the CUDA driver has started, as it does on '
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
