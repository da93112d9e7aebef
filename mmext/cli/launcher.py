"""The process that starts a machine's ranks, and restarts them along with the other machines'.

torch is imported late, since the command line imports this before it has chosen the GPUs.
"""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING

from mmext.core.errors import JobStopped
from mmext.dist.env import JOB_VARIABLE, job_env
from mmext.dist.signals import STOP_SIGNALS, fatal, held_back, stop_request

from .endings import FAILED, LAUNCHER_VARIABLE, MISTAKE, STOPPED, UNSCORED, UNSCORED_STATUS

if TYPE_CHECKING:
    from torch.distributed import Store

    from mmext.dist.store import JobStore

_ATTEMPT, _OVER, _GONE = 'attempt', 'over', 'gone'
# Seconds, in which ranks may finish a checkpoint once the job has failed on another machine.
GRACE = 30.0
_LOOK, _FAREWELL = 1.0, 5.0  # Seconds.


class _Supervisor:
    """The launchers agree through torchrun's store, which the first machine's launcher hosts."""

    def __init__(self, machine: int, machines: int, max_restarts: int) -> None:
        self.signal = 0  # The signal that has stopped the ranks, as they report it.
        self.failed = False  # Whether a rank reported an error in the last attempt.
        self.is_unscored = self.has_lost_store = False
        self._machine, self._machines, self._max_restarts = machine, machines, max_restarts
        self._signalled: set[int] = set()
        self._errors = self._attempt = 0
        self._next_look, self._doomed, self._has_heard_end = 0.0, 0.0, False

    def takes_signal(self, number: int) -> bool:
        if is_stop := number in STOP_SIGNALS:
            stop_request.note(number)
        return is_stop

    @contextmanager
    def meeting(self) -> Iterator[None]:
        with fatal():  # The wait would hold off a Python handler.
            if stop_request.signal:
                raise JobStopped(stop_request.signal)
            yield

    def attempt(self, store: 'Store') -> int:
        """A machine that has died and come back must join a new attempt, and not the one it left."""
        shared = _shared(store)
        self._attempt, self._doomed = shared.count(_ATTEMPT), 0
        if not shared.is_first(f'joined/{self._attempt}/{self._machine}'):
            self._begin_next_attempt(shared)
            return self.attempt(store)
        return self._attempt

    def _begin_next_attempt(self, shared: 'JobStore') -> None:
        if shared.is_first(f'ended/{self._attempt}'):
            shared.add(_ATTEMPT)

    def starting(self) -> AbstractContextManager:
        return held_back()  # A rank takes seconds to import what it needs to handle a signal.

    def ranks_run(self, pids: list[int], store: 'Store') -> None:
        if stop_request.signal:
            _send(stop_request.signal, set(pids) - self._signalled)
            self._signalled |= set(pids)
        now = time.monotonic()
        if self._machines > 1 and not self._doomed and now > self._next_look:
            self._next_look = now + _LOOK
            self._doomed = now + GRACE if self._has_failed_elsewhere(_shared(store)) else 0
        if 0 < self._doomed < now:  # Under NCCL they would wait until its timeout.
            _send(signal.SIGKILL, set(pids))

    def _has_failed_elsewhere(self, shared: 'JobStore') -> bool:
        try:
            if shared.count(_OVER):
                self._has_heard_end, self.signal = True, shared.count(STOPPED)
                shared.add(_GONE)
            return self._has_heard_end or shared.count(_ATTEMPT) > self._attempt
        except RuntimeError:
            return True

    def ranks_ended(self, store: 'Store', have_failed: bool) -> bool:
        shared = _shared(store)
        if self._has_heard_end:
            return False
        try:
            reports = map(shared.count, (STOPPED, FAILED, MISTAKE, UNSCORED, _OVER))
            self.signal, errors, mistake, unscored, is_over = reports
            self.failed, self._errors, self.is_unscored = (
                errors > self._errors,
                errors,
                bool(unscored),
            )
            is_over = is_over or mistake or self.signal or stop_request.signal
            restarts = not is_over and self._attempt < self._max_restarts
            if have_failed:
                (self._begin_next_attempt if restarts else self._take_leave)(shared)
        except RuntimeError:
            self.has_lost_store = have_failed
            return False
        return restarts

    def _take_leave(self, shared: 'JobStore') -> None:
        """The store stays until all have heard, or they would take this for the machine's death."""
        shared.add(_OVER)
        shared.add(_GONE)
        deadline = time.monotonic() + _FAREWELL * (self._machine == 0)
        while shared.count(_GONE) < self._machines and time.monotonic() < deadline:
            time.sleep(0.05)


def _shared(store: 'Store') -> 'JobStore':
    from mmext.dist.store import JobStore

    return JobStore(store)


def _send(number: int, pids: set[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def launch(nproc: int, argv: list[str], max_restarts: int) -> int:
    """Runs the ranks, and returns the exit status. Raises torchrun's error if they fail."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from mmext.compat.patches import Patches
    from mmext.compat.torchrun import run_torchrun

    machines, machine, address, port = job_env.rendezvous()
    arguments = [
        *(f'--nproc_per_node={nproc}', f'--nnodes={machines}', f'--node_rank={machine}'),
        *(f'--master_addr={address}', f'--master_port={port}'),
        *(f'--max_restarts={max_restarts}', '--monitor_interval=0.1'),
        # Without the dashes, torchrun reads our --nproc as an abbreviation of its own option.
        *('-m', '--', 'mmext', *argv),
    ]
    with Patches() as patches:
        patches.set_variable(LAUNCHER_VARIABLE, str(os.getpid()))
        patches.set_variable(JOB_VARIABLE, job_env.new_job_name())
        for left in range(max_restarts, -1, -1):
            supervisor = _Supervisor(machine, machines, max_restarts)
            try:
                run_torchrun(arguments, supervisor)
            except SignalException as error:  # SIGHUP or SIGQUIT, which torchrun has passed on.
                return 128 + error.sigval
            except (ChildFailedError, RuntimeError) as error:
                is_stopped = supervisor.signal or stop_request.signal
                if supervisor.has_lost_store and left and not is_stopped:
                    print(f'mmext: waiting for the first machine, {address}', file=sys.stderr)
                    continue
                # Ranks that cannot stop in good order die of the signal that was passed on.
                if supervisor.failed or not (is_stopped and isinstance(error, ChildFailedError)):
                    raise
                return 128 + is_stopped
            break
    return (
        128 + supervisor.signal if supervisor.signal else UNSCORED_STATUS * supervisor.is_unscored
    )
