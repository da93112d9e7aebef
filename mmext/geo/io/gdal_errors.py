"""Turns GDAL's warnings of damage into errors. GDAL itself often warns and invents pixels."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from rasterio.errors import RasterioIOError

from mmext.compat.classes import mix_in
from mmext.core.tokens import without_queries

from .scene_names import is_web

_DAMAGE = re.compile(
    r'Corrupt JPEG|Premature (end|EO[LF])|Bad code word|Line length mismatch|Discarding \d+ bytes|'
    r'IO error during reading|Can ?not read TIFF directory|Cannot read offset/size|'
    r'VSIFReadL.* failed|^missing (, or )?\]|disk image is malformed'
)


class _Listener(threading.local):
    messages: list[str] | None = None
    path = ''


_listener = _Listener()


def _without_token(message: str) -> str:
    # GDAL names a file by what follows its last slash, which may lie within the token.
    query = _listener.path.replace(' ', '%20').partition('?')[2] if is_web(_listener.path) else ''
    tail = query.rpartition('/')[2]
    message = message.replace(f'?{query}', '') if query else message
    return without_queries(message.replace(tail, '') if len(tail) > 3 else message)


class _ListenedLogger(logging.Logger):
    """A handler would get nothing in a program that has raised rasterio's log level."""

    __reduce_ex__ = object.__reduce_ex__

    def log(self, *args: object, **kwargs: object) -> None:
        super().log(*_recorded(args), **kwargs)  # type: ignore[arg-type]

    def info(self, *args: object, **kwargs: object) -> None:
        super().info(*_recorded(args), **kwargs)  # type: ignore[arg-type]


def _recorded(args: tuple) -> tuple:
    """rasterio passes GDAL's message as the last argument."""
    if _listener.messages is None or not isinstance(args[-1], str):
        return args
    _listener.messages.append(message := _without_token(args[-1]))
    return *args[:-1], message


@cache
def _tap_loggers() -> None:
    for name in ('rasterio._env', 'rasterio._err'):
        mix_in(logging.getLogger(name), _ListenedLogger)


@contextmanager
def catching_gdal_errors(path: str) -> Iterator[None]:
    """Raise on a warning of damage. GDAL's errors get their cause added and tokens removed."""
    _tap_loggers()
    outer = _listener.messages, _listener.path
    messages: list[str] = []
    _listener.messages, _listener.path = messages, path
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith('rasterio'):
            raise
        causes = dict.fromkeys([_without_token(str(error.__cause__ or error)), *messages[:1]])
        raise RasterioIOError('; '.join(map(str.strip, causes))) from None
    finally:
        _listener.messages, _listener.path = outer
    if damage := next(filter(_DAMAGE.search, messages), None):
        raise RasterioIOError(f'it is damaged: {" ".join(damage.split())}')
