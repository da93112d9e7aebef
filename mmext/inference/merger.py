"""Merges the tasks' results and writes the map while the model runs, in a process of its own.

A thread would share the interpreter with the leader, and hold up its lending and its own tiles.
The leader never waits for this process before the last tile: a backlog stays in the journal.
"""

import gc
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import chain, islice
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn

import torch

from mmext.core.processes import die_with_parent
from mmext.core.sizes import MIB

from .map_maker import Draft

# Takes the results in order, and writes the map under another name.
Merge = Callable[[Iterator[bytes]], Draft]

_MOST_BYTES, _MOST_RESULTS = 4 * MIB, 1024  # In one message.


class Merger:
    """Runs ``merge`` on ``results``, which yields None whenever its next one is not there yet."""

    def __init__(self, merge: Merge, results: Iterator[bytes | None]) -> None:
        self._results = results
        self._pipe, theirs = Pipe()
        # Not multiprocessing, which refuses a child to a caller that is a daemon.
        if (child := os.fork()) == 0:
            _serve(merge, theirs, self._pipe)
        theirs.close()
        self._child, self._sender = child, ThreadPoolExecutor(1, 'mmext-merger')
        self._sending: Future | None = None

    def feed(self) -> bool:
        """Passes on some results if there is room, and never waits. False if none was ready."""
        if self._sending and not self._sending.done():
            return True
        if self._sending and self._sending.exception():
            self.draft()  # It has ended early, so this raises its error.
        message, size = [], 0
        for result in islice(self._results, _MOST_RESULTS):
            if result is None:
                break
            message.append(result)
            if (size := size + len(result)) > _MOST_BYTES:
                break
        if message:
            self._sending = self._sender.submit(self._pipe.send, message)
        return bool(message)

    def drain(self) -> Iterator[None]:
        """Passes on all results that are left, and yields after each message."""
        while self.feed():
            wait(filter(None, [self._sending]))
            yield

    def draft(self) -> Draft:
        """Waits for the map."""
        try:
            outcome, trace = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise OSError(
                'the process that merges the tiles has died, perhaps for lack of memory: go on '
                'with --resume'
            ) from None
        if isinstance(outcome, Exception):
            raise outcome from RuntimeError(trace)
        return outcome

    def close(self) -> None:
        # If the caller ignores SIGCHLD, a child that has ended is gone already.
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._child, signal.SIGKILL)
            os.waitpid(self._child, 0)
        self._sender.shutdown()
        self._pipe.close()


def _serve(merge: Merge, pipe: Connection, leaders_end: Connection) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the leader.
        die_with_parent()
        leaders_end.close()
        torch.set_num_threads(1)  # OpenMP's threads, which numpy may use, do not survive a fork.
        # Collecting would copy the leader's pages, and take half of the time.
        gc.freeze()
        gc.set_threshold(100_000)
        pipe.send((merge(chain.from_iterable(iter(pipe.recv, None))), ''))
    except Exception as error:
        pipe.send((error, traceback.format_exc()))
    finally:
        os._exit(0)
