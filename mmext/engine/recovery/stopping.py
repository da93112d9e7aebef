"""Stops all ranks at the same point, with a checkpoint, once any of them has had a stop signal."""

import time
from signal import Signals
from typing import NoReturn

from mmengine import dist
from mmengine.runner import Runner

from mmext.core.errors import JobStopped
from mmext.dist.signals import stop_request
from mmext.engine.checkpoint.saver import Saver
from mmext.monitor.findings.finding import Finding
from mmext.monitor.records.recorder import Recorder

from .step_sync import StepSync


class Stopper:
    def __init__(self, runner: Runner, sync: StepSync, saver: Saver, recorder: Recorder) -> None:
        self._runner, self._sync, self._saver, self._recorder = runner, sync, saver, recorder

    def stop_if_asked(self) -> None:
        """Call this on every rank."""
        if signal := self._sync.ask().signal:
            self.stop(signal, 'during start-up')

    def save_or_stop_if_due(self) -> None:
        """Uses the ranks' agreement from the backward pass, or asks them now if there was none."""
        agreed = self._sync.latest or self._sync.ask()
        if agreed.signal:
            self.stop(agreed.signal, f'after step {self._runner.iter}')
        if agreed.save:
            self._saver.save()

    def stop(self, signal: int, when: str) -> NoReturn:
        since = stop_request.time if stop_request.signal else time.monotonic()
        stop_request.tell_launcher(signal)  # Now, so that a kill within the save brings no restart.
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
