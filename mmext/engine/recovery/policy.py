"""Which cure a fault gets: the cheapest that works, by what the fault is and not where it was caught.

The command line imports this before it has chosen the GPUs, so it imports torch late.
"""

from enum import Enum

from mmext.core.errors import DeliberateError, SpoiltWeights, is_lost_contact
from mmext.core.storage import is_worth_a_wait


class Rung(Enum):
    TRY_AGAIN = 'try again'
    LEAVE_OUT = 'leave out'
    ROLL_BACK = 'roll back'
    RESTART = 'save and restart'
    STOP = 'save and stop'


class Diverged(Exception):
    """Every rank raises this in the same step. Its text is the evidence."""


def rung_for(error: BaseException, may_leave_out: bool = False) -> Rung:
    """``may_leave_out`` if the error is that of a sample, a validation or a step that is not finite."""
    from mmext.monitor.probes.oom_errors import is_on_host, is_out_of_memory

    if isinstance(error, Diverged | SpoiltWeights):
        return Rung.ROLL_BACK
    if isinstance(error, DeliberateError):
        return Rung.STOP
    if is_lost_contact(error) or is_lost_device(error):
        return Rung.RESTART
    if is_out_of_memory(error):
        # Its retry has failed by the time that something could be left out. A lack of RAM is the
        # machine's fault, and not that of the data.
        return Rung.LEAVE_OUT if may_leave_out and not is_on_host(error) else Rung.TRY_AGAIN
    if is_worth_a_wait(error):
        return Rung.TRY_AGAIN
    return Rung.LEAVE_OUT if may_leave_out else Rung.RESTART


def is_lost_device(error: BaseException) -> bool:
    """Whether a kernel has failed. No later call of CUDA works in that process."""
    words = ('device-side assert', 'illegal memory access', 'unspecified launch failure')
    return isinstance(error, RuntimeError) and any(part in str(error) for part in words)


def why_not_restart(error: Exception, times: int, has_trained: bool) -> str | None:
    """None if a restart may get past an error that has now come ``times`` times at one step."""
    if rung_for(error) in (Rung.STOP, Rung.ROLL_BACK):  # The rollbacks are used up.
        return 'it would end the same way'
    if isinstance(error, OSError | MemoryError) and not isinstance(error, FileNotFoundError):
        return None  # The machine's trouble, which may pass.
    if times > 1:
        return 'this error has come twice at the same step'
    if has_trained or is_lost_device(error):
        return None
    return 'the job failed before it had trained a step'
