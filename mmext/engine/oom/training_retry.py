"""Repeats a training step on one rank: in less memory for the same gradients, or past a NaN."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from functools import cache, cached_property, partial
from itertools import count
from typing import NoReturn, Protocol

import torch
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from mmext.compat.classes import mix_in
from mmext.compat.patches import Patches
from mmext.compat.reducer import averages_gradients
from mmext.compat.runners import compiles, optim_wrappers
from mmext.compat.torch_internals import drop_failed_backward_pass, versions
from mmext.core.errors import CannotRepeat, is_lost_contact
from mmext.core.protocols import DataBatch
from mmext.engine.ddp import ForwardRecord, RepeatableDDP
from mmext.engine.recovery.backups import BufferBackup
from mmext.engine.recovery.defusing import holds_nan
from mmext.engine.recovery.policy import Rung, rung_for
from mmext.engine.recovery.snapshot import Snapshot
from mmext.monitor.probes.oom_errors import is_out_of_memory

from .collective_record import CollectiveRecord
from .offload import saved_off_the_device
from .retry import Cure, ModelStep, Outputs, RecoveryReports, Retry

# A GPU may add in another order the second time, or choose a kernel that needs less memory.
_GPU_TOLERANCE = 1e-3


def why_no_retry(runner: Runner) -> str | None:
    """Such jobs call collectives that no record sees, or that are too large for one."""
    if compiles(runner):
        return 'the config has `compile`'
    if is_model_wrapper(runner.model) and not averages_gradients(runner.model):
        return f'the model is wrapped in {type(runner.model).__name__}'
    return None


class BadSteps(Protocol):
    skips: bool

    def forget_terms(self) -> None: ...

    def defusing(self, error: Exception) -> AbstractContextManager: ...


class _LossIsKnown(BaseException):
    """Ends an attempt that was made only for its loss. No model's own handler catches it."""


class TrainingRetry(Retry):
    """A step can be repeated from its start to the end of its backward pass."""

    def __init__(
        self,
        runner: Runner,
        patches: Patches,
        collectives: CollectiveRecord,
        recoveries: RecoveryReports,
        buffers: BufferBackup,
        bad_steps: BadSteps,
    ) -> None:
        super().__init__(runner, 'train', collectives, recoveries)
        model, wrappers = runner.model, optim_wrappers(runner.optim_wrapper)
        self._buffers, self._bad_steps = buffers, bad_steps
        self.snapshot: Snapshot | None = None  # From before the batch that is under way.
        trained = (
            p for w in wrappers for group in w.optimizer.param_groups for p in group['params']
        )
        self._gradients = GradientRecord(patches, (*model.parameters(), *trained))
        self._ddp = mix_in(model, RepeatableDDP) if averages_gradients(model) else None
        self._forward = ForwardRecord(collectives.excused, buffers.keep)
        if self._ddp:
            patches.set(self._ddp, 'forward_record', self._forward)
        self._twins = Patches()
        self._loss: torch.Tensor | None = None
        self._is_repeatable = self._wants_only_loss = False

    @cached_property
    def _backward_is_unrepeatable(self) -> bool:
        return bool(self._ddp and self._ddp.unrepeatable_feature())

    def _start(self, before: Snapshot) -> None:
        self.snapshot = before
        self._collectives.start()
        self._gradients.arrivals.clear()
        self._loss, self._is_repeatable = None, True
        self._forward.clear()

    def obstacle(self, error: Exception) -> str | None:
        model = self._runner.model
        if not self._is_repeatable:
            return 'it failed after the backward pass, when the activations are gone anyway'
        has_gradients = bool(self._gradients.arrivals)
        if (has_gradients or self._loss is not None) and not self._gradients.follows_all(model):
            return 'a parameter has been added or unfrozen since training began'
        in_ddp = (
            self._ddp.repeat_obstacle(self._forward, error, has_gradients) if self._ddp else None
        )
        return super().obstacle(error) or in_ddp

    def undo(self, before: Snapshot) -> None:
        super().undo(before)
        self._bad_steps.forget_terms()
        drop_failed_backward_pass()
        self._buffers.restore()

    def _ddps_collectives(self) -> int:
        return self._ddp.collectives_in_backward(self._forward) if self._ddp else 0

    def _cure_for(self, error: Exception, before: Snapshot, batch: DataBatch) -> Cure | None:
        if is_out_of_memory(error):
            return super()._cure_for(error, before, batch)
        is_in_forward = self._bad_steps.skips and self._is_repeatable and self._loss is None
        may_leave_out = is_in_forward and rung_for(error, True) is Rung.LEAVE_OUT
        if may_leave_out and holds_nan(error) and not self.obstacle(error):
            return partial(self._leave_out, error)
        return None

    def _leave_out(
        self, failure: Exception, model_step: ModelStep, batch: DataBatch, began: float
    ) -> Outputs:
        """An error that also comes without the NaN is a bug, and is raised as it first came."""
        try:
            self._rewind()
            with self._bad_steps.defusing(failure):
                return model_step(batch)
        except Exception as error:
            if rung_for(error) in (Rung.STOP, Rung.ROLL_BACK) or is_lost_contact(error):
                raise
        raise failure

    def _rewind(self) -> None:
        self._refuse_unrecorded()
        self._collectives.rewind()
        self._forward.is_repeat = True

    def _repeat(self, model_step: ModelStep, batch: DataBatch) -> Outputs:
        model = self._runner.model
        if self._loss is None and self.snapshot:
            # Two losses that differ are the one sign of state that lies outside the snapshot.
            self._rewind()
            with Patches() as patches, suppress(_LossIsKnown), saved_off_the_device(model):
                patches.set(self, '_wants_only_loss', True)
                return model_step(batch)  # It returns only if the model has no backward pass.
            if obstacle := self.snapshot.obstacle():
                raise CannotRepeat(obstacle)
            self.undo(self.snapshot)
            gc.collect()
        self._rewind()
        with self._twins, saved_off_the_device(model):
            self._gradients.set_aside(self._twins, model)
            return model_step(batch)

    def before_backward(self, loss: torch.Tensor) -> None:
        if self._is_repeatable:
            if self._loss is not None:
                _check_same_loss(self._loss, loss.detach())
            self._loss = loss.detach()
            if self._wants_only_loss:
                raise _LossIsKnown
            if self._backward_is_unrepeatable:
                self._close_collectives()  # Recording would copy each bucket.

    def _close_collectives(self) -> None:
        if not self._collectives.is_caught_up:
            raise CannotRepeat('the second attempt called fewer collectives than the first')
        self._collectives.stop()

    def end_repeatable_part(self) -> None:
        self._close_collectives()  # ZeRO's update broadcasts all weights, which must not be copied.
        self._is_repeatable = False
        self._twins.close()
        self._forward.clear()


def _check_same_loss(first: torch.Tensor, second: torch.Tensor) -> None:
    """The last line of defence against state that no snapshot has seen."""
    tolerance = _GPU_TOLERANCE if first.is_cuda else 0
    if not torch.allclose(first, second, rtol=tolerance, atol=0, equal_nan=True):
        raise CannotRepeat(
            f'the loss was {first.tolist()} in one attempt and {second.tolist()} in the next, so the '
            'model keeps state outside itself'
        )


class GradientRecord:
    """Notes each time that autograd adds to a parameter's ``grad``."""

    def __init__(self, patches: Patches, parameters: Iterable[torch.Tensor]) -> None:
        self.arrivals: list[torch.Tensor] = []
        self._followed = {parameter for parameter in parameters if parameter.requires_grad}
        for parameter in self._followed:
            hook = parameter.register_post_accumulate_grad_hook(self.arrivals.append)
            patches.callback(hook.remove)

    def follows_all(self, model: torch.nn.Module) -> bool:
        return all(p in self._followed for p in model.parameters() if p.requires_grad)

    def set_aside(self, patches: Patches, model: torch.nn.Module) -> None:
        """Give the model a twin in place of each parameter that has its gradient.

        The repeat then runs the same kernels and collectives in the same order, also under
        reentrant checkpointing, while DDP hears of each gradient once.
        """
        counts, twins = Counter(self.arrivals), {}
        check = cache(partial(_check_untouched, list(counts), _marks(counts)))
        for parameter, arrivals in counts.items():
            twins[parameter] = _twin(parameter, arrivals, check)
            # A gradient that bypasses the twin would be added a second time.
            patches.callback(parameter.register_hook(_refuse).remove)
        for module in model.modules():
            for name, parameter in list(module.named_parameters('', False, False)):
                if parameter in twins:
                    patches.callback(setattr, module, name, parameter)
                    setattr(module, name, twins[parameter])


def _marks(parameters: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor | None, list[int]]]:
    """What tells whether a gradient has been replaced or changed."""
    return [(p.grad, [] if p.grad is None else versions([p.grad])) for p in parameters]


def _check_untouched(parameters: list[torch.Tensor], marks: list[tuple]) -> None:
    for now, then in zip(_marks(parameters), marks, strict=True):
        if now[0] is not then[0] or now[1] != then[1]:
            raise CannotRepeat('the step clears or changes gradients before its backward pass')


def _twin(
    parameter: torch.Tensor, arrivals: int, check_once: Callable[[], None]
) -> torch.nn.Parameter:
    """It shares the parameter's memory, and drops its first ``arrivals`` gradients."""
    numbers = count(1)

    def pass_on(twin: torch.Tensor) -> None:
        check_once()
        # A parameter gets a gradient from each checkpointed part that uses it.
        if next(numbers) > arrivals:
            parameter.grad += twin.grad
        twin.grad = None

    twin = torch.nn.Parameter(parameter.detach())
    twin.register_post_accumulate_grad_hook(pass_on)
    return twin


def _refuse(gradient: torch.Tensor) -> NoReturn:
    raise CannotRepeat('the model reaches a parameter other than as an attribute of its module')
