"""Counts the bytes of live tensors through a real step, on any device."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from mmext.compat.torch_internals import TorchDispatchMode, in_backward_pass, tree_flatten


class _Counter(TorchDispatchMode):
    def __init__(self, resident: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.peaks: dict[str, int] = {}
        self.stage = 'input'
        self._device = resident[0].device
        self._resident = {StorageWeakRef(tensor.untyped_storage()) for tensor in resident}
        self._live: dict[StorageWeakRef, int] = {}
        self._at_most = 0

    def __torch_dispatch__(
        self, func: Callable, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> object:
        outputs = func(*args, **(kwargs or {}))
        for tensor in tree_flatten(outputs)[0]:
            if (
                isinstance(tensor, torch.Tensor)
                and tensor.device == self._device
                and not tensor.is_sparse
            ):
                storage = tensor.untyped_storage()
                if (key := StorageWeakRef(storage)) not in self._resident:
                    self._at_most += storage.nbytes() - self._live.get(key, 0)
                    self._live[key] = storage.nbytes()
        # torch 2.1 does not report freed storages. Look for them, but only if this may be a peak.
        if self._at_most > self.peaks.get(self.stage, 0):
            for key in [key for key in self._live if key.expired()]:
                self._at_most -= self._live.pop(key)
            self.peaks[self.stage] = max(self.peaks.get(self.stage, 0), self._at_most)
        return outputs


def count_step(
    model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], step: Callable[[], object]
) -> dict[str, int]:
    """The most bytes alive in each stage of ``step``, weights and optimizer state aside.

    A stage starts where a module is entered or left, a gradient is ready, or the optimizer starts.
    """
    states = [value for o in optimizers for state in o.state.values() for value in state.values()]
    resident = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, states)]
    counter = _Counter(resident)

    def enter(stage: str) -> Callable[..., None]:
        def note(*_: object) -> None:
            # Activation checkpointing enters modules again, with other tensors alive.
            counter.stage = f'{stage}, going back' if in_backward_pass() else stage

        return note

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(enter(f'in {name}')))
            hooks.enter_context(module.register_forward_hook(enter(f'after {name}')))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(enter(f'gradient of {name}')))
        for optimizer in optimizers:
            hooks.enter_context(optimizer.register_step_pre_hook(enter('optimizer')))
        with counter:
            step()
    return counter.peaks
