"""The memory that a model holds whatever the batch."""

from collections.abc import Iterable

import torch
from mmengine.optim import OptimWrapper, OptimWrapperDict


def tensor_bytes(values: Iterable[object]) -> int:
    return sum(v.numel() * v.element_size() for v in values if isinstance(v, torch.Tensor))


def optim_wrappers(wrapper: OptimWrapper | dict | None) -> list[OptimWrapper]:
    """A wrapper for each optimizer. None yet if it is still a config, as under ``runner.test()``."""
    wrappers = list(wrapper.values()) if isinstance(wrapper, OptimWrapperDict) else [wrapper]
    return [] if wrapper is None or isinstance(wrapper, dict) else wrappers


def model_memory(
    model: torch.nn.Module, wrapper: OptimWrapper | dict | None, training: bool
) -> dict[str, int]:
    parameters = list(model.parameters())
    # Between training steps the gradients are freed, but each step needs them.
    gradients = (p if training and p.requires_grad else p.grad for p in parameters)
    states = (state for w in optim_wrappers(wrapper) for state in w.optimizer.state.values())
    return dict(
        parameters=tensor_bytes(parameters),
        gradients=tensor_bytes(gradients),
        optimizer=tensor_bytes(value for state in states for value in state.values()),
    )
