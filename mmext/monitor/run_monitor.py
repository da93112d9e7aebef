"""Follows a runner through a run, for mmext's hooks and for the run's records."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from mmengine.runner import Runner

from mmext.compat.patches import Patches
from mmext.compat.runners import Mode
from mmext.compat.stock_runner import report_to
from mmext.core.errors import JobStopped
from mmext.core.storage import StorageRetry
from mmext.dist.devices import devices_in_effect

from .probes import device
from .probes.timeline import Timeline
from .run_status import RunStatus


class Watcher(Protocol):
    def run_started(self, run: 'RunMonitor') -> None: ...

    def step_ended(self, mode: Mode, error: Exception | None) -> None: ...

    def run_ended(self, crashed: bool) -> None: ...


class RunMonitor:
    """A run is one ``runner.train()``, ``val()`` or ``test()``.

    ``ResilientRunner`` and its loops enter the contexts below. The stock Runner is patched to do so.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.status: RunStatus | None = None
        self.patches = Patches()  # Undone when the run's loop ends.
        self.probe: device.CudaProbe | None = None
        self.training = self._is_in_loop = False
        self.storage = StorageRetry()  # ResilientRunner gives it a timeout.
        self.before_abort: Callable[[], None] = lambda: None  # Called from the watchdog's thread.
        self.saving_seconds = 0.0
        self._watchers: list[Watcher] = []
        self._started: float | None = None
        self._timeline: Timeline | None = None

    @classmethod
    def of(cls, runner: Runner) -> 'RunMonitor':
        if 'mmext_monitor' not in vars(runner):
            runner.mmext_monitor = cls(runner)
        return runner.mmext_monitor

    def add_watcher(self, watcher: Watcher) -> None:
        """For the run that is starting."""
        if not self._watchers:
            self._started = self._started or time.perf_counter()
            report_to(self, self.runner, self.patches)
            _check_visible_devices(self.runner)
            self.probe = device.find_probe()
        if watcher not in self._watchers:
            self._watchers.append(watcher)

    def timeline(self) -> Timeline:
        """The run's one timeline. It costs time in each step, so it starts only when asked for."""
        if self._timeline is None:
            started = self._started or time.perf_counter()
            self._timeline = Timeline(self.runner, self.patches, self.probe, self.training, started)
        return self._timeline

    @contextmanager
    def recording(self, mode: Mode, resumes: bool = False) -> Iterator[RunStatus]:
        """Record how the run in this block begins and ends, unless an enclosing block does."""
        if self.status:
            yield self.status
            return
        self.status = RunStatus(self.runner)
        try:
            with self.status.keeping(mode, resumes):
                yield self.status
        finally:
            self.status = None
            self._forget_run()

    @contextmanager
    def loop(self, mode: Mode) -> Iterator[None]:
        if self._is_in_loop or not (self._watchers or self.status):  # Validation within training.
            yield
            return
        self._is_in_loop, self.training, crashed = True, mode == 'train', True
        # The status is outermost, so that it passes on the findings that hooks make as they end.
        with self.recording(mode) as status, ExitStack() as stack:
            stack.callback(self._forget_run)
            try:
                status.note('loop')
                for watcher in self._watchers:
                    watcher.run_started(self)
                yield
                crashed = False
            except JobStopped:
                crashed = False
                raise
            finally:
                for watcher in self._watchers:
                    watcher.run_ended(crashed)

    def _forget_run(self) -> None:
        self._watchers, self._timeline, self._started, self._is_in_loop = [], None, None, False
        self.patches.close()

    @contextmanager
    def step(self, mode: Mode) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for watcher in self._watchers:
                watcher.step_ended(mode, error)
            raise
        for watcher in self._watchers:
            watcher.step_ended(mode, None)

    @contextmanager
    def hooks(self, event: str) -> Iterator[None]:
        if event == 'before_run':
            self._started = self._started or time.perf_counter()
        if timeline := self._timeline:
            timeline.hooks_begin(event)
        if self.status:  # LoggerHook closes the visualizer after the run.
            self.status.publish_findings(at_once=event == 'after_run')
        yield
        if timeline:
            timeline.hooks_end(event)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        with ExitStack() as stack:
            if timeline := self._timeline:
                stack.callback(timeline.enter, timeline.phase)
                timeline.enter(name)
            began = time.perf_counter()
            yield
            self.saving_seconds += (time.perf_counter() - began) * (name == 'checkpoint')

    @contextmanager
    def backward(self) -> Iterator[None]:
        is_complete, began = False, time.perf_counter()
        try:
            yield
            is_complete = True
        finally:
            if self._timeline:
                self._timeline.backward_ended(is_complete, time.perf_counter() - began)


def _check_visible_devices(runner: Runner) -> None:
    wanted = runner.cfg.get('visible_devices')
    if wanted is not None and not devices_in_effect(wanted):
        runner.logger.warning(
            f'visible_devices={wanted} has NOT been applied: this launcher does not read it before '
            'CUDA starts. Launch with `mmext train` or `mmext test`, or remove it from the config '
            'and set CUDA_VISIBLE_DEVICES in the shell.'
        )
