"""Finds files that are shorter than they say. GDAL reads some such files as if they were whole."""

import os
import struct
from typing import BinaryIO

from .scene_names import public_name


def _stated_length(head: bytes, suffix: str) -> int:
    """By the file's first 100 bytes. 0 for a format that does not state it."""
    if suffix in ('.shp', '.shx'):
        return max(100, 2 * int.from_bytes(head[24:28], 'big'))
    if suffix == '.dbf':
        records, header, record = struct.unpack_from('<IHH', head.ljust(12, b'\0'), 4)
        return max(32, header + records * record)
    if head.startswith(b'SQLite format 3'):
        page, pages = (int.from_bytes(part, 'big') for part in (head[16:18], head[28:32]))
        return max(100, (65536 if page == 1 else page) * pages)
    if head.startswith(b'PCIDSK  ') and head[16:32].strip().isdigit():
        return 512 * int(head[16:32])
    return 0


def refuse_short(file: BinaryIO, path: str, length: int | None = None) -> None:
    """``length`` is by default the one that the file states."""
    name = public_name(path)
    length = length or _stated_length(file.read(100), os.path.splitext(name)[1].lower())
    if (size := file.seek(0, os.SEEK_END)) < length:
        raise OSError(f'{name} is cut short, at {size:,} of {length:,} bytes: copy it again')
