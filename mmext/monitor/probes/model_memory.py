"""The memory that a model holds whatever the batch."""

from collections.abc import Iterable

import torch
from mmengine.hooks import EMAHook, Hook
from mmengine.optim import OptimWrapper
from torch.distributed.optim import ZeroRedundancyOptimizer

from mmext.compat.reducer import averages_gradients
from mmext.compat.runners import optim_wrappers


def tensor_bytes(values: Iterable[object]) -> int:
    return sum(v.numel() * v.element_size() for v in values if isinstance(v, torch.Tensor))


def model_memory(
    model: torch.nn.Module,
    wrapper: OptimWrapper | dict | None,
    training: bool,
    hooks: Iterable[Hook] = (),
) -> dict[str, int]:
    """This rank's bytes by part. ``buckets`` and ``ema`` are there only if the job has them."""
    parameters = list(model.parameters())
    # Between training steps the gradients are freed, but each step needs them.
    gradients = (p if training and p.requires_grad else p.grad for p in parameters)
    optimizers = (_of_this_rank(w.optimizer) for w in optim_wrappers(wrapper))
    states = (state for optimizer in optimizers for state in optimizer.state.values())
    parts = dict(
        parameters=tensor_bytes(parameters),
        gradients=tensor_bytes(gradients),
        optimizer=tensor_bytes(value for state in states for value in state.values()),
    )
    # DDP's buckets are a second copy of the gradients, unless the gradients are views of them.
    buckets = tensor_bytes(
        parameter
        for module in model.modules()
        if averages_gradients(module) and not (training and module.gradient_as_bucket_view)
        for parameter in module.parameters()
        if parameter.requires_grad
    )
    averages = (hook.ema_model for hook in hooks if isinstance(hook, EMAHook))
    ema = tensor_bytes(
        tensor
        for average in averages
        for tensor in (*average.parameters(), *average.buffers())
        if tensor.device == parameters[0].device
    )
    return parts | {name: size for name, size in dict(buckets=buckets, ema=ema).items() if size}


def _of_this_rank(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """ZeRO keeps this rank's shard of the state in an optimizer within."""
    return optimizer.optim if isinstance(optimizer, ZeroRedundancyOptimizer) else optimizer
