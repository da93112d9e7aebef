"""GDAL's settings for a remote scene, and retries of failed requests, for any kind of URL."""

import math
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from functools import cache
from typing import TypeVar

from rasterio.env import get_gdal_config
from rasterio.errors import RasterioIOError

T = TypeVar('T')
Attempt = Callable[[dict[str, str]], T]  # It gets GDAL's settings.

AT_ONCE = 32  # Requests of one rank and its workers.
# For S3, GDAL passes on the server's words in place of the status.
IS_MISSING = re.compile('HTTP response code: 404|specified key does not exist')
HAS_CHANGED = re.compile('HTTP response code: 412|pre-?conditions you specified')
# In GDAL's short notation, a comma starts another header if a name and a colon follow it.
_HEADER = re.compile(r'("[^"]*"|.+?)(?:,(?=\s*"?[\w-]+:)|$)')
# Servers that can be asked to refuse a file that has changed. Azure signs that header too.
_TAKES_CONDITIONS = re.compile(r'(https?|s3)://|/vsi(curl|s3)/')
_RETRY_PAUSES = (0.25, 1, 4)
# The environment overrides these.
_SETTINGS = dict(
    GDAL_INGESTED_BYTES_AT_OPEN='65536',  # A COG's header, with the offsets of 6,000 blocks.
    GDAL_HTTP_CONNECTTIMEOUT='10',
    GDAL_HTTP_TIMEOUT='60',
    GDAL_HTTP_LOW_SPEED_TIME='15',  # Seconds in which less than the limit arrives.
    GDAL_HTTP_LOW_SPEED_LIMIT='1',
)
# Makes GDAL forget what it has learned from a server that was failing.
_RETRY_SETTINGS = dict(CPL_VSIL_CURL_NON_CACHED='/vsi')
# Files dated in the future. GDAL caches what it has read, so reopening would not show the date.
_dated_ahead: set[str] = set()


class BackgroundThread(threading.Thread):
    """A thread that never forks and never retries: the reader that needs the pixels retries."""


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(AT_ONCE, 'mmext-network')


def _headers(unchanged_since: int) -> str:
    """The user's headers, in either of GDAL's two notations, plus If-Unmodified-Since."""
    given = str(get_gdal_config('GDAL_HTTP_HEADERS', normalize=False) or '')
    lines = given.split('\r\n') if '\r\n' in given else _HEADER.findall(given)
    lines.append(f'If-Unmodified-Since: {formatdate(unchanged_since, usegmt=True)}')
    return ''.join(line.strip(' "') + '\r\n' for line in lines if line.strip())


def unchanged_from_now(path: str, open_since: Callable[[int], T]) -> T:
    """Calls ``open_since`` with the present time, or 0 if the server cannot check file dates."""
    if _TAKES_CONDITIONS.match(path) and path not in _dated_ahead:
        try:
            return open_since(math.ceil(time.time()))
        except RasterioIOError as error:
            if not HAS_CHANGED.search(str(error)):
                raise
            _dated_ahead.add(path)
    return open_since(0)


def over_network(attempt: Attempt[T], sidecars: bool, unchanged_since: int = 0) -> T:
    """With ``unchanged_since``, the server is asked to refuse a file that is newer."""
    defaults = dict(_SETTINGS, GDAL_DISABLE_READDIR_ON_OPEN='TRUE' if sidecars else 'EMPTY_DIR')
    settings = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if unchanged_since:
        settings['GDAL_HTTP_HEADERS'] = _headers(unchanged_since)
    if isinstance(threading.current_thread(), BackgroundThread):
        return attempt(settings)
    # GDAL keeps connections for each thread. A forked child would share those of this one.
    threads = _threads(os.getpid())
    for pause in _RETRY_PAUSES:
        try:
            return threads.submit(attempt, settings).result()
        except RasterioIOError as error:
            # A refusal is retried too: the file is then opened anew, with the current credentials.
            has_changed = unchanged_since and HAS_CHANGED.search(str(error))
            if has_changed or IS_MISSING.search(str(error)):
                raise
            settings |= _RETRY_SETTINGS
            time.sleep(pause)
    return threads.submit(attempt, settings).result()
