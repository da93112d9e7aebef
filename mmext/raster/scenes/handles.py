"""GDAL's open files and settings in this process. Nothing open survives into a forked child."""

import os
import threading
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import numpy as np
import rasterio
from rasterio.env import set_gdal_config
from rasterio.errors import NotGeoreferencedWarning, RasterioIOError
from rasterio.io import DatasetReader

from mmext.core.sizes import MIB

from .paths import is_url

T = TypeVar('T')

# GDAL's own cache is 5% of RAM in each process by default. mmext's cache makes that needless.
# Drivers other than GeoTIFF decode a block again for each band that GDAL's cache has not kept.
_GEOTIFF_CACHE_BYTES, _OTHER_CACHE_BYTES = 1 * MIB, 16 * MIB
# Each open file also keeps buffers for its last block, raw and decoded.
_BUFFER_BYTES = 14 * MIB
_RETRY_PAUSES = (0.25, 1, 4)

# A damaged JPEG must not decode to grey, and GDAL's thread pool does not survive a fork.
_SETTINGS = dict(GDAL_ERROR_ON_LIBJPEG_WARNING='TRUE', GDAL_NUM_THREADS='1')
_REMOTE_SETTINGS = dict(
    GDAL_DISABLE_READDIR_ON_OPEN='TRUE', GDAL_HTTP_TIMEOUT='60', GDAL_HTTP_CONNECTTIMEOUT='10'
)
# Makes GDAL forget what it has learned from a server that was failing.
_RETRY_SETTINGS = dict(CPL_VSIL_CURL_NON_CACHED='/vsicurl/:/vsis3/')


class Source(NamedTuple):
    """What to open. A rewritten file has another ``version``, so its old handle is not used."""

    path: str
    version: int = 0
    options: tuple[tuple[str, str | int], ...] = ()


# Also guards the cache: its file locks exclude other processes, not other threads.
process_lock = threading.RLock()
_open: OrderedDict[Source, tuple[DatasetReader, int]] = OrderedDict()
_network_thread: list[ThreadPoolExecutor] = []


def with_raster(source: Source, action: Callable[[DatasetReader], T], max_open: int = 0) -> T:
    """Run ``action`` on the open raster, which may then stay open among ``max_open``."""
    with process_lock:
        if not is_url(source.path):
            return _attempt(source, action, max_open, _SETTINGS)
        # GDAL keeps connections for each thread. A forked child would share the main thread's.
        if not _network_thread:
            _network_thread.append(ThreadPoolExecutor(1, 'mmext-network'))
        return _network_thread[0].submit(_retry, source, action, max_open).result()


def _retry(source: Source, action: Callable[[DatasetReader], T], max_open: int) -> T:
    settings = _SETTINGS | {k: v for k, v in _REMOTE_SETTINGS.items() if k not in os.environ}
    for pause in _RETRY_PAUSES:
        try:
            return _attempt(source, action, max_open, settings)
        except RasterioIOError as error:
            if any(f'HTTP response code: {code}' in str(error) for code in (401, 403, 404)):
                raise
            settings |= _RETRY_SETTINGS
            time.sleep(pause)
    return _attempt(source, action, max_open, settings)


def _attempt(
    source: Source, action: Callable[[DatasetReader], T], max_open: int, settings: dict
) -> T:
    # The settings cost a twentieth of a block's decoding, and a local GeoTIFF needs them only to open.
    settled = source in _open and _open[source][0].driver == 'GTiff' and not is_url(source.path)
    with nullcontext() if settled else rasterio.Env(**settings):
        raster, buffers = _open.pop(source) if source in _open else _open_raster(source)
        least = _GEOTIFF_CACHE_BYTES if raster.driver == 'GTiff' else _OTHER_CACHE_BYTES
        set_gdal_config('GDAL_CACHEMAX', max(least, buffers))
        try:
            result = action(raster)
        except BaseException:
            raster.close()
            raise
        if not max_open:
            raster.close()
            return result
        _open[source] = raster, buffers
        while len(_open) > max_open or (
            len(_open) > 1 and sum(size for _, size in _open.values()) > _BUFFER_BYTES
        ):
            _close_oldest()
        return result


def _open_raster(source: Source) -> tuple[DatasetReader, int]:
    with warnings.catch_warnings():
        warnings.simplefilter('ignore', NotGeoreferencedWarning)
        raster = rasterio.open(source.path, **dict(source.options))
    blocks = zip(raster.block_shapes, raster.dtypes, strict=True)
    # GDAL's complex_int16 is no numpy type, and is refused later.
    sizes = (h * w * np.dtype(t.removeprefix('complex_')).itemsize for (h, w), t in blocks)
    return raster, 2 * sum(sizes)


def _close_oldest() -> None:
    _, (raster, _) = _open.popitem(last=False)
    raster.close()


def _before_fork() -> None:
    # An inherited handle shares its file position, and returns wrong pixels without an error.
    process_lock.acquire()
    while _open:
        _close_oldest()
    while _network_thread:
        _network_thread.pop().shutdown()


# The forking thread keeps its identity in the child, so it can release the lock there too.
os.register_at_fork(
    before=_before_fork, after_in_parent=process_lock.release, after_in_child=process_lock.release
)
