"""How a rank tells whatever has started it, mmext's launcher or tools/slurm_train.sh, how it ended.

torch is imported late, since the command line imports this before it has chosen the GPUs.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mmext.core.errors import error_line, is_lost_contact
from mmext.core.processes import die_with_parent
from mmext.dist.env import job_env
from mmext.dist.signals import stop_request
from mmext.engine.recovery.policy import why_not_restart
from mmext.engine.runner_options import HasResilience

if TYPE_CHECKING:
    from mmext.dist.store import JobStore

LAUNCHER_VARIABLE = 'MMEXT_LAUNCHER'  # The launcher's process id.
STOPPED, FAILED, MISTAKE, UNSCORED = 'stopped', 'failed', 'mistake', 'unscored'
UNSCORED_STATUS = 3  # Training has finished, but a validation has failed.


def _has_launcher() -> bool:
    return os.environ.get(LAUNCHER_VARIABLE) == str(os.getppid())


def _reports() -> 'JobStore':
    from mmext.dist.store import FolderStore, JobStore, torchrun_store

    folder = job_env.reports_folder
    return JobStore(FolderStore(Path(folder))) if folder else torchrun_store()


def _report(key: str, value: int) -> None:
    if _has_launcher() or job_env.reports_folder:
        with suppress(RuntimeError, OSError):  # The store has gone with the first machine.
            _reports().set(key, str(int(value)))


@contextmanager
def reporting(args: argparse.Namespace) -> Iterator[None]:
    """If the block raises, or is to stop, say whether a restart could help."""
    if _has_launcher():
        die_with_parent()
    stop_request.tell_launcher = lambda signal: _report(STOPPED, signal)
    try:
        yield
    except Exception as error:
        # After another rank's end, a signal may be only the launcher's way of clearing up.
        if (_has_launcher() or job_env.reports_folder) and not is_lost_contact(error):
            if stop_request.signal:
                _report(STOPPED, stop_request.signal)
            with suppress(RuntimeError, OSError):
                _report_error(error, args)
        raise


def _report_error(error: Exception, args: argparse.Namespace) -> None:
    store, runner = _reports(), args.runner
    step = runner.iter if runner else 0
    has_trained = step > (runner.first_step if isinstance(runner, HasResilience) else 0)
    store.add(FAILED)
    rank = job_env.rank_info('pytorch' if job_env.is_torchrun else 'slurm').rank
    kind = f'{FAILED}/{rank}/{type(error).__name__}'
    # The step in which a hook fails is saved, so an error in every step comes one step later.
    times = store.add(f'{kind}/{step}') + store.count(f'{kind}/{step - 1}')
    reason = why_not_restart(error, times, has_trained or job_env.own_restarts > 0)
    if reason and store.is_first(MISTAKE) and args.max_restarts:
        print(f'mmext train: no restart, since {reason}: {error_line(error)}', file=sys.stderr)


def status_after_stop(signal: int) -> int:
    """A rank's exit status. Under the launcher it is 0, or torchrun would take it for a crash."""
    return 0 if _has_launcher() else 128 + signal


def status_after_training(failed_validations: int) -> int:
    if failed_validations:
        _report(UNSCORED, failed_validations)
    return 0 if _has_launcher() or not failed_validations else UNSCORED_STATUS
