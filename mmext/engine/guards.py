"""All that guards the steps of one training run, and how the model's step goes through it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from mmengine.hooks import EMAHook, Hook, ParamSchedulerHook, RuntimeInfoHook
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from mmext.compat.classes import loaded_classes
from mmext.compat.datasets import leaves
from mmext.compat.patches import Patches
from mmext.compat.runners import done_on_rank_0, hook_that_raised, optim_wrappers, untraced
from mmext.core.errors import is_lost_contact
from mmext.core.protocols import DataBatch
from mmext.core.random_state import seed_generators
from mmext.monitor.findings.bad_steps import explain_outage
from mmext.monitor.records.history import Precedents
from mmext.monitor.records.recorder import Recorder

from .checkpoint.saver import Saver
from .oom.retry import Outputs, build_retry_parts
from .oom.training_retry import TrainingRetry, why_no_retry
from .optim import GuardedOptimWrapper
from .recovery.backups import BufferBackup
from .recovery.bad_samples import BadSamples
from .recovery.defusing import holds_nan
from .recovery.non_finite import NonFiniteGuard
from .recovery.policy import Rung, is_lost_device, rung_for
from .recovery.rescue import Rescue
from .recovery.rollback import Rollback
from .recovery.step_sync import StepSync
from .recovery.stopping import Stopper
from .recovery.validation import ValidationGuard
from .resume.global_batch import split
from .resume.restore import LoadedState
from .resume.tracker import ProgressHook, Tracker

_TEACHER, _LOSS_CHECK = 'mmdet.engine.MeanTeacherHook', 'mmdet.engine.CheckInvalidLossHook'


class StepGuards:
    """They last until ``patches`` is closed.

    Within the model's ``train_step``, the optimizer's wrapper calls ``backward`` and ``update``.
    """

    def __init__(
        self, runner: Runner, tracker: Tracker, loaded: LoadedState, patches: Patches
    ) -> None:
        self._runner, self._tracker, self._monitor = runner, tracker, runner.monitor
        options, recorder = runner.resilience, Recorder(runner, 'guards')
        self._recorder = recorder
        self.precedents = done_on_rank_0(partial(Precedents.of, recorder.folder))
        runner.failed_validations = self.precedents.failed_validations
        limit = options.bad_sample_limit(sum(map(len, leaves(runner.train_dataloader.dataset))))
        tracker.bad_samples = BadSamples(runner, recorder, limit, loaded.bad_samples)
        minutes = options.checkpoint_minutes
        saver = Saver(runner, minutes, lambda: tracker.progress.moment, tracker.source)
        self.sync = StepSync(runner, saver.is_due)
        self.stopper = Stopper(runner, self.sync, saver, recorder)
        self.rollback = tracker.health = Rollback(runner, saver, recorder, loaded.health)
        self.rescue = patches.enter_context(Rescue(runner, saver, recorder.store))
        patches.set(runner.monitor, 'before_abort', self.rescue.save)
        self.validation = ValidationGuard(runner, self.sync, recorder, self.precedents.validation)
        self._buffers = BufferBackup(runner.model)
        self.non_finite = NonFiniteGuard(
            runner,
            patches,
            self.sync,
            recorder,
            self._buffers,
            self.rollback.blames_weights,
            self.precedents.steps,
        )
        self.retry_parts, self.retry = None, None
        if options.on_oom == 'retry' or options.on_non_finite == 'skip':
            parts = build_retry_parts(runner, patches, recorder)
            self.retry_parts = parts if options.on_oom == 'retry' else None
            if not (reason := why_no_retry(runner)):
                self.retry = TrainingRetry(runner, patches, *parts, self._buffers, self.non_finite)
            elif self.retry_parts:
                runner.logger.info(
                    f'A training step that runs out of memory is not retried, since {reason}.'
                )
        for name in ('backward', 'update'):
            setattr(self, name, untraced(runner, getattr(self, name)))
        self._wrappers = list(map(GuardedOptimWrapper.adopt, optim_wrappers(runner.optim_wrapper)))
        for wrapper in self._wrappers:
            patches.set(wrapper, 'guards', self)
            patches.set(wrapper, 'is_last_batch', True)
            patches.set(wrapper, 'batches', len(tracker.ranks))
        self.batches: list[DataBatch] = []  # Of the latest step.
        self._first_undos: list[Callable] = []
        self._counts: list[Callable] = []
        self._hook_error: Exception | None = None
        self._outage_ended = 0.0

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a step and its hooks."""
        self.rescue.allow()  # It raises if another rank has failed while this one waited for data.
        began = time.perf_counter() - self._monitor.saving_seconds
        self.sync.latest, self.batches = None, []
        with self.non_finite.watching(self.rollback.leaves_out(self._runner.iter + 1)):
            yield
        seconds = time.perf_counter() - self._monitor.saving_seconds - began
        seconds += self._tracker.loading_seconds - self._report_outages()
        loss = self.non_finite.measured and self.non_finite.measured[0]
        self._runner.job_log.curve.add_step(self._runner.iter, loss, seconds)

    def train_step(
        self, step: Callable, batch: DataBatch, *args: object, **kwargs: object
    ) -> Outputs:
        """The model's step, for each rank whose work this one does."""
        runner, tracker, results = self._runner, self._tracker, []
        self.batches = split(batch, tracker.sizes) or [batch, *tracker.batches[1:]]
        self.rollback.before_step(self.batches)
        self._counts = [wrapper.counts_now() for wrapper in self._wrappers]
        for rank, own in zip(tracker.ranks, self.batches, strict=True):
            if is_later := rank != tracker.ranks[0]:
                self._first_undos = self._first_undos or self._undos()
                if tracker.seed_steps:
                    seed_generators('step', runner.seed, runner.iter, rank)
            self._buffers.keep()
            self.non_finite.begin_batch(own, is_later)
            for wrapper in self._wrappers:
                wrapper.is_last_batch = rank == tracker.ranks[-1]
            self.rescue.allow(self._undo_step)
            outputs = self._train_on(step, own, *args, **kwargs)
            results.append((self.non_finite.is_bad_batch, outputs))
        self.rescue.forbid()
        self._first_undos = []
        self.non_finite.end_batches()
        if measured := self.non_finite.measured:
            self.rollback.add_step(*measured)
        if self.retry:
            self.retry.snapshot = None
        return _mean([outputs for is_bad, outputs in results if not is_bad] or [outputs])

    def _train_on(self, step: Callable, *args: object, **kwargs: object) -> Outputs:
        """Once more if it runs out of memory, or if a NaN makes it raise."""
        if self.retry:
            step = partial(self.retry.run, step)
        try:
            if not self.non_finite.is_dangerous:
                return step(*args, **kwargs)
            with self.non_finite.defusing(None):
                return step(*args, **kwargs)
        except Exception as error:
            is_unknown = rung_for(error) is Rung.RESTART and not is_lost_contact(error)
            is_in_forward = not self.non_finite.has_loss
            if (
                is_unknown
                and self.non_finite.skips
                and (is_lost_device(error) or (is_in_forward and holds_nan(error)))
            ):
                self._monitor.status.note('fatal', of='step')  # The next run will defuse it.
            raise

    def _undos(self) -> list[Callable]:
        snapshot = [self.retry.snapshot.restore] if self.retry and self.retry.snapshot else []
        return [*snapshot, self._buffers.restore, self.non_finite.restore_gradients]

    def _undo_step(self) -> None:
        for undo in (*(self._first_undos or self._undos()), *self._counts):
            undo()

    def backward(self, wrapper: OptimWrapper, loss: torch.Tensor, run: Callable[[], None]) -> None:
        check = self.non_finite.begin_check(wrapper, loss)
        if self.retry:
            self.retry.before_backward(loss)
        with self._monitor.backward():
            run()
        if self.retry:  # What follows is a collective, which the other ranks call only once.
            self.retry.end_repeatable_part()
        if check:
            self.non_finite.judge(wrapper, check)

    def update(self, run: Callable[[], None]) -> None:
        if self.retry:
            self.retry.end_repeatable_part()
        if self.non_finite.may_update():
            self.rescue.forbid()
            run()

    # After the model's step

    def call_hooks(self, stock: Callable[..., None], name: str, **kwargs: object) -> None:
        """``after_train_iter`` or ``after_train_epoch``.

        If one fails, the rest still run and its error waits, so that the step can be saved.
        """
        runner = self._runner
        try:
            if name == 'after_train_iter' and self.non_finite.is_skipping:
                return self._call_each(runner.hooks, name, kwargs)
            return stock(name, **kwargs)
        except Exception as error:
            hook, holding_state = (
                hook_that_raised(error),
                (EMAHook, ParamSchedulerHook, ProgressHook),
            )
            is_lost = is_lost_contact(error) or is_lost_device(error)
            if is_lost or rung_for(error) not in (Rung.RESTART, Rung.STOP):
                raise
            if hook is None or isinstance(hook, (*holding_state, *loaded_classes(_TEACHER))):
                raise
            self._hook_error = error
        return self._call_each(runner.hooks[runner.hooks.index(hook) + 1 :], name, kwargs)

    def _call_each(self, hooks: list[Hook], name: str, kwargs: dict) -> None:
        """After a step that was left out, without the hooks that would average it or stop at it."""
        is_skipping = self.non_finite.is_skipping
        muted = (EMAHook, *loaded_classes(_TEACHER, _LOSS_CHECK)) if is_skipping else ()
        for hook in hooks:
            # One NaN would spoil the log's running means.
            if is_skipping and isinstance(hook, RuntimeInfoHook):
                hook.after_train_iter(self._runner, **{**kwargs, 'outputs': None})
            elif not isinstance(hook, muted):
                getattr(hook, name)(self._runner, **kwargs)

    def abandon_step(self) -> None:
        """For a rollback, which may come between two batches of a step."""
        self.rescue.forbid()
        self._first_undos = []
        for go_back in self._counts:
            go_back()

    def come_to_rest(self) -> None:
        """The job is between two steps, and could be saved as it is."""
        self.rescue.allow()
        error, self._hook_error = self._hook_error, None
        if error:
            raise error

    def _report_outages(self) -> float:
        """Returns the seconds that they took. Several workers may have waited for the same one."""
        total = 0.0
        for outage in self._runner.storage.take_outages():
            seconds = max(0, outage.ended - max(outage.began, self._outage_ended))
            if outage.began > self._outage_ended:
                finding = explain_outage(self._runner.rank, outage)
                self._recorder.alarm(finding, seconds=seconds, began=outage.began)
            total, self._outage_ended = total + seconds, max(self._outage_ended, outage.ended)
        return total


def _mean(outputs: list[Outputs]) -> Outputs:
    """Of each term of the loss."""
    if len(outputs) == 1 or not all(isinstance(one, dict) for one in outputs):
        return outputs[-1]
    terms: dict[str, list] = {}
    for one in outputs:
        for name, value in dict(one).items():
            terms.setdefault(name, []).append(value)
    return {name: sum(values) / len(values) for name, values in terms.items()}
