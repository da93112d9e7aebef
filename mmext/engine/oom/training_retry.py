"""Repeats a training step with its activations off the device, for the same gradients."""

from collections.abc import Callable

import torch
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from mmext.compat.collectives import CollectiveRecord
from mmext.compat.patches import Patches
from mmext.compat.reducer import averages_gradients
from mmext.compat.runners import compiles
from mmext.compat.torch_internals import drop_failed_backward_pass
from mmext.core.errors import CannotRepeat
from mmext.engine.ddp import ForwardRecord
from mmext.engine.recovery.buffers import BufferBackup
from mmext.monitor.probes.model_memory import optim_wrappers

from .gradients import GradientRecord
from .offload import saved_off_the_device
from .recoveries import Recoveries
from .retry import Retry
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
    """Build it before the guard against bad steps, whose poll must follow the repeated part."""

    def __init__(
        self,
        runner: Runner,
        patches: Patches,
        collectives: CollectiveRecord,
        recoveries: Recoveries,
        buffers: BufferBackup,
    ) -> None:
        super().__init__(runner, 'train', collectives, recoveries)
        model, wrappers = runner.model, optim_wrappers(runner.optim_wrapper)
        self._buffers = buffers
        self.on_failure: list[Callable[[], None]] = []  # To let go of the failed attempt's loss.
        trained = (
            p for w in wrappers for group in w.optimizer.param_groups for p in group['params']
        )
        self._gradients = GradientRecord(patches, (*model.parameters(), *trained))
        self._ddp = None
        if averages_gradients(model):
            self._ddp = ForwardRecord(patches, model, collectives, buffers.keep_after_hooks)
        self._twins = Patches()
        self._loss: torch.Tensor | None = None
        self._is_repeatable = False  # From the start of a step to the end of its backward pass.
        for wrapper in wrappers:
            patches.wrap(wrapper, 'backward', self._around_backward)
            patches.wrap(wrapper, 'step', self._around_update)

    def _start(self) -> None:
        self._collectives.start()
        self._buffers.keep_after_hooks()
        self._gradients.arrivals.clear()
        self._loss, self._is_repeatable = None, True
        if self._ddp:
            self._ddp.start()

    def obstacle(self, error: Exception) -> str | None:
        model = self._runner.model
        if not self._is_repeatable:
            return 'it failed after the backward pass, when the activations are gone anyway'
        has_gradients = bool(self._gradients.arrivals)
        if (has_gradients or self._loss is not None) and not self._gradients.follows_all(model):
            return 'a parameter has been added or unfrozen since training began'
        in_ddp = self._ddp.obstacle(error, has_gradients) if self._ddp else None
        return super().obstacle(error) or in_ddp

    def undo(self, before: Snapshot) -> None:
        super().undo(before)
        for release in self.on_failure:
            release()
        drop_failed_backward_pass()
        self._buffers.restore()

    def _ddps_collectives(self) -> int:
        return self._ddp.collectives_in_backward() if self._ddp else 0

    def _repeat(self, model_step: Callable[[object], object], batch: object) -> object:
        model = self._runner.model
        self._refuse_unrecorded()
        self._collectives.rewind()
        if self._ddp:
            self._ddp.is_repeat = True
        with self._twins, saved_off_the_device(model):
            self._gradients.set_aside(self._twins, model)
            return model_step(batch)

    def _around_backward(
        self, backward: Callable, loss: torch.Tensor, *args: object, **kwargs: object
    ) -> None:
        if self._is_repeatable:
            if self._loss is not None:
                _check_same_loss(self._loss, loss.detach())
            self._loss = loss.detach()
            if self._ddp and self._ddp.unrepeatable_backward:
                self._close_collectives()  # Recording would copy each bucket.
        backward(loss, *args, **kwargs)
        self._end_repeatable_part()

    def _around_update(self, update: Callable, *args: object, **kwargs: object) -> None:
        self._end_repeatable_part()
        update(*args, **kwargs)

    def _close_collectives(self) -> None:
        if not self._collectives.is_caught_up:
            raise CannotRepeat('the second attempt called fewer collectives than the first')
        self._collectives.stop()

    def _end_repeatable_part(self) -> None:
        self._close_collectives()  # ZeRO's update broadcasts all weights, which must not be copied.
        self._is_repeatable = False
        self._twins.close()
        if self._ddp:
            self._ddp.start()


def _check_same_loss(first: torch.Tensor, second: torch.Tensor) -> None:
    """The last line of defence against state that no snapshot has seen."""
    tolerance = _GPU_TOLERANCE if first.is_cuda else 0
    if not torch.allclose(first, second, rtol=tolerance, atol=0, equal_nan=True):
        raise CannotRepeat(
            f'the loss was {first.tolist()} in the first attempt and {second.tolist()} in the second'
        )
