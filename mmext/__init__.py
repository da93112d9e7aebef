"""Extensions for MMEngine and MMDetection. Importing this registers them and never starts CUDA."""

from collections.abc import Callable

from . import registry
from .configs import base_config
from .core.errors import JobStopped
from .core.version import __version__
from .dist.devices import select_devices

__all__ = ['JobStopped', '__version__', 'base_config', 'select_devices']

registry.install()


def __getattr__(name: str) -> Callable:
    if name not in registry.EXPORTS:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return registry.load(name)


def __dir__() -> list[str]:
    return sorted([*__all__, *registry.EXPORTS])
