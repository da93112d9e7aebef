"""Builds an index in a child process, whose end gives back all the memory that parsing took.

The index comes back as the bytes of a ``MemoryFile``:

    a flag: complete | arrays | pickled contents, their start | pickled outcome, its start

The *body*, which is what ``index_dir`` stores, is all but the outcome.
"""

import gc
import logging
import os
import pickle
import signal
import struct
import sys
from contextlib import suppress
from typing import Literal, NamedTuple, NoReturn

import numpy as np
import torch
from mmengine.logging import MMLogger

from mmext.compat.collectives import on_asking_for_ranks
from mmext.core.errors import CannotShare, error_line
from mmext.core.log import get_logger
from mmext.core.memory_file import MemoryFile
from mmext.core.processes import die_with_parent
from mmext.core.protocols import BuildIndex, Index
from mmext.core.random_state import RngState

from .dependencies import Dependencies

LogLine = tuple[int, str]  # Its level and its text.

_START = struct.Struct('<Q')
_ALIGNMENT = 64


class BuildOutcome(NamedTuple):
    """What the rank that was to build an index tells the others."""

    # 'private': each rank must read the annotations itself. 'fatal': that would end badly too.
    status: Literal['ready', 'private', 'fatal']
    log: list[LogLine]
    variables: Dependencies | None = None  # The environment variables that the builder read.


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


class BuilderDied(RuntimeError):
    pass


def build_apart(build: BuildIndex, file: MemoryFile) -> Dependencies:
    """Write the index's body to ``file``. Raises ``CannotShare`` or ``BuilderDied``."""
    report, logger = MemoryFile.create('mmext-report'), get_logger()
    _flush()
    # Not multiprocessing, which refuses a child to a rank that is a daemon.
    if (child := os.fork()) == 0:
        try:
            _build(build, file, report, logger)
        finally:
            os._exit(1)
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except BaseException:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise
    if status:
        how = f'was killed by {signal.Signals(-status).name}' if status < 0 else 'has ended early'
        raise BuilderDied(how)
    result = pickle.loads(report.view())
    if isinstance(result, Exception):
        raise result
    return result


def _build(build: BuildIndex, file: MemoryFile, report: MemoryFile, logger: MMLogger) -> None:
    def end(result: Dependencies | Exception) -> NoReturn:
        report.write(pickle.dumps(result))
        _flush()
        os._exit(0)

    die_with_parent()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait for them.
    # Collecting would copy the parent's pages, and take a third of the time of parsing.
    gc.freeze()
    gc.set_threshold(1_000_000)
    # Only rank 0's log is shown, and another rank may be the builder, so every rank repeats it.
    collector = _Collector(logging.INFO)
    logger.handlers = [collector]
    on_asking_for_ranks(lambda: end(CannotShare('reading them asks about the ranks')))
    dependencies, generators = Dependencies(), RngState().to_bytes()
    dependencies.add_all_that_python_reads()
    try:
        index = build(dependencies.add)
        if RngState().to_bytes() != generators:
            raise CannotShare('reading them draws random numbers')
        write_body(file, index, collector.lines)
    except MemoryError:
        end(BuilderDied('has run out of memory'))
    except CannotShare as refusal:
        end(refusal)
    except Exception as error:  # If the data is at fault, each rank then meets the error itself.
        end(CannotShare(f'sharing them failed with {error_line(error)}'))
    end(dependencies)


class _Collector(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.lines: list[LogLine] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.levelno, record.getMessage()))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # It is closed.
            stream.flush()
