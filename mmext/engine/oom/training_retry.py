"""Repeats a training step with its activations off the device, for the same gradients."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from itertools import count
from typing import NoReturn

import torch
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from mmext.compat.classes import mix_in
from mmext.compat.patches import Patches
from mmext.compat.reducer import averages_gradients
from mmext.compat.runners import compiles, optim_wrappers
from mmext.compat.torch_internals import drop_failed_backward_pass, versions
from mmext.core.errors import CannotRepeat
from mmext.core.protocols import DataBatch
from mmext.engine.ddp import ForwardRecord, RepeatableDDP
from mmext.engine.recovery.buffers import BufferBackup

from .collective_record import CollectiveRecord
from .offload import saved_off_the_device
from .retry import ModelStep, Outputs, RecoveryReports, Retry
from .snapshot import Snapshot

# A GPU may add in another order the second time, or choose a kernel that needs less memory.
_GPU_TOLERANCE = 1e-3


def why_no_retry(runner: Runner) -> str | None:
    """Such jobs call collectives that no record sees, or that are too large for one."""
    if compiles(runner):
        return 'the config has `compile`'
    if is_model_wrapper(runner.model) and not averages_gradients(runner.model):
        return f'the model is wrapped in {type(runner.model).__name__}'
    return None


class TrainingRetry(Retry):
    """A step can be repeated from its start to the end of its backward pass."""

    def __init__(
        self,
        runner: Runner,
        patches: Patches,
        collectives: CollectiveRecord,
        recoveries: RecoveryReports,
        buffers: BufferBackup,
        on_failure: Callable[[], None],
    ) -> None:
        super().__init__(runner, 'train', collectives, recoveries)
        model, wrappers = runner.model, optim_wrappers(runner.optim_wrapper)
        self._buffers = buffers
        self._on_failure = on_failure  # It lets go of the failed attempt's loss.
        trained = (
            p for w in wrappers for group in w.optimizer.param_groups for p in group['params']
        )
        self._gradients = GradientRecord(patches, (*model.parameters(), *trained))
        self._ddp = mix_in(model, RepeatableDDP) if averages_gradients(model) else None
        self._forward = ForwardRecord(collectives.excused, buffers.keep_after_hooks)
        if self._ddp:
            patches.set(self._ddp, 'forward_record', self._forward)
        self._twins = Patches()
        self._loss: torch.Tensor | None = None
        self._is_repeatable = False

    @cached_property
    def _backward_is_unrepeatable(self) -> bool:
        return bool(self._ddp and self._ddp.unrepeatable_feature())

    def _start(self) -> None:
        self._collectives.start()
        self._buffers.keep_after_hooks()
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
        self._on_failure()
        drop_failed_backward_pass()
        self._buffers.restore()

    def _ddps_collectives(self) -> int:
        return self._ddp.collectives_in_backward(self._forward) if self._ddp else 0

    def _repeat(self, model_step: ModelStep, batch: DataBatch) -> Outputs:
        model = self._runner.model
        self._refuse_unrecorded()
        self._collectives.rewind()
        self._forward.is_repeat = True
        with self._twins, saved_off_the_device(model):
            self._gradients.set_aside(self._twins, model)
            return model_step(batch)

    def before_backward(self, loss: torch.Tensor) -> None:
        if self._is_repeatable:
            if self._loss is not None:
                _check_same_loss(self._loss, loss.detach())
            self._loss = loss.detach()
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
            f'the loss was {first.tolist()} in the first attempt and {second.tolist()} in the second'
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
