"""Stops all ranks at the same point, with a checkpoint, once any of them has had a stop signal."""

import time
from collections.abc import Callable
from signal import Signals
from typing import NoReturn

from mmengine import dist
from mmengine.hooks import EMAHook
from mmengine.runner import Runner

from mmext.compat.patches import Patches
from mmext.compat.steps import Layer, Step, add_layer
from mmext.core.errors import JobStopped
from mmext.core.protocols import Evaluates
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
        if signal := self._sync.take().signal:
            self._stop(signal, 'during start-up')

    def around_step(self, step: Step) -> object:
        self._sync.latest = None
        result = step()
        # The backward pass has taken the sync, unless the model makes none through its wrapper.
        agreed = self._sync.latest or self._sync.take()
        if agreed.signal:
            self._stop(agreed.signal, f'after step {self._runner.iter}')
        if agreed.save:
            self._saver.save()
        return result

    def validate(self) -> None:
        """Ranks may have different numbers of batches, so they sync only where they leave them."""
        loop = self._runner.val_loop
        try:
            with Patches() as patches:
                if isinstance(loop, Evaluates):
                    add_layer(patches, loop, Layer.STOP, self._around_val_step)
                    patches.wrap(loop.evaluator, 'evaluate', self._around_metrics)
                loop.run()
        except _ValidationLeft as left:
            signal = left.signal
        else:
            return
        for hook in self._runner.hooks:
            if isinstance(hook, EMAHook):  # It has swapped the weights for their averages.
                hook.after_val_epoch(self._runner)
        self._stop(signal, f'in the validation after step {self._runner.iter}')

    def _around_val_step(self, step: Step) -> object:
        asked, store = stop_request.signal, self._recorder.store
        if store.add(f'{self._recorder.prefix}/stop', asked) if store else asked:
            self._leave_validation_if_asked()
        return step()

    def _around_metrics(self, evaluate: Callable, *args: object, **kwargs: object) -> object:
        self._leave_validation_if_asked()
        return evaluate(*args, **kwargs)

    def _leave_validation_if_asked(self) -> None:
        if signal := self._sync.take().signal:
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
