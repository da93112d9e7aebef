"""Builds an index in a child process, whose end gives back all the memory that parsing took."""

import gc
import logging
import os
import pickle
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import torch
from mmengine.logging import MMLogger

from mmext.compat.collectives import on_asking_for_ranks
from mmext.core.errors import CannotShare, error_line
from mmext.core.index import BuildIndex
from mmext.core.log import get_logger
from mmext.core.memory_file import MemoryFile
from mmext.core.processes import die_with_parent
from mmext.core.random_state import RngState

from .dependencies import Dependencies
from .packing import LogLine, write_body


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
    sources, generators = Dependencies(), RngState().to_bytes()
    sources.add_all_that_python_reads()
    try:
        index = build(sources.add)
        if RngState().to_bytes() != generators:
            raise CannotShare('reading them draws random numbers')
        write_body(file, index, collector.lines)
    except MemoryError:
        end(BuilderDied('has run out of memory'))
    except CannotShare as refusal:
        end(refusal)
    except Exception as error:  # If it is the data's fault, each rank meets it for itself.
        end(CannotShare(f'sharing them failed with {error_line(error)}'))
    end(sources)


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
