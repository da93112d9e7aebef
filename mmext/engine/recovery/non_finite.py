"""Leaves a batch out on all ranks if its loss or gradient is not finite on any."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean

import torch
from mmengine.model import BaseModel
from mmengine.optim import AmpOptimWrapper, ApexOptimWrapper, OptimWrapper
from mmengine.runner import Runner

from mmext.compat.patches import Patches
from mmext.compat.reducer import (
    averages_gradients,
    before_averaging,
    check_all_averaged,
    will_average,
)
from mmext.compat.runners import is_accumulating, optim_wrappers, untraced
from mmext.compat.torch_internals import flat_copy, norms
from mmext.core.errors import CannotRepeat, DeliberateError, error_line
from mmext.core.protocols import DataBatch
from mmext.monitor.findings.bad_steps import CheckedNumbers, explain_non_finite
from mmext.monitor.probes.batch import describe_batch
from mmext.monitor.records.recorder import Recorder

from .backups import BufferBackup, PendingGradients, average_gradients
from .defusing import WithoutNaN
from .policy import Diverged
from .step_sync import StepSync, SyncRequest, SyncResult

_CHECKED = 3  # The number of fields in CheckedNumbers.
# GradScaler halves its scale with each skip. After this many in a row, the scale is not the cause.
_SCALER_SKIPS = 30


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
        self.weight = wrapper.scale_loss(1.0)  # Of this batch in its update.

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
            # The scale grows until an element overflows, long after its square has.
            largest = torch.stack(norms(gradients, math.inf)).max().float()
            if not isinstance(self._wrapper, AmpOptimWrapper):
                return largest * 0  # Apex does not tell its scale.
            return largest / self._wrapper.loss_scaler.scale(torch.ones_like(largest))
        return torch.stack(norms(gradients, 2)).sum()

    def result(self) -> tuple[SyncResult, CheckedNumbers, dict[str, torch.Tensor]]:
        """The verdict of all ranks, and this rank's numbers and terms on the host."""
        agreed, numbers = self._sync.finish(self._request or self.measure())
        terms = dict(zip(self._terms, numbers.unbind()[_CHECKED:], strict=True))
        return agreed, CheckedNumbers(*numbers.tolist()[:_CHECKED]), terms


def parameters_of(*wrappers: OptimWrapper) -> list[torch.Tensor]:
    return [
        p for each in wrappers for group in each.optimizer.param_groups for p in group['params']
    ]


def gradients_of(wrapper: OptimWrapper) -> list[torch.Tensor]:
    return [gradient for p in parameters_of(wrapper) if (gradient := p.grad) is not None]


def scales_loss(wrapper: OptimWrapper) -> bool:
    if isinstance(wrapper, AmpOptimWrapper):
        return wrapper.loss_scaler.is_enabled()
    return isinstance(wrapper, ApexOptimWrapper)


class NonFiniteGuard:
    """Judges a batch after its backward pass, and before any update.

    Args:
        blames_weights: Asked after too many bad batches in a row. If so, training has diverged.
        dangerous: Steps in which an error that a NaN may have caused has ended an earlier run.
    """

    def __init__(
        self,
        runner: Runner,
        patches: Patches,
        sync: StepSync,
        recorder: Recorder,
        backup: BufferBackup,
        blames_weights: Callable[[], bool],
        dangerous: Iterable[int],
    ) -> None:
        self._runner, self._sync, self._recorder = runner, sync, recorder
        self._backup, self._blames_weights = backup, blames_weights
        self._dangerous = set(dangerous)
        self.skips = runner.resilience.on_non_finite == 'skip'
        self._wrappers = optim_wrappers(runner.optim_wrapper)
        self._terms: dict = {}  # The model's log_vars.
        self._batch: DataBatch = None
        self._began: float | None = None  # None between steps.
        self._defuser: WithoutNaN | None = None
        self._error: Exception | None = None  # That the model has raised on this batch.
        self._is_left_out = self._has_rest = self.is_bad_batch = self.has_loss = False
        self.is_skipping = False  # No batch of the step was good, so it is not averaged or logged.
        self._numbers: list[tuple[float, float]] = []  # Each good batch's loss and gradient.
        self._skips = self._scaler_skips = self._last_skip = 0
        self._keep_gradients([])
        # Patch the class: a patch on the object would be copied or pickled with the model.
        patches.wrap(BaseModel, 'parse_losses', untraced(runner, self._note_terms))

    @contextmanager
    def watching(self, is_left_out: bool) -> Iterator[None]:
        """Around a step and its hooks. ``is_left_out`` if it has once led to a divergence."""
        self._began, self._is_left_out, self._numbers = time.perf_counter(), is_left_out, []
        try:
            yield
        finally:
            self._began, self._batch, self._terms = None, None, {}
            self.is_skipping = self.is_bad_batch = False

    @property
    def measured(self) -> tuple[float, float] | None:
        """The latest step's loss and the size of its gradient, as means over the ranks."""
        if not self._numbers:
            return None
        return fmean(loss for loss, _ in self._numbers), max(size for _, size in self._numbers)

    def begin_batch(self, batch: DataBatch, follows_another: bool) -> None:
        self._batch = batch
        self._has_rest = self.is_bad_batch = self.has_loss = False
        # Several optimizers, or a wrapper other than DDP, average in ways of their own.
        is_plain = self._runner.world_size == 1 or averages_gradients(self._runner.model)
        has_earlier = follows_another or is_accumulating(self._wrappers[0])
        self._keep_gradients([])  # Frees the last copy, so that there are never two.
        if has_earlier and is_plain and len(self._wrappers) == 1:
            self._keep_gradients(parameters_of(*self._wrappers))

    def end_batches(self) -> None:
        self.is_skipping = self.is_bad_batch and not self._numbers
        self._keep_gradients([])

    def _keep_gradients(self, parameters: list[torch.Tensor]) -> None:
        pending, self._has_kept = PendingGradients(parameters), bool(parameters)
        self.restore_gradients = lambda: pending.restore(parameters_of(*self._wrappers))

    def may_update(self) -> bool:
        self._keep_gradients([])
        return self._has_rest or not self.is_bad_batch

    @property
    def is_dangerous(self) -> bool:
        return self._runner.iter + 1 in self._dangerous

    @contextmanager
    def defusing(self, error: Exception | None) -> Iterator[None]:
        """Around the model's step, which has raised ``error``, or has ended an earlier run."""
        self._error = error
        try:
            with WithoutNaN(tames_layers=True) as self._defuser:
                yield
            # On a GPU, each step of weights that have run away would otherwise cost a restart.
            if error is None and self._defuser.replacements and self._blames_weights():
                self._dangerous.add(self._runner.iter + 2)
        finally:
            self._defuser = self._error = None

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
        model, checked = self._runner.model, loss
        if defuser := self._defuser:
            defuser.is_on = False
            if self._error and not defuser.replacements:
                raise CannotRepeat('the error has not come of a NaN')
            if defuser.replacements:  # The loss and its terms are made up.
                checked = loss * math.nan
                self._terms.update(dict.fromkeys(self._terms, checked.detach().sum()))
        self.has_loss = True
        check = StepCheck(wrapper, checked, self._backup, self._terms, self._sync)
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
        if self._is_left_out:
            self.is_bad_batch = True
        elif self._is_bad(wrapper, agreed) and not self.is_bad_batch:
            # Each rank speaks of its own batch. SyncBN spreads one rank's bad loss to all gradients.
            if not all(map(math.isfinite, own if agreed.finite[0] else own[:1])):
                self._report(own)
            self.is_bad_batch = True
            self._count_skip()
        if self.is_bad_batch:
            self._undo(wrapper)
        else:  # A gradient that has overflowed is left to the scaler, but the loss tells something.
            loss, size = (total / self._runner.world_size for total in agreed.sums[:2])
            self._numbers.append((loss / check.weight, size if agreed.finite[1] else 0))
        if self._has_rest or (
            wrapper.should_update() and not self.is_bad_batch and all(agreed.finite)
        ):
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
        error = None
        if self._defuser and self._defuser.replacements:
            error = error_line(self._error) if self._error else 'an error that ended an earlier run'
        words = explain_non_finite(rank, step, own, terms, files, self.skips, error)
        seconds = time.perf_counter() - (self._began or 0)
        self._recorder.alarm(*words, files=files, seconds=seconds, step=step)

    def _undo(self, wrapper: OptimWrapper) -> None:
        """If the batch was to end an accumulation, the earlier ones make the update by themselves."""
        self._backup.restore()
        self.restore_gradients()
        if wrapper.should_update() and len(self._wrappers) == 1:
            if averages_gradients(model := self._runner.model) and self._has_kept:
                average_gradients(parameters_of(wrapper), model.process_group)
            self._has_rest = self._has_kept and any(g.any() for g in gradients_of(wrapper))

    def _count_skip(self) -> None:
        step = self._runner.iter + 1
        self._skips, self._last_skip = self._skips + (step != self._last_skip), step
        if not self.skips:
            self._backup.restore()
            raise DeliberateError(
                f"Step {step} is not finite, and resilience.on_non_finite='raise'. The finding "
                'non_finite names the rank, the loss term and the files.'
            )
        if (skips := self._skips) < self._runner.resilience.max_skipped_steps:
            return
        self._backup.restore()
        self._skips = self._scaler_skips = 0
        streak = f'{skips} steps in a row, up to step {step}, were not finite'
        if self._blames_weights():
            raise Diverged(streak)
        raise DeliberateError(
            f'{streak}, which is resilience.max_skipped_steps. None has changed the weights. Lower '
            'the learning rate or set clip_grad, or repair the files that the findings name, and go '
            'on with --resume.'
        )


def _is_number(term: object) -> bool:
    return isinstance(term, int | float) or (isinstance(term, torch.Tensor) and term.numel() == 1)
