"""Keeps a model's buffers and gradients as they were before a batch, which may spoil them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.distributed as dist

from mmext.compat.torch_internals import flat_copy

_Copies = list[tuple[list[torch.Tensor], torch.Tensor]]


def _copy(tensors: Iterable[torch.Tensor | None]) -> _Copies:
    """One copy for each type: a GPU would take longer over a copy for each tensor."""
    alike = defaultdict(list)
    for tensor in tensors:
        if tensor is not None and not tensor.is_sparse:
            alike[tensor.dtype, tensor.device].append(tensor)
    with torch.no_grad():
        return [(group, flat_copy(group)) for group in alike.values()]


def _parts(copies: _Copies) -> dict[torch.Tensor, torch.Tensor]:
    return {
        tensor: part.view(tensor.shape)
        for group, copy in copies
        for tensor, part in zip(group, copy.split([one.numel() for one in group]), strict=True)
    }


class BufferBackup:
    def __init__(self, model: torch.nn.Module) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
        ]
        self._variance_places = [place for place in self._places if place[1] == 'running_var']
        self.restore: Callable[[], None] = lambda: None

    def variances(self) -> list[torch.Tensor]:
        """BatchNorm's, which can overflow while the loss stays finite."""
        return [getattr(module, name) for module, name in self._variance_places]

    def keep(self) -> None:
        self.restore = lambda: None  # Frees the last copy, so that there are never two.
        buffers = [getattr(module, name) for module, name in self._places]
        self.restore = partial(_restore_buffers, self._places, buffers, _copy(buffers))


def _restore_buffers(places: list[tuple], buffers: list, copies: _Copies) -> None:
    for (module, name), buffer in zip(places, buffers, strict=True):
        setattr(module, name, buffer)  # The module may have assigned a new tensor.
    for buffer, part in _parts(copies).items():
        # Through .data, since a later backward pass of this step may have saved the buffer.
        buffer.data.copy_(part)


class PendingGradients:
    """What the earlier batches of an accumulation have added up on this rank."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self._gradients = {p: p.grad for p in parameters if p.grad is not None}
        self._copies = _copy(self._gradients.values())

    def restore(self, parameters: Iterable[torch.Tensor]) -> None:
        parts = _parts(self._copies)
        for parameter in parameters:
            if parameter.grad is None:
                continue
            if (part := parts.get(self._gradients.get(parameter))) is not None:
                parameter.grad.copy_(part)
            else:  # Not None, which DDP refuses for a parameter that an accumulation has used.
                parameter.grad.zero_()


def average_gradients(parameters: Iterable[torch.Tensor], group: dist.ProcessGroup) -> None:
    """As DDP does in the last batch of an accumulation. Call it on every rank."""
    for parameter in parameters:
        # DDP has just left a gradient on all ranks or on none.
        if parameter.grad is not None and not parameter.grad.is_sparse:
            mean = (parameter.grad / group.size()).contiguous()
            dist.all_reduce(mean, group=group)
            parameter.grad.copy_(mean)
