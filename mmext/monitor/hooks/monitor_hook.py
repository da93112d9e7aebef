"""The base of mmext's hooks: it hears of a run's end, also by a crash, and never causes one."""

import traceback
from collections.abc import Callable
from functools import wraps

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.compat.runners import Mode
from mmext.core.errors import DeliberateError
from mmext.core.protocols import DataBatch
from mmext.monitor.records.recorder import Recorder
from mmext.monitor.run_monitor import RunMonitor


class MonitorHook(Hook):
    """A fault in a subclass's callback is logged, and turns that hook off for the run."""

    channel: str  # Names the hook's record files.
    active = False

    def __init_subclass__(cls) -> None:
        for name, method in list(vars(cls).items()):
            if name.lstrip('_').startswith(('before_', 'after_')):
                setattr(cls, name, _guarded(method))

    def before_run(self, runner: Runner) -> None:
        is_running = self.active  # A hook of the user's may call runner.val() during training.
        self.runner, self.active = runner, True
        self.attempt(self.join)
        self.active = is_running  # Otherwise it is off until the loop starts.

    def join(self) -> None:
        """Ask to be told when the run's loop starts and ends."""
        RunMonitor.of(self.runner).add_watcher(self)

    def run_started(self, run: RunMonitor) -> None:
        self.active = True
        self.attempt(self.open, run)

    def step_ended(self, mode: Mode, error: Exception | None) -> None:
        """A step and its hooks have returned, or raised ``error``."""

    def run_ended(self, crashed: bool) -> None:
        self.attempt(self.end, crashed)
        self.active = False

    def open(self, run: RunMonitor) -> None:
        self.run = run
        self.recorder = Recorder(self.runner, self.channel)
        self.begin()

    def begin(self) -> None:
        """The run's loop is about to start."""

    def end(self, crashed: bool) -> None:
        """The run's loop has returned or raised."""

    def attempt(self, action: Callable, *args: object, **kwargs: object) -> None:
        """Call ``action`` unless this hook is off. If it fails, log that and turn the hook off."""
        if not self.active:
            return
        try:
            action(*args, **kwargs)
        except DeliberateError:
            raise
        except Exception:
            self.active = False
            self.runner.logger.error(
                f'{type(self).__name__} failed and is off for the rest of this run, which goes on.\n'
                + traceback.format_exc()
            )


def _guarded(method: Callable) -> Callable:
    @wraps(method)
    def guarded(self: MonitorHook, *args: object, **kwargs: object) -> None:
        self.attempt(method, self, *args, **kwargs)

    return guarded


class TimelineHook(MonitorHook):
    """A hook that reads the run's timeline."""

    # Before RuntimeInfoHook, so that the timeline counts the seconds which its before_run takes.
    priority = 9

    def open(self, run: RunMonitor) -> None:
        self.timeline = run.timeline()
        super().open(run)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: DataBatch) -> None:
        self.timeline.collect_device_waits()
