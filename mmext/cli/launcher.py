"""The process that starts a machine's ranks, and what the ranks tell it through torchrun's store.

torch is imported late, since the command line imports this before it has chosen the GPUs.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING

from mmext.core.errors import DeliberateError, JobStopped, error_line, is_lost_contact
from mmext.core.processes import die_with_parent
from mmext.dist.env import JOB_VARIABLE, job_env
from mmext.dist.signals import STOP_SIGNALS, fatal, held_back, stop_request
from mmext.engine.runner_options import HasResilience

if TYPE_CHECKING:
    from torch.distributed import Store

_LAUNCHER_VARIABLE = 'MMEXT_LAUNCHER'  # The launcher's process id.
_STOPPED, _FAILED, _MISTAKE = 'stopped', 'failed', 'mistake'


class _Supervisor:
    def __init__(self) -> None:
        self.signal = 0  # The signal that has stopped the ranks, as they report it.
        self.failed = False  # Whether a rank reported an error in the last attempt.
        self._signalled: set[int] = set()
        self._errors = 0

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

    def starting(self) -> AbstractContextManager:
        return held_back()  # A rank takes seconds to import what it needs to handle a signal.

    def ranks_run(self, pids: list[int]) -> None:
        if stop_request.signal:
            for pid in set(pids) - self._signalled:
                self._signalled.add(pid)
                with suppress(ProcessLookupError):
                    os.kill(pid, stop_request.signal)

    def ranks_ended(self, store: 'Store') -> bool:
        from mmext.dist.store import JobStore

        try:
            self.signal, errors, mistake = map(JobStore(store).count, (_STOPPED, _FAILED, _MISTAKE))
        except RuntimeError:  # The first machine's launcher has ended the job, and the store.
            return False
        self.failed, self._errors = errors > self._errors, errors
        return not (mistake or self.signal or stop_request.signal)


def launch(torchrun_arguments: list[str]) -> int:
    """Runs the ranks, and returns the exit status. Raises torchrun's error if they fail."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from mmext.compat.patches import Patches
    from mmext.compat.torchrun import run_torchrun

    supervisor = _Supervisor()
    with Patches() as patches:
        patches.set_variable(_LAUNCHER_VARIABLE, str(os.getpid()))
        patches.set_variable(JOB_VARIABLE, job_env.new_job_name())
        try:
            run_torchrun(torchrun_arguments, supervisor)
        except SignalException as error:  # SIGHUP or SIGQUIT, which torchrun has passed on.
            return 128 + error.sigval
        except ChildFailedError:
            # Ranks that cannot stop in good order die of the signal that was passed on.
            if supervisor.failed or not (supervisor.signal or stop_request.signal):
                raise
            return 128 + (supervisor.signal or stop_request.signal)
    return 128 + supervisor.signal if supervisor.signal else 0


def _has_launcher() -> bool:
    return os.environ.get(_LAUNCHER_VARIABLE) == str(os.getppid())


@contextmanager
def reporting_to_launcher(args: argparse.Namespace) -> Iterator[None]:
    """In a rank: if the block raises, tell the launcher whether a restart could help."""
    if not _has_launcher():
        yield
        return
    die_with_parent()
    try:
        yield
    except Exception as error:
        if not is_lost_contact(error):
            with suppress(RuntimeError):  # The store has gone with the first machine's launcher.
                _report_error(error, args)
        raise


def _report_error(error: Exception, args: argparse.Namespace) -> None:
    from mmext.dist.store import torchrun_store

    store, runner = torchrun_store(), args.runner
    step = runner.iter if runner else 0
    has_trained = step > (runner.first_step if isinstance(runner, HasResilience) else 0)
    store.add(_FAILED)
    rank = job_env.rank_info('pytorch').rank
    times = store.add(f'{_FAILED}/{rank}/{step}/{type(error).__name__}')
    reason = why_not_restart(error, times, has_trained or job_env.torchrun_restarts > 0)
    if reason and store.is_first(_MISTAKE) and args.max_restarts:
        print(f'mmext train: no restart, since {reason}: {error_line(error)}', file=sys.stderr)


def why_not_restart(error: Exception, times: int, has_trained: bool) -> str | None:
    """None if a restart may get past an error that has now come ``times`` times at one step."""
    if isinstance(error, DeliberateError):
        return 'it would end the same way'
    if isinstance(error, OSError | MemoryError) and not isinstance(error, FileNotFoundError):
        return None  # The machine's trouble, which may pass.
    if times > 1:
        return 'this error has come twice at the same step'
    return None if has_trained else 'the job failed before it had trained a step'


def status_after_stop(signal: int) -> int:
    """A rank's exit status. Under the launcher it is 0, or torchrun would take it for a crash."""
    if not _has_launcher():
        return 128 + signal
    from mmext.dist.store import torchrun_store

    torchrun_store().set(_STOPPED, str(int(signal)))
    return 0
