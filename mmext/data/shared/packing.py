"""An index as the bytes of a ``MemoryFile``.

    a flag: complete | arrays | pickled contents, their start | pickled outcome, its start

The *body*, which is what ``index_dir`` stores, is all but the outcome.
"""

import os
import pickle
import struct
from typing import Literal, NamedTuple

import numpy as np

from mmext.core.index import Index
from mmext.core.memory_file import MemoryFile

from .dependencies import Dependencies

LogLine = tuple[int, str]  # Its level and its text.

_START = struct.Struct('<Q')
_ALIGNMENT = 64


class BuildOutcome(NamedTuple):
    """What the rank that was to build an index tells the others."""

    # 'private': each rank must read the annotations itself. 'fatal': that would end badly too.
    status: Literal['ready', 'private', 'fatal']
    log: list[LogLine]
    variables: Dependencies | None = (
        None  # Of the environment, as reading the annotations found them.
    )


def write_body(file: MemoryFile, index: Index, log: list[LogLine]) -> None:
    places = {}
    for name, array in index.arrays.items():
        offset = (file.size // _ALIGNMENT + 1) * _ALIGNMENT
        os.ftruncate(file.fd, offset)
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        places[name] = array.dtype, array.shape, offset
    _append(file, (places, index.state, log))


def conclude(file: MemoryFile, outcome: BuildOutcome) -> None:
    _append(file, outcome)
    file.write(b'\1', 0)


def is_concluded(file: MemoryFile) -> bool:
    return os.pread(file.fd, 1, 0) == b'\1'


def unpack(file: MemoryFile) -> tuple[BuildOutcome, Index | None]:
    outcome, body = _split(file.view())
    if outcome.status != 'ready':
        return outcome, None
    (places, state, log), _ = _split(body)
    arrays: dict[str, np.ndarray] = {name: file.array(*place) for name, place in places.items()}
    return outcome._replace(log=log + outcome.log), Index(arrays, state)


def _append(file: MemoryFile, record: tuple) -> None:
    start = max(1, file.size)  # The first byte is the flag.
    file.write(pickle.dumps(record, pickle.HIGHEST_PROTOCOL) + _START.pack(start), start)


def _split(data: memoryview) -> tuple:
    """The record that was appended last, and what lies before it."""
    (start,) = _START.unpack(data[-_START.size :])
    return pickle.loads(data[start : -_START.size]), data[:start]
