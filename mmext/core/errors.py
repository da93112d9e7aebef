"""Errors that several folders raise."""

from collections.abc import Iterator
from contextlib import contextmanager

_INSTALL_COMMANDS = {
    'torch': 'pip install torch',
    'mmengine': 'pip install mmengine',
    **dict.fromkeys(('mmcv', 'mmdet'), 'pip install openmim && mim install mmdet'),
    **dict.fromkeys(
        ('pyogrio', 'pyproj', 'rasterio', 'shapely'),
        'pip install rasterio pyogrio pyproj shapely (the "raster" extra of mmext)',
    ),
}


class DeliberateError(RuntimeError):
    """Stops a job that would otherwise hang or never end. mmext's hooks swallow any other error."""


@contextmanager
def naming_missing_packages(user: str) -> Iterator[None]:
    """Turn the absence of an optional package into one line that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or '').partition('.')[0]
        if package not in _INSTALL_COMMANDS:
            raise
        raise ImportError(f'{user} needs {package}: {_INSTALL_COMMANDS[package]}') from None


def check_format(stored: int, newest: int, what: str) -> None:
    """Refuse ``what`` if a later mmext wrote it."""
    if stored > newest:
        raise ValueError(
            f'{what} is in format {stored}, and this mmext reads up to format {newest}: '
            'upgrade mmext'
        )
