"""A training step under ResilientRunner, and what follows when it fails. Start at ``run_iter``."""

from functools import partial

import torch
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop

from mmext.compat.classes import overrides
from mmext.compat.hidden_state import count_before_saving, stateful_transforms
from mmext.compat.patches import around_model_step
from mmext.compat.runners import built_loops
from mmext.compat.stock_runner import NeedsNoPatches
from mmext.core.errors import is_lost_contact

from .checkpoint.rank_state import restore_own_state
from .ddp import average_in_rank_order
from .eval_loops import GuardedEvalLoop
from .guards import StepGuards
from .loops import ResumableLoop
from .recovery.policy import Rung, is_lost_device, rung_for
from .resume.restore import LoadedState


class GuardedTrainLoop(ResumableLoop, NeedsNoPatches):
    """Adds the guards to a loop of loops.py, or to a user's subclass of one."""

    step_guards: StepGuards | None = None  # While it trains.

    def run_iter(self, *args: object, **kwargs: object) -> None:
        """One step. An error that leaves this method goes to ``_train_to_the_end``."""
        runner, guards = self.runner, self.step_guards
        if guards is None:
            return super().run_iter(*args, **kwargs)
        self._seed_generators('step', self.iter, self.tracker.ranks[0])
        # The monitor explains an out-of-memory error that the retry has given up on.
        with runner.monitor.step('train'), guards.step():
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
        guards.rollback.after_step()
        guards.stopper.save_or_stop_if_due()
        return guards.come_to_rest()

    def _train_to_the_end(self) -> None:
        """The rungs that cost more than a step: roll back, or save before the error ends the run."""
        if (guards := self.step_guards) is None:
            return super()._train_to_the_end()
        follows_error = guards.precedents.has_failed
        while True:
            try:
                if follows_error:
                    follows_error = False
                    guards.rollback.check_after_error()
                guards.come_to_rest()
                super()._train_to_the_end()
                guards.rescue.forbid()
                guards.rollback.finish(guards.batches)
                return guards.come_to_rest()
            except Exception as error:
                if rung_for(error) is not Rung.ROLL_BACK or not guards.rollback.is_possible:
                    raise
                cause = getattr(error, 'evidence', str(error))
            self._roll_back(guards, cause)

    def _before_failing(self, error: Exception) -> None:
        if self.step_guards and not is_lost_device(error):
            self.step_guards.rescue.save(is_own=not is_lost_contact(error))

    def _roll_back(self, guards: StepGuards, cause: str) -> None:
        guards.abandon_step()
        self.dataloader.end_workers()
        with self.runner.monitor.phase('checkpoint'), guards.rollback.going_back(cause):
            self.tracker.rebuild_sampler()
            if (loaded := self.tracker.start()).ranks:
                restore_own_state(self.runner, loaded.ranks)
            self.stop_training = False
            self.runner.job_log.go_back()

    def run(self) -> torch.nn.Module:
        with self.runner.monitor.loop('train'):
            return super().run()

    def _begin_training(self, loaded: LoadedState) -> None:
        runner, guards = self.runner, StepGuards(self.runner, self.tracker, loaded, self._patches)
        self._patches.set(self, 'step_guards', guards)
        self._patches.enter_context(self.dataloader.guarding(runner.storage, shields_workers=True))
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
        guards.rollback.begin(self.tracker.source)

    def _end_epoch(self) -> None:
        if guards := self.step_guards:
            guards.rescue.forbid()
        super()._end_epoch()
        if guards:
            guards.come_to_rest()

    def _run_validation(self) -> None:
        runner, guards = self.runner, self.step_guards
        if not (guards and isinstance(loop := runner.val_loop, GuardedEvalLoop)):
            return super()._run_validation()
        guards.rescue.forbid()  # EMA swaps the weights.
        guards.validation.run(partial(loop.run_within_training, guards.validation))
        if signal := guards.validation.signal:
            guards.stopper.stop(signal, f'in the validation after step {runner.iter}')
        return guards.come_to_rest()
