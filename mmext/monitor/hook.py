"""What mmext's hooks share: they know when a run ends, also by a crash, and never end it."""

import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import BaseLoop

from ..devices import devices_in_effect
from . import device
from .journal import Journal


class DeliberateError(RuntimeError):
    """The one error that a hook lets through: going on would hang."""


class Run:
    """One ``runner.train()``, ``val()`` or ``test()``. MMEngine calls no hook when these raise."""

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self.started = time.perf_counter()
        self.hooks: list[MonitorHook] = []
        self.probe: Any = None
        self.timeline: Any = None
        self.undo = ExitStack()
        self.training = self._running = False
        runner._mmext_run = self
        self.undo.callback(delattr, runner, '_mmext_run')
        for loop in (runner._train_loop, runner._val_loop, runner._test_loop):
            if isinstance(loop, BaseLoop):
                self.wrap(loop, 'run', partial(self._around_loop, loop))
        _check_visible_devices(runner)
        self.probe = device.find_probe()

    def wrap(self, owner: Any, name: str, around: Callable) -> None:
        """Until the run ends, ``owner.name(...)`` is ``around(original, ...)``."""
        original = getattr(owner, name)
        if name in vars(owner):
            self.undo.callback(setattr, owner, name, original)
        else:
            self.undo.callback(delattr, owner, name)

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    def _around_loop(self, loop: BaseLoop, run_loop: Callable) -> Any:
        if self._running:  # Validation within training.
            return run_loop()
        self._running, crashed = True, True
        self.training = loop is self.runner._train_loop
        try:
            for hook in self.hooks:
                hook.active = True
                hook.attempt(hook.open, self)
            result = run_loop()
            crashed = False
            return result
        finally:
            for hook in self.hooks:
                hook.attempt(hook.end, crashed)
                hook.active = False
            self.undo.close()


def _check_visible_devices(runner: Any) -> None:
    wanted = runner.cfg.get('visible_devices')
    if wanted is not None and not devices_in_effect(wanted):
        runner.logger.warning(
            f'visible_devices={wanted} has NOT been applied: this launcher does not read it before '
            'CUDA starts. Launch with `mmext train` or `mmext test`, or remove it from the config '
            'and set CUDA_VISIBLE_DEVICES in the shell.'
        )


class MonitorHook(Hook):
    """A fault in a subclass's callback is logged, and turns that hook off for the run."""

    channel: str
    active = False

    def __init_subclass__(cls) -> None:
        for name, method in list(vars(cls).items()):
            if name.lstrip('_').startswith(('before_', 'after_')):
                setattr(cls, name, _guarded(method))

    def before_run(self, runner: Any) -> None:
        self.runner, self.active = runner, True
        self.attempt(self._join)
        self.active = False

    def _join(self) -> None:
        run = getattr(self.runner, '_mmext_run', None) or Run(self.runner)
        if self not in run.hooks:
            run.hooks.append(self)

    def open(self, run: Run) -> None:
        self.run = run
        self.journal = Journal(self.runner, self.channel)
        self.begin()

    def begin(self) -> None:
        """The run's loop is about to start."""

    def end(self, crashed: bool) -> None:
        """The run's loop has returned or raised."""

    def attempt(self, action: Callable, *args: Any, **kwargs: Any) -> None:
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
    def guarded(self: MonitorHook, *args: Any, **kwargs: Any) -> None:
        self.attempt(method, self, *args, **kwargs)

    return guarded
