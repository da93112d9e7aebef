"""Validation and test under ResilientRunner."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from mmengine.runner import BaseLoop, TestLoop, ValLoop, autocast
from torch.utils.data import DataLoader

from mmext.compat.classes import mix_in, overrides
from mmext.compat.patches import Patches, around_model_step
from mmext.compat.runners import Mode, metrics_of, without_losses
from mmext.compat.stock_runner import NeedsNoPatches
from mmext.core.protocols import Evaluates

from .dataloader import GuardedLoader
from .oom.retry import EvaluationRetry, RetryParts
from .recovery.validation import ValidationGuard


class GuardedEvalLoop(BaseLoop, NeedsNoPatches):
    """Adds the guards to the config's validation loop, and to its test loop."""

    guarded_mode: Mode = 'val'
    step_wrapper: Callable | None = None  # See WrapsModelStep.
    _oom_retry: EvaluationRetry | None = None
    _guard: ValidationGuard | None = None

    @staticmethod
    def adopt(loop: BaseLoop, mode: Mode) -> 'GuardedEvalLoop':
        guarded = mix_in(loop, GuardedEvalLoop)
        guarded.guarded_mode = mode
        return guarded

    def run_iter(self, *args: object, **kwargs: object) -> None:
        runner, mode = self.runner, self.guarded_mode
        if self._guard:
            self._guard.before_batch()
        with runner.monitor.step(mode):
            if kwargs or overrides(self, 'run_iter', ValLoop if mode == 'val' else TestLoop):
                # A user's own step calls the model by itself.
                with around_model_step(runner.model, f'{mode}_step', self._model_step):
                    return super().run_iter(*args, **kwargs)
            index, batch = args
            step = dict(batch_idx=index, data_batch=batch)
            with torch.no_grad():
                runner.call_hook(f'before_{mode}_iter', **step)
                with autocast(enabled=self.fp16):
                    outputs = self._model_step(getattr(runner.model, f'{mode}_step'), batch)
                outputs = without_losses(self, mode, outputs)
                self.evaluator.process(data_samples=outputs, data_batch=batch)
                return runner.call_hook(f'after_{mode}_iter', **step, outputs=outputs)

    def _model_step(self, step: Callable, *args: object, **kwargs: object) -> list:
        if self.step_wrapper:
            step = partial(self.step_wrapper, step)
        if self._oom_retry:
            step = partial(self._oom_retry.run, step)
        return step(*args, **kwargs)

    def run(self) -> dict:
        with Patches() as patches, self.runner.monitor.loop(self.guarded_mode):
            if isinstance(self, Evaluates):
                patches.set(mix_in(self.evaluator, _GuardedEvaluator), 'guarded_loop', self)
            return super().run()

    def run_within_training(self, guard: ValidationGuard) -> dict:
        with Patches() as patches:
            if isinstance(self, Evaluates):  # The ranks meet around evaluate().
                patches.set(self, '_guard', guard)
            for metric in metrics_of(self.runner, 'val'):
                patches.wrap(metric, 'compute_metrics', guard.compute_metrics)
            return self.run()

    @contextmanager
    def guarding(self, retry_parts: RetryParts | None, is_in_training: bool) -> Iterator[None]:
        """In this block a sample that fails is named, and with ``retry_parts`` a step is retried."""
        with Patches() as patches:
            if isinstance(self.dataloader, DataLoader):
                loader = mix_in(self.dataloader, GuardedLoader)
                patches.enter_context(loader.guarding(self.runner.storage, is_in_training))
            if retry_parts:
                retry = EvaluationRetry(self.runner, self.guarded_mode, *retry_parts)
                patches.set(self, '_oom_retry', retry)
            yield

    @contextmanager
    def computing_metrics(self) -> Iterator[None]:
        if self._guard:
            self._guard.meet()
        with self.runner.monitor.phase('metric'):
            yield
        if self._guard:  # A score that is complete is kept, and the stop follows it.
            self._guard.meet(heeds_signal=False)


class _GuardedEvaluator:
    guarded_loop: GuardedEvalLoop | None = None  # While that runs.

    def evaluate(self, *args: object, **kwargs: object) -> dict:
        with self.guarded_loop.computing_metrics() if self.guarded_loop else nullcontext():
            return super().evaluate(*args, **kwargs)  # type: ignore[misc]
