"""Extensions for MMEngine and MMDetection. Importing this registers them and never starts CUDA."""

from typing import Any

from . import registration
from .devices import select_devices
from .version import __version__

__all__ = ['__version__', 'select_devices']

registration.install()


def __getattr__(name: str) -> Any:
    if name not in registration.EXPORTS:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return registration.load(name)


def __dir__() -> list[str]:
    return sorted([*__all__, *registration.EXPORTS])
