"""Lets all ranks leave a validation together: when it fails on one, or when the job is to stop."""

import traceback
from collections.abc import Callable
from textwrap import indent

from mmengine.hooks import CheckpointHook, EarlyStoppingHook, LoggerHook, ParamSchedulerHook
from mmengine.runner import Runner

from mmext.compat.runners import metrics_of
from mmext.core.errors import error_line, is_lost_contact
from mmext.dist.signals import stop_request
from mmext.monitor.findings.finding import Finding
from mmext.monitor.records.recorder import Recorder

from .policy import Rung, is_lost_device, rung_for
from .step_sync import StepSync

PATIENCE = 60.0  # Seconds, in which the other ranks finish their batch.
_FAILED = 2**32  # In a counter, to which a stop adds less.
_NEED_A_SCORE = CheckpointHook, EarlyStoppingHook, LoggerHook, ParamSchedulerHook


class _Left(BaseException):
    """Not an Exception, so that nothing between here and the validation loop handles it."""


class ValidationGuard:
    """Ranks may have different numbers of batches, so they meet only around the metrics.

    Args:
        fatal_step: The validation after this step has ended the run before this one.
    """

    def __init__(
        self, runner: Runner, sync: StepSync, recorder: Recorder, fatal_step: int | None
    ) -> None:
        self._runner, self._sync, self._recorder = runner, sync, recorder
        self._fatal_step, self._validations = fatal_step, 0
        self.signal = 0  # The one for which the last validation was left.

    def run(self, validate: Callable[[], dict]) -> None:
        runner = self._runner
        self._validations += 1
        self._store = self._recorder.store.under(f'validation/{self._validations}')
        self._batches = self._meetings = self.signal = 0
        self._error: Exception | None = None
        self._has_failed = runner.iter == self._fatal_step
        if self._has_failed:
            self._note_failure(None if runner.rank else 'it has ended the run before this one')
            return
        try:
            validate()
            runner.failed_validations.discard(runner.iter)
            return
        except _Left:
            pass
        except Exception as error:
            self._take_others_along(error)
        self._unwind()
        if self._has_failed:
            self._note_failure(self._error and ' '.join(error_line(self._error).split()))

    def before_batch(self) -> None:
        """The first rank to come to a batch decides for all, since a step may have collectives."""
        leaves = bool(stop_request.signal)
        if self._runner.world_size > 1:
            flags = self._store.add('flags', leaves)
            self._batches += 1
            wish = str(flags > 0)
            leaves = flags >= _FAILED or self._store.agree(str(self._batches), wish) == 'True'
        if leaves:
            self.meet()

    def compute_metrics(self, compute: Callable, *args: object, **kwargs: object) -> dict:
        """Only rank 0 gets here, while the others wait for its result."""
        try:
            return self._runner.storage.call(lambda: compute(*args, **kwargs), 'a metric')
        except Exception as error:
            if rung_for(error, may_leave_out=True) is not Rung.LEAVE_OUT:
                raise
            self._error = error
            return {}

    def meet(self, heeds_signal: bool = True) -> None:
        self._store.add(f'met/{self._meetings}')
        if self._agree() or (self.signal and heeds_signal):
            raise _Left
        self.signal = 0
        for batch in range(self._batches) if self._runner.rank == 0 else ():
            self._store.forget_agreement(str(batch + 1))

    def _agree(self) -> bool:
        agreed = self._sync.ask(is_well=self._error is None)
        self._meetings += 1
        self._has_failed, self.signal = not agreed.finite[0], agreed.signal
        return self._has_failed

    def _take_others_along(self, error: Exception) -> None:
        """Raises the error again if training cannot go on."""
        runner = self._runner
        if is_lost_contact(error) or not (runner.is_validating and self._can_meet):
            raise error
        if rung_for(error, may_leave_out=True) is Rung.LEAVE_OUT:
            self._error = error
            self._store.add('flags', _FAILED)
            if self._store.barrier(f'met/{self._meetings}', runner.world_size, PATIENCE):
                self._agree()
                return
        # The others wait for this rank in a collective of the step's own, or its GPU is lost.
        if self._error or is_lost_device(error):
            runner.monitor.status.note('fatal', of='validation')
        raise error

    @property
    def _can_meet(self) -> bool:
        return self._runner.world_size == 1 or hasattr(self._runner.val_loop, 'evaluator')

    def _unwind(self) -> None:
        """Hooks undo what they did for the validation. EMA's, for one, has swapped the weights."""
        runner, validated = self._runner, self._runner.train_loop.tracker.progress.validated
        runner.is_validating = False
        for metric in metrics_of(runner, 'val'):
            metric.results.clear()
        for hook in runner.hooks:
            try:
                if not isinstance(hook, _NEED_A_SCORE):
                    hook.after_val_epoch(runner, metrics={})
            except Exception as error:
                runner.logger.warning(f'{type(hook).__name__} has no score: {error_line(error)}')
        runner.train_loop.tracker.progress.validated = validated
        runner.call_hook('after_val')

    def _note_failure(self, cause: str | None) -> None:
        runner = self._runner
        runner.failed_validations.add(runner.iter)
        runner.monitor.status.note('validation_failed')
        if cause:
            message = (
                f'The validation after step {runner.iter} has failed, and gives no score: '
                f'{cause.rstrip(".")}. Training goes on. Once the cause is mended, `mmext test` '
                'scores a checkpoint.'
            )
            lines = traceback.format_exception(self._error, limit=-6) if self._error else ()
            finding = Finding('validation_failed', runner.rank, message)
            self._recorder.alarm(finding, indent(''.join(lines), '  '))
