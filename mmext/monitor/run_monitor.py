"""One run of a Runner, as mmext's hooks share it."""

import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from mmengine.runner import Runner

from mmext.compat.patches import Patches
from mmext.compat.runners import Mode, built_loops
from mmext.core.errors import JobStopped
from mmext.dist.devices import devices_in_effect

from .probes import device
from .probes.timeline import Timeline
from .run_status import RunStatus


class Watcher(Protocol):
    def run_started(self, run: 'RunMonitor') -> None: ...

    def run_ended(self, crashed: bool) -> None: ...


class RunMonitor:
    """One ``runner.train()``, ``val()`` or ``test()``.

    MMEngine calls no hook when these raise, so this wraps the loops to tell its ``watchers``.
    """

    status: RunStatus

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.watchers: list[Watcher] = []
        self.patches = Patches()  # Undone when the run ends.
        self.probe: device.CudaProbe | None = None
        self.training = self._running = False
        self._started = time.perf_counter()
        self._timeline: Timeline | None = None
        self.patches.set(runner, 'mmext_run', self)
        for mode, loop in built_loops(runner).items():
            self.patches.wrap(loop, 'run', partial(self._around_loop, mode))
        _check_visible_devices(runner)
        self.probe = device.find_probe()

    @classmethod
    def of(cls, runner: Runner) -> 'RunMonitor':
        """The run that ``runner`` is starting."""
        return vars(runner).get('mmext_run') or cls(runner)

    def timeline(self) -> Timeline:
        """The run's one timeline. It costs time in each step, so it starts only when asked for."""
        if self._timeline is None:
            self._timeline = Timeline(
                self.runner, self.patches, self.probe, self.training, self._started
            )
        return self._timeline

    def _around_loop(self, mode: Mode, run_loop: Callable[[], object]) -> object:
        if self._running:  # Validation within training.
            return run_loop()
        self._running, self.training, crashed = True, mode == 'train', True
        # The status is outermost, so that it passes on the findings that hooks make as they end.
        with RunStatus.kept(self.runner, mode) as self.status, self.patches:
            try:
                self.status.loop_begins()
                for watcher in self.watchers:
                    watcher.run_started(self)
                result = run_loop()
                crashed = False
                return result
            except JobStopped:
                crashed = False
                raise
            finally:
                for watcher in self.watchers:
                    watcher.run_ended(crashed)


def _check_visible_devices(runner: Runner) -> None:
    wanted = runner.cfg.get('visible_devices')
    if wanted is not None and not devices_in_effect(wanted):
        runner.logger.warning(
            f'visible_devices={wanted} has NOT been applied: this launcher does not read it before '
            'CUDA starts. Launch with `mmext train` or `mmext test`, or remove it from the config '
            'and set CUDA_VISIBLE_DEVICES in the shell.'
        )
