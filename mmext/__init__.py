"""Extensions for MMEngine and MMDetection. Importing this registers them and never starts CUDA."""

from collections.abc import Callable

from . import registration
from .configs import base_config
from .core.devices import select_devices
from .core.errors import JobStopped
from .core.version import __version__

__all__ = ['JobStopped', '__version__', 'base_config', 'select_devices']

registration.install()


def __getattr__(name: str) -> Callable:
    if name not in registration.EXPORTS:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return registration.load(name)


def __dir__() -> list[str]:
    return sorted([*__all__, *registration.EXPORTS])
