"""Stops all ranks at the same point, with a checkpoint, once any of them has had a stop signal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from signal import Signals
from typing import NoReturn

from mmengine import dist
from mmengine.hooks import EMAHook
from mmengine.runner import Runner

from mmext.core.errors import JobStopped
from mmext.dist.signals import stop_request
from mmext.engine.checkpoint.saver import Saver
from mmext.monitor.findings.finding import Finding
from mmext.monitor.records.recorder import Recorder

from .step_sync import StepSync


class _ValidationLeft(BaseException):
    """Not an Exception, so that nothing between here and the validation loop handles it."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


class Stopper:
    def __init__(self, runner: Runner, sync: StepSync, saver: Saver, recorder: Recorder) -> None:
        self._runner, self._sync, self._saver, self._recorder = runner, sync, saver, recorder

    def stop_if_asked(self) -> None:
        """Call this on every rank."""
        if signal := self._sync.ask().signal:
            self._stop(signal, 'during start-up')

    def save_or_stop_if_due(self) -> None:
        """Uses the ranks' agreement from the backward pass, or asks them now if there was none."""
        agreed = self._sync.latest or self._sync.ask()
        if agreed.signal:
            self._stop(agreed.signal, f'after step {self._runner.iter}')
        if agreed.save:
            self._saver.save()

    @contextmanager
    def validating(self) -> Iterator[None]:
        try:
            yield
        except _ValidationLeft as left:
            signal = left.signal
        else:
            return
        for hook in self._runner.hooks:
            if isinstance(hook, EMAHook):  # It has swapped the weights for their averages.
                hook.after_val_epoch(self._runner)
        self._stop(signal, f'in the validation after step {self._runner.iter}')

    def before_val_step(self) -> None:
        """Ranks may have different numbers of batches, so they synchronise only to leave the loop."""
        if self._recorder.store.add('stop', stop_request.signal):
            self.before_metrics()

    def before_metrics(self) -> None:
        if signal := self._sync.ask().signal:
            raise _ValidationLeft(signal)

    def _stop(self, signal: int, when: str) -> NoReturn:
        since = stop_request.time if stop_request.signal else time.monotonic()
        path = self._saver.save()
        self._saver.wait()
        if self._runner.rank == 0:
            then = (
                f'--resume goes on from {path}'
                if path
                else "The folder keeps its earlier run's checkpoints"
            )
            message = f'{Signals(signal).name} stopped the job {when}. {then}.'
            self._recorder.warn(Finding('stopped', 0, message), seconds=time.monotonic() - since)
        dist.barrier()  # A launcher ends all ranks once the first has gone.
        raise JobStopped(signal)
