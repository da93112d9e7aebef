"""Reads the bytes of any file that GDAL can reach: on a disk, in an archive or on a server."""

import ctypes
import io
import os
from collections.abc import Callable
from functools import cache
from typing import BinaryIO, TypeVar

import rasterio
import rasterio.shutil
from pyogrio.util import vsi_path
from rasterio.errors import RasterioIOError

from .gdal_errors import catching_gdal_errors
from .network import IS_MISSING, over_network
from .scene_names import for_gdal, is_url, public_name

T = TypeVar('T')


@cache
def _gdal() -> ctypes.CDLL:
    """rasterio has no wrapper for GDAL's file functions, but its compiled modules link to them."""
    gdal, size, handle = ctypes.CDLL(rasterio.shutil.__file__), ctypes.c_size_t, ctypes.c_void_p
    text = gdal.VSIGetLastErrorMsg.restype = ctypes.c_char_p
    gdal.VSIFOpenExL.restype, gdal.VSIFOpenExL.argtypes = handle, [text, text, ctypes.c_int]
    gdal.VSIFReadL.restype, gdal.VSIFReadL.argtypes = size, [handle, size, size, handle]
    gdal.VSIFTellL.restype, gdal.VSIFTellL.argtypes = ctypes.c_uint64, [handle]
    gdal.VSIFSeekL.argtypes = [handle, ctypes.c_uint64, ctypes.c_int]
    gdal.VSIFCloseL.argtypes = [handle]
    return gdal


class _GdalFile(io.RawIOBase):
    def __init__(self, path: str) -> None:
        _gdal().VSIErrorReset()
        self._handle = _gdal().VSIFOpenExL(path.encode(), b'rb', True)
        if not self._handle:
            cause = _gdal().VSIGetLastErrorMsg().decode(errors='replace')
            raise RasterioIOError(f'{public_name(path)} cannot be opened: {cause}')

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        target = (ctypes.c_char * len(buffer)).from_buffer(buffer)
        return _gdal().VSIFReadL(target, 1, len(buffer), self._handle)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        _gdal().VSIFSeekL(self._handle, 0, whence)  # GDAL takes no negative offset.
        position = _gdal().VSIFTellL(self._handle) + offset
        _gdal().VSIFSeekL(self._handle, position, os.SEEK_SET)
        return position

    def close(self) -> None:
        if self._handle and not self.closed:
            _gdal().VSIFCloseL(self._handle)
        super().close()


def open_file(path: str) -> BinaryIO:
    """``path`` is as GDAL names it. Call this under GDAL's settings, as within ``with_raster``."""
    return io.BufferedReader(_GdalFile(path)) if path.startswith('/vsi') else open(path, 'rb')


def with_file(path: str, action: Callable[[BinaryIO], T]) -> T:
    """Run ``action`` on the open file, which may have a URL."""

    def attempt(settings: dict[str, str]) -> T:
        name = vsi_path(for_gdal(path))
        with rasterio.Env(**settings), catching_gdal_errors(path), open_file(name) as file:
            return action(file)

    if is_url(path):
        return over_network(attempt, sidecars=False)
    with open(path, 'rb') as file:
        return action(file)


def exists(path: str) -> bool:
    """Raises if the server fails to answer."""
    if not is_url(path):
        return os.path.exists(path)
    try:
        return with_file(path, lambda _: True)
    except RasterioIOError as error:
        if IS_MISSING.search(str(error)):
            return False
        raise
