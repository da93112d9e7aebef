"""Turns the signals that ask a job to stop into a request, which training acts on between steps."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from mmext.core.processes import end_process_tree

from .env import job_env

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_TERM = (signal.SIGTERM,)
# Within this many seconds, a second SIGTERM may be the first one again, passed on by a wrapper.
_ECHO = 30.0


class StopRequest:
    """A process has one, ``stop_request``. Its ``signal`` is 0 until one has come."""

    def __init__(self) -> None:
        self.signal, self.time = 0, 0.0
        self._interrupted = False
        self.tell_launcher: Callable[[int], None] = lambda _: None  # That no restart is to follow.
        self._deadline: threading.Timer | None = None
        self._handlers: dict[signal.Signals, Callable | int | None] = {}  # Those it has replaced.
        self._masks: dict[int, set] = {}  # Of the threads that are forking.
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=self._after_fork,
            after_in_child=self._in_child,
        )

    @contextmanager
    def listening(self, pass_on: bool = False) -> Iterator[None]:
        """Note the signals instead of dying of them.

        Args:
            pass_on: If the block ends without having met the request, let the signal take effect.
        """
        if self._handlers or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._handlers = {number: signal.signal(number, self.note) for number in STOP_SIGNALS}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            yield
            if pass_on:
                self.stop_listening()
        finally:
            self._restore()

    def stop_listening(self) -> None:
        """For a job that cannot stop in good order: a signal, also one that has come, ends it."""
        number = self._restore()
        if job_env.is_slurm_script:
            # tools/slurm_train.sh asks for this warning. Such a job had better use its last minutes.
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        if number:
            signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def note(self, number: int, frame: FrameType | None = None) -> None:
        grace = self.time + _ECHO - time.monotonic()
        insists = bool(self.signal) and number == signal.SIGTERM
        # Under torchrun a rank gets one Ctrl-C twice, from the terminal and from the launcher.
        is_twice = number == signal.SIGINT and self._interrupted
        if (is_twice or (insists and grace < 0)) and not job_env.is_torchrun:
            end_process_tree(128 + number)
        # After another signal it is no echo, and whoever sent it may not send it again.
        if insists and self.signal != number and not (self._deadline or job_env.is_torchrun):
            self._deadline = threading.Timer(_ECHO, end_process_tree, [128 + number])
            self._deadline.daemon = True
            self._deadline.start()
        self._interrupted |= number == signal.SIGINT
        if not self.signal:
            self.signal, self.time = number, time.monotonic()

    def _restore(self) -> int:
        while self._handlers:
            number, handler = self._handlers.popitem()
            # None stands for a handler that was set outside Python, and cannot be set again.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
        received, self.signal, self._interrupted = self.signal, 0, False
        return received

    def _before_fork(self) -> None:
        if self._handlers:
            self._masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)

    def _after_fork(self) -> None:
        if (mask := self._masks.pop(threading.get_ident(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _in_child(self) -> None:
        """A forked child obeys SIGTERM only from its parent. Otherwise a metric's Pool would hang."""
        if self._masks.pop(threading.get_ident(), None) is not None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            threading.Thread(target=_end_when_parent_says, daemon=True).start()


def _end_when_parent_says() -> None:
    while signal.sigwaitinfo(_TERM).si_pid != os.getppid():
        pass
    if not callable(signal.getsignal(signal.SIGTERM)):
        os._exit(0)  # As a DataLoader's workers do. torch takes any other status for a crash.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _TERM)  # The child has set a handler of its own.
    signal.raise_signal(signal.SIGTERM)


stop_request = StopRequest()


@contextmanager
def held_back() -> Iterator[None]:
    """A process that is started in this block gets no stop signal until it unblocks them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def fatal() -> Iterator[None]:
    """In this block a stop signal kills the process, even while it waits outside Python."""
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
