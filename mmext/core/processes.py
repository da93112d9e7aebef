"""Ends processes without leaving any behind."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from functools import cache
from typing import NoReturn

import psutil

from .sizes import MIB

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def end_process_tree(status: int) -> NoReturn:
    """End this process and its descendants at once, from any thread or signal handler."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    with suppress(OSError, RuntimeError):  # A signal may have interrupted a write to the stream.
        sys.stdout.flush()
    os._exit(status)


def die_with_parent() -> None:
    """Have Linux kill this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


@cache
def keep_freed_memory() -> None:
    """glibc would hand one batch's memory back to the kernel, and fault it in again for the next."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 * MIB)
