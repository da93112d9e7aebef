"""GDAL's open files and settings in this process. Nothing open survives into a forked child."""

import os
import threading
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import rasterio
from rasterio.env import set_gdal_config
from rasterio.errors import NotGeoreferencedWarning, RasterioIOError

from ..sizes import MIB
from .scene_list import is_url

T = TypeVar('T')

# GDAL's default is 5% of RAM in each process. A block only passes through on its way to our cache.
_GDAL_CACHE_BYTES = 4 * MIB
_RETRY_PAUSES = (0.25, 1, 4)

# A damaged JPEG must not decode to grey, and GDAL's thread pool does not survive a fork.
_SETTINGS = dict(GDAL_ERROR_ON_LIBJPEG_WARNING='TRUE', GDAL_NUM_THREADS='1')
_REMOTE_SETTINGS = dict(
    GDAL_DISABLE_READDIR_ON_OPEN='TRUE', GDAL_HTTP_TIMEOUT='60', GDAL_HTTP_CONNECTTIMEOUT='10'
)
# Makes GDAL forget what it has learned from a server that was failing.
_RETRY_SETTINGS = dict(CPL_VSIL_CURL_NON_CACHED='/vsicurl/:/vsis3/')

# Also guards the cache: its file locks exclude other processes, not other threads.
process_lock = threading.RLock()
_open: OrderedDict[tuple, Any] = OrderedDict()
_network_thread: list[ThreadPoolExecutor] = []


def with_raster(
    path: str,
    action: Callable[[Any], T],
    overview: int | None = None,
    max_open: int = 0,
    version: int = 0,
) -> T:
    """Run ``action`` on an open raster. With ``max_open``, it stays open as this ``version``."""
    key = (path, overview, version)
    with process_lock:
        if not is_url(path):
            return _attempt(key, action, max_open, _SETTINGS)
        # GDAL keeps connections for each thread. A forked child would share the main thread's.
        if not _network_thread:
            _network_thread.append(ThreadPoolExecutor(1, 'mmext-network'))
        return _network_thread[0].submit(_retry, key, action, max_open).result()


def _retry(key: tuple, action: Callable[[Any], T], max_open: int) -> T:
    settings = _SETTINGS | {k: v for k, v in _REMOTE_SETTINGS.items() if k not in os.environ}
    for pause in _RETRY_PAUSES:
        try:
            return _attempt(key, action, max_open, settings)
        except RasterioIOError as error:
            if any(f'HTTP response code: {code}' in str(error) for code in (401, 403, 404)):
                raise
            settings |= _RETRY_SETTINGS
            time.sleep(pause)
    return _attempt(key, action, max_open, settings)


def _attempt(key: tuple, action: Callable[[Any], T], max_open: int, settings: dict) -> T:
    path, overview, _ = key
    with rasterio.Env(**settings):
        raster = _open.pop(key, None)
        if raster is None:
            while max_open and len(_open) >= max_open:
                _open.popitem(last=False)[1].close()
            set_gdal_config('GDAL_CACHEMAX', _GDAL_CACHE_BYTES)
            with warnings.catch_warnings():
                warnings.simplefilter('ignore', NotGeoreferencedWarning)
                level = {} if overview is None else dict(overview_level=overview)
                raster = rasterio.open(path, **level)
        try:
            result = action(raster)
        except BaseException:
            raster.close()
            raise
        if max_open:
            _open[key] = raster
        else:
            raster.close()
        return result


def _before_fork() -> None:
    # An inherited handle shares its file position, and returns wrong pixels without an error.
    process_lock.acquire()
    while _open:
        _open.popitem()[1].close()
    while _network_thread:
        _network_thread.pop().shutdown()


# The forking thread keeps its identity in the child, so it can release the lock there too.
os.register_at_fork(
    before=_before_fork, after_in_parent=process_lock.release, after_in_child=process_lock.release
)
