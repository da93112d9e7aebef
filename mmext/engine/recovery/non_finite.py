"""Skips a step on all ranks if its loss or gradient is not finite on any."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from mmengine.hooks import EMAHook, RuntimeInfoHook
from mmengine.model import BaseModel
from mmengine.optim import AmpOptimWrapper, ApexOptimWrapper, OptimWrapper
from mmengine.runner import Runner

from mmext.compat.classes import loaded_classes
from mmext.compat.patches import Patches
from mmext.compat.reducer import (
    averages_gradients,
    before_averaging,
    check_all_averaged,
    will_average,
)
from mmext.compat.runners import optim_wrappers, untraced
from mmext.compat.torch_internals import flat_copy, norms
from mmext.core.errors import DeliberateError
from mmext.core.protocols import DataBatch
from mmext.monitor.findings.bad_steps import CheckedNumbers, explain_non_finite
from mmext.monitor.probes.batch import describe_batch
from mmext.monitor.records.recorder import Recorder

from .buffers import BufferBackup
from .step_sync import StepSync, SyncRequest, SyncResult

_CHECKED = 3  # The number of fields in CheckedNumbers.
# GradScaler halves its scale with each skip. After this many in a row, the scale is not the cause.
_SCALER_SKIPS = 30
_OTHER_HOOKS_TO_MUTE = ('mmdet.engine.MeanTeacherHook', 'mmdet.engine.CheckInvalidLossHook')


class StepCheck:
    """The model's ``terms``, its log_vars, come to the host in the same copy as the ranks' verdict."""

    def __init__(
        self,
        wrapper: OptimWrapper,
        loss: torch.Tensor,
        backup: BufferBackup,
        terms: dict,
        sync: StepSync,
    ) -> None:
        self._wrapper, self._backup, self._sync = wrapper, backup, sync
        # Detached: the loss's hook holds this object, and the graph must not hold itself.
        self._loss = loss.detach()
        self._terms = {n: t.detach() for n, t in terms.items() if torch.is_tensor(t) and not t.ndim}
        self._scaled = scales_loss(wrapper)
        self._request: SyncRequest | None = None

    def measure(self, beside_ddp: bool = False) -> SyncRequest:
        """Call this once the gradients are complete, and if possible still this rank's own."""
        gradients, variances = gradients_of(self._wrapper), self._backup.variances()
        numbers = [
            self._loss.sum() if self._loss.ndim else self._loss,
            self._size(gradients),
            flat_copy(variances).sum(dtype=torch.float32)
            if variances
            else self._loss.new_zeros(()),
            *(term.to(self._loss.device, non_blocking=True) for term in self._terms.values()),
        ]
        self._request = self._sync.request(torch.stack(numbers), _CHECKED, beside_ddp)
        return self._request

    def _size(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        if not gradients:
            return self._loss.new_zeros(())
        if self._scaled:
            # The scale grows until an element overflows, long after its square has. Times 0, the
            # largest element is 0 or NaN, and no sum over the ranks can overflow.
            return torch.stack(norms(gradients, math.inf)).max() * 0
        return torch.stack(norms(gradients, 2)).sum()

    def result(self) -> tuple[SyncResult, CheckedNumbers, dict[str, torch.Tensor]]:
        """The verdict of all ranks, and this rank's numbers and terms on the host."""
        agreed, numbers = self._sync.finish(self._request or self.measure())
        terms = dict(zip(self._terms, numbers.unbind()[_CHECKED:], strict=True))
        return agreed, CheckedNumbers(*numbers.tolist()[:_CHECKED]), terms


def gradients_of(wrapper: OptimWrapper) -> list[torch.Tensor]:
    parameters = (p for group in wrapper.optimizer.param_groups for p in group['params'])
    return [gradient for p in parameters if (gradient := p.grad) is not None]


def scales_loss(wrapper: OptimWrapper) -> bool:
    if isinstance(wrapper, AmpOptimWrapper):
        return wrapper.loss_scaler.is_enabled()
    return isinstance(wrapper, ApexOptimWrapper)


class NonFiniteGuard:
    """Judges a step after its backward pass, and before its update.

    Args:
        most_skips: The job ends at this many skipped steps in a row. None ends it at the first.
    """

    def __init__(
        self,
        runner: Runner,
        patches: Patches,
        sync: StepSync,
        recorder: Recorder,
        backup: BufferBackup,
        most_skips: int | None,
    ) -> None:
        self._runner, self._sync, self._recorder = runner, sync, recorder
        self._backup, self._most_skips = backup, most_skips
        self._wrappers = optim_wrappers(runner.optim_wrapper)
        self._terms: dict = {}  # The model's log_vars.
        self._batch: DataBatch = None
        self._began: float | None = None  # None between steps.
        self.is_skipping = (
            False  # Until the step ends, nothing is then updated, averaged or logged.
        )
        self._skips = self._scaler_skips = 0
        # Patch the class: a patch on the object would be copied or pickled with the model.
        patches.wrap(BaseModel, 'parse_losses', untraced(runner, self._note_terms))

    @contextmanager
    def watching(self, batch: DataBatch) -> Iterator[None]:
        """Around a step and its hooks."""
        self._began, self._batch = time.perf_counter(), batch
        self._backup.keep_before_hooks()
        try:
            yield
        finally:
            self._began, self._batch, self._terms, self.is_skipping = None, None, {}, False

    def forget_terms(self) -> None:
        """They hold the graph of their forward pass."""
        self._terms = {}

    def _note_terms(
        self, parse: Callable, model: BaseModel, *args: object, **kwargs: object
    ) -> tuple:
        parsed = parse(model, *args, **kwargs)
        if self._began is not None:
            self._terms = parsed[1]
        return parsed

    def begin_check(self, wrapper: OptimWrapper, loss: torch.Tensor) -> StepCheck | None:
        """Before the backward pass. None outside a step."""
        if self._began is None:
            return None
        model = self._runner.model
        check = StepCheck(wrapper, loss, self._backup, self._terms, self._sync)
        if averages_gradients(model) and will_average(model) and loss.requires_grad:
            before_averaging(loss, partial(check.measure, beside_ddp=True))
        return check

    def judge(self, wrapper: OptimWrapper, check: StepCheck) -> None:
        """After the backward pass. All ranks come to the same verdict."""
        # Raise on unused parameters now, or the ranks would wait for one another for ever.
        if averages_gradients(self._runner.model):
            check_all_averaged(self._runner.model)
        agreed, own, terms = check.result()
        self._terms.update(terms)  # MMEngine's logging then has nothing to wait for.
        if self._is_bad(wrapper, agreed) and not self.is_skipping:
            # Each rank speaks of its own batch. SyncBN spreads one rank's bad loss to all gradients.
            if not all(map(math.isfinite, own if agreed.finite[0] else own[:1])):
                self._report(own)
            self.is_skipping, self._skips = True, self._skips + 1
        if self.is_skipping:
            self._undo()
        elif wrapper.should_update() and all(agreed.finite):
            self._skips = self._scaler_skips = 0

    def _is_bad(self, wrapper: OptimWrapper, agreed: SyncResult) -> bool:
        loss, gradient, variances = agreed.finite
        if loss and variances and not gradient and scales_loss(wrapper):
            self._scaler_skips += wrapper.should_update()
            return self._scaler_skips > _SCALER_SKIPS
        return not all(agreed.finite)

    def _report(self, own: CheckedNumbers) -> None:
        rank, step = self._runner.rank, self._runner.iter + 1
        terms = {name: float(term) for name, term in self._terms.items() if _is_number(term)}
        files = describe_batch(self._batch).files
        words = explain_non_finite(rank, step, own, terms, files, self._most_skips is not None)
        seconds = time.perf_counter() - (self._began or 0)
        self._recorder.alarm(*words, files=files, seconds=seconds, step=step)

    def _undo(self) -> None:
        self._backup.restore()
        # Zeros and not None, which DDP refuses for a parameter that an accumulation has used.
        for wrapper in self._wrappers:
            for gradient in gradients_of(wrapper):
                gradient.zero_()
        step = self._runner.iter + 1
        if self._most_skips is None:
            raise DeliberateError(
                f"Step {step} is not finite, and resilience.on_non_finite='raise'. The finding "
                'non_finite names the rank, the loss term and the files.'
            )
        if self._skips >= self._most_skips:
            raise DeliberateError(
                f'{self._skips} steps in a row, up to step {step}, were not finite, which is '
                'resilience.max_skipped_steps. None has changed the weights. Lower the learning '
                'rate or set clip_grad, or repair the files that the findings name, and go on from '
                'a checkpoint.'
            )


def _is_number(term: object) -> bool:
    return isinstance(term, int | float) or (isinstance(term, torch.Tensor) and term.numel() == 1)


def call_hooks_after_skipped_step(runner: Runner, **kwargs: object) -> None:
    """``after_train_iter``, without the hooks that would average the step or stop at it."""
    muted = (EMAHook, *loaded_classes(*_OTHER_HOOKS_TO_MUTE))
    for hook in runner.hooks:
        if isinstance(hook, RuntimeInfoHook):  # One NaN would spoil the log's running means.
            hook.after_train_iter(runner, **{**kwargs, 'outputs': None})
        elif not isinstance(hook, muted):
            hook.after_train_iter(runner, **kwargs)
