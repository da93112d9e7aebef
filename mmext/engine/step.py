"""A training step under ResilientRunner, with all that guards it. Start at ``run_iter``."""

from collections.abc import Callable
from functools import partial

import torch
from mmengine.optim import OptimWrapper
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from mmext.compat.classes import overrides
from mmext.compat.datasets import leaves
from mmext.compat.hidden_state import count_before_saving, stateful_transforms
from mmext.compat.patches import Patches, around_model_step
from mmext.compat.runners import built_loops, optim_wrappers, untraced
from mmext.compat.stock_runner import NeedsNoPatches
from mmext.monitor.records.recorder import Recorder

from .checkpoint.rank_state import restore_own_state
from .checkpoint.saver import Saver
from .ddp import average_in_rank_order
from .eval_loops import GuardedEvalLoop
from .loops import ResumableLoop
from .oom.retry import Outputs, build_retry_parts
from .oom.training_retry import TrainingRetry, why_no_retry
from .optim import GuardedOptimWrapper
from .recovery.bad_samples import BadSamples
from .recovery.buffers import BufferBackup
from .recovery.non_finite import NonFiniteGuard
from .recovery.step_sync import StepSync
from .recovery.stopping import Stopper
from .resume.restore import LoadedState
from .resume.tracker import Tracker


class GuardedTrainLoop(ResumableLoop, NeedsNoPatches):
    """Adds the guards to a loop of loops.py, or to a user's subclass of one."""

    step_guards: 'StepGuards | None' = None  # While it trains.

    def run_iter(self, *args: object, **kwargs: object) -> None:
        """One step. An error that leaves this method ends the run."""
        runner, guards = self.runner, self.step_guards
        if guards is None:
            return super().run_iter(*args, **kwargs)
        self._seed_generators('step', self.iter, runner.rank)
        guards.sync.latest = None  # Drop the last step's agreement.
        # The monitor explains an out-of-memory error that the retry has given up on.
        with runner.monitor.step('train'), guards.non_finite.watching(self.tracker.batch):
            if kwargs or overrides(self, 'run_iter', EpochBasedTrainLoop, IterBasedTrainLoop):
                # A user's own step calls the model by itself.
                with around_model_step(runner.model, 'train_step', guards.train_step):
                    super().run_iter(*args, **kwargs)
            else:
                index, batch = args if len(args) == 2 else (self.iter, *args)
                step = dict(batch_idx=index, data_batch=batch)
                runner.call_hook('before_train_iter', **step)
                outputs = guards.train_step(
                    runner.model.train_step, batch, optim_wrapper=runner.optim_wrapper
                )
                # ProgressHook comes first, and moves the position on before a hook can save it.
                runner.call_hook('after_train_iter', **step, outputs=outputs)
                self._iter += 1
        return guards.stopper.save_or_stop_if_due()

    @property
    def is_skipping(self) -> bool:
        return self.step_guards is not None and self.step_guards.non_finite.is_skipping

    def run(self) -> torch.nn.Module:
        with self.runner.monitor.loop('train'):
            return super().run()

    def _begin_training(self, loaded: LoadedState) -> None:
        runner, guards = self.runner, StepGuards(self.runner, self.tracker, loaded, self._patches)
        self._patches.set(self, 'step_guards', guards)
        self._patches.enter_context(self.dataloader.guarding(shields_workers=True))
        if isinstance(val_loop := built_loops(runner).get('val'), GuardedEvalLoop):
            self._patches.enter_context(val_loop.guarding(guards.retry_parts, is_in_training=True))
        count_before_saving(runner)
        super()._begin_training(loaded)
        if loaded.ranks:
            restore_own_state(runner, loaded.ranks)
        if self.tracker.seed_steps:
            average_in_rank_order(runner.model)
            if names := stateful_transforms(self.dataloader.dataset):
                runner.logger.info(
                    f'{", ".join(names)} in the pipeline keep state that no checkpoint holds: '
                    'a resumed run will see the same images, but augmented in other ways.'
                )
        guards.stopper.stop_if_asked()
        runner.checkpoints.claim()

    def _run_validation(self) -> None:
        if self.step_guards and isinstance(loop := self.runner.val_loop, GuardedEvalLoop):
            loop.run_stoppably(self.step_guards.stopper)
        else:
            super()._run_validation()


class StepGuards:
    """The guards of one training run against faults. They last until ``patches`` is closed.

    Within the model's ``train_step``, the optimizer's wrapper calls ``backward`` and ``update``.
    """

    def __init__(
        self, runner: Runner, tracker: Tracker, loaded: LoadedState, patches: Patches
    ) -> None:
        self._monitor = runner.monitor
        options, recorder = runner.resilience, Recorder(runner, 'guards')
        limit = options.bad_sample_limit(sum(map(len, leaves(runner.train_dataloader.dataset))))
        tracker.bad_samples = BadSamples(runner, recorder, limit, loaded.bad_samples)
        minutes = options.checkpoint_minutes
        saver = Saver(runner, minutes, lambda: tracker.progress.moment, tracker.source)
        self.sync = StepSync(runner, saver.is_due)
        self.stopper = Stopper(runner, self.sync, saver, recorder)
        buffers = BufferBackup(runner.model)
        most_skips = options.max_skipped_steps if options.on_non_finite == 'skip' else None
        self.non_finite = NonFiniteGuard(runner, patches, self.sync, recorder, buffers, most_skips)
        self.retry_parts, self.retry = None, None
        if options.on_oom == 'retry':
            self.retry_parts = build_retry_parts(runner, patches, recorder)
            if reason := why_no_retry(runner):
                runner.logger.info(
                    f'A training step that runs out of memory is not retried, since {reason}.'
                )
            else:
                forget = self.non_finite.forget_terms
                self.retry = TrainingRetry(runner, patches, *self.retry_parts, buffers, forget)
        for name in ('backward', 'update'):
            setattr(self, name, untraced(runner, getattr(self, name)))
        for wrapper in optim_wrappers(runner.optim_wrapper):
            patches.set(GuardedOptimWrapper.adopt(wrapper), 'guards', self)

    def train_step(self, step: Callable, *args: object, **kwargs: object) -> Outputs:
        """The model's step, and once more if it runs out of memory."""
        if self.retry:
            step = partial(self.retry.run, step)
        return step(*args, **kwargs)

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
        if not self.non_finite.is_skipping:
            run()
