"""Wraps a loop's ``run_iter`` once, in layers: whatever guards, reports on or seeds a step is one.

``run_iter`` is the hooks before a step, the model's step, and the hooks after it. A layer that needs
the model's step alone reaches it through ``around_model_step``.
"""

from collections.abc import Callable
from enum import IntEnum, auto
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from mmengine.runner import BaseLoop

from .patches import Patches

Step = Callable[[], object]


class Layer(IntEnum):
    """From the outermost layer to the innermost."""

    EPOCH_LIMIT = auto()  # Stops a stock epoch loop whose sampler never ends.
    STOP = auto()  # Between steps, stops the job or saves a checkpoint if one is due.
    OOM_REPORT = auto()  # Explains an out-of-memory error on its way out.
    NON_FINITE = auto()  # Undoes a step whose loss or gradient is not finite on some rank.
    SEED = auto()  # Seeds the random generators from the step's number and the rank.
    RETRY = auto()  # Repeats the model's step if it runs out of memory.


@runtime_checkable
class _RunsSteps(Protocol):
    run_iter: Callable


class _LayeredStep:
    def __init__(self, loop: _RunsSteps) -> None:
        self.layers: dict[Layer, Callable[[Step], object]] = {}
        self.patches = Patches()
        self._run_iter = loop.run_iter
        self.patches.set(loop, 'run_iter', self)

    def __call__(self, *args: object, **kwargs: object) -> object:
        step: Step = partial(self._run_iter, *args, **kwargs)
        for layer in sorted(self.layers, reverse=True):
            step = partial(self.layers[layer], step)
        return step()

    def remove(self, layer: Layer) -> None:
        self.layers.pop(layer, None)
        if not self.layers:
            self.patches.close()


def add_layer(
    patches: Patches, loop: BaseLoop, layer: Layer, around: Callable[[Step], object]
) -> None:
    """Until ``patches`` is closed, each step of ``loop`` runs as ``around(step)``."""
    if not isinstance(loop, _RunsSteps):  # A loop of the user's own need not have steps.
        return
    layered = loop.run_iter if isinstance(loop.run_iter, _LayeredStep) else _LayeredStep(loop)
    layered.layers[layer] = around
    patches.callback(layered.remove, layer)


class _ModelStep:
    def __init__(self, model: torch.nn.Module, name: str, around: Callable) -> None:
        self._model, self._name, self._call = model, name, partial(around, getattr(model, name))

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple:
        """If a hook copies the model, the copy gets its own method, and does not run the original."""
        return getattr, (self._model, self._name)


def around_model_step(model: torch.nn.Module, name: str, around: Callable) -> Patches:
    """Within the block, ``model.name(...)`` calls ``around(original, ...)``."""
    patches = Patches()
    if hasattr(model, name):
        patches.set(model, name, _ModelStep(model, name, around))
    return patches
