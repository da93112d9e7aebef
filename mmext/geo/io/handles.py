"""GDAL's open files and settings in this process. Nothing open survives into a forked child."""

import os
import threading
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import rasterio
from rasterio.env import set_gdal_config
from rasterio.errors import NotGeoreferencedWarning
from rasterio.io import DatasetReader

from mmext.core.sizes import MIB

from .gdal_errors import catching_gdal_errors
from .network import over_network
from .scene_names import for_gdal, is_url

T = TypeVar('T')

# GDAL's own cache is 5% of RAM in each process by default. mmext's cache makes that needless.
# Drivers other than GeoTIFF decode a block again for each band that GDAL's cache has not kept.
_GEOTIFF_CACHE_BYTES, _OTHER_CACHE_BYTES = 1 * MIB, 16 * MIB
# Each open file also keeps buffers for its last block. Opening a remote one again costs a request.
_BUFFER_BYTES, _REMOTE_BUFFER_SHARE = 14 * MIB, 1 / 8

_SETTINGS = dict(
    GDAL_NUM_THREADS='1',  # GDAL's thread pool does not survive a fork.
    # Otherwise GDAL makes up the pixels that a damaged JPEG, PNG or raw file lacks.
    GDAL_ERROR_ON_LIBJPEG_WARNING='TRUE',
    GDAL_PNG_WHOLE_IMAGE_OPTIM='NO',
    GDAL_ONE_BIG_READ='NO',
)
_EAGER = dict(GTIFF_USE_DEFER_STRILE_LOADING='NO')


class RasterSource(NamedTuple):
    """What to open. A rewritten file has another ``version``, so its old handle is not used."""

    path: str
    version: int = 0
    options: tuple[tuple[str, str | int], ...] = ()
    sidecars: bool = True  # Whether to ask a server for files such as .aux.xml beside it.
    eager: bool = False  # Read the offsets of all of a TIFF's blocks on opening it.
    lane: int = 0  # Reads in different lanes never share a handle.
    unchanged_since: int = 0  # The time after which a server's file counts as replaced.


class _Handle(NamedTuple):
    source: RasterSource
    raster: DatasetReader
    buffers: int

    @property
    def weight(self) -> float:
        return self.buffers * (_REMOTE_BUFFER_SHARE if is_url(self.source.path) else 1)


class _Pool:
    """Lends each handle to one thread at a time. A fork waits until no thread is in GDAL."""

    def __init__(self) -> None:
        self._idle: list[tuple[_Handle, float]] = []  # With their weights, the oldest first.
        self._changed = threading.Condition()
        self._forks = self.users = 0

    def __enter__(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._forks)
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self.users -= 1
            self._changed.notify_all()

    def take(self, source: RasterSource) -> _Handle | None:
        with self._changed:
            for place in reversed(range(len(self._idle))):
                if self._idle[place][0].source == source:
                    return self._idle.pop(place)[0]
        return None

    def give_back(self, handle: _Handle, max_open: int) -> None:
        with self._changed:
            idle = self._idle
            idle.append((handle, handle.weight))
            while len(idle) > max_open or (
                len(idle) > 1 and sum(weight for _, weight in idle) > _BUFFER_BYTES
            ):
                idle.pop(0)[0].raster.close()

    def close_idle(self, path: str | None = None) -> None:
        with self._changed:
            for entry in [one for one in self._idle if path in (None, one[0].source.path)]:
                self._idle.remove(entry)
                entry[0].raster.close()

    def before_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self.users)
            # An inherited handle shares its file position, and silently returns wrong pixels.
            self.close_idle()

    def after_fork(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def in_child(self) -> None:
        self._changed, self._forks = threading.Condition(), 0


_pool = _Pool()
os.register_at_fork(
    before=_pool.before_fork, after_in_parent=_pool.after_fork, after_in_child=_pool.in_child
)


def with_raster(source: RasterSource, action: Callable[[DatasetReader], T], max_open: int = 0) -> T:
    """Run ``action`` on the open raster. Up to ``max_open`` rasters stay open afterwards."""
    attempt = partial(_attempt, source, action, max_open)
    if is_url(source.path):
        return over_network(attempt, source.sidecars, source.unchanged_since)
    return attempt({})


def _attempt(
    source: RasterSource,
    action: Callable[[DatasetReader], T],
    max_open: int,
    settings: dict[str, str],
) -> T:
    with _pool:
        handle = _pool.take(source)
        # Settings cost 5% of a block's decoding time. A local GeoTIFF needs them only to open.
        skips_settings = handle and handle.raster.driver == 'GTiff' and not settings
        settings = settings | _EAGER if source.eager else settings
        with nullcontext() if skips_settings else rasterio.Env(**_SETTINGS, **settings):
            try:
                with catching_gdal_errors(source.path):
                    handle = handle or _open(source)
                    is_tiff = handle.raster.driver == 'GTiff'
                    least = _GEOTIFF_CACHE_BYTES if is_tiff else _OTHER_CACHE_BYTES
                    set_gdal_config('GDAL_CACHEMAX', max(least, handle.buffers) * _pool.users)
                    result = action(handle.raster)
            except BaseException:
                if handle:
                    handle.raster.close()
                _pool.close_idle(source.path)  # They may hold credentials that have expired.
                raise
            if max_open:
                _pool.give_back(handle, max_open)
            else:
                handle.raster.close()
            return result


def _open(source: RasterSource) -> _Handle:
    # warnings.catch_warnings, which would undo this, is not safe among threads.
    if not any(NotGeoreferencedWarning in rule for rule in warnings.filters):
        warnings.filterwarnings('ignore', category=NotGeoreferencedWarning, module='rasterio')
    raster = rasterio.open(for_gdal(source.path), **dict(source.options))
    blocks = zip(raster.block_shapes, raster.dtypes, strict=True)
    # GDAL's complex_int16 is no numpy type, and is refused later.
    sizes = (h * w * np.dtype(t.removeprefix('complex_')).itemsize for (h, w), t in blocks)
    return _Handle(source, raster, 2 * sum(sizes))
