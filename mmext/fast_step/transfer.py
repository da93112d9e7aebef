"""Sends a batch to the device in a few copies, none of which waits for the GPU's earlier work."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext

import numpy as np
import torch
from mmengine.model import BaseDataPreprocessor
from mmengine.structures import BaseDataElement
from torch.overrides import TorchFunctionMode

from mmext.compat.classes import is_exactly, loaded_classes, mix_in, overrides
from mmext.compat.sources import Sources
from mmext.compat.torch_internals import TensorList
from mmext.core.nested import flatten
from mmext.core.protocols import DataBatch

# Bytes. To pack a larger tensor would take the host longer than a copy of its own takes to launch.
_MOST_PACKED = 2**16
# CUDA copies no list of some others, such as uint16.
_PACKED_TYPES = torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64
_DETECTION = 'mmdet.models.DetDataPreprocessor'
STACKING = Sources(
    (
        'mmengine.model.ImgDataPreprocessor.forward',
        'mmengine.model.stack_batch',
        f'{_DETECTION}.forward',
    ),
    ('d3f3543c48cc',),
)


def to_device(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """CUDA has read memory that is not pinned by the time this returns, and torch guards the rest."""
    return torch.as_tensor(values).to(device, non_blocking=True)


def _tensors_in(data: object, box_types: tuple[type, ...]) -> Iterator[torch.Tensor]:
    for part in flatten(data):
        if isinstance(part, BaseDataElement):
            # It leaves a list or a dict where it is.
            yield from _tensors_in([one for one in part.values() if hasattr(one, 'to')], box_types)
        elif isinstance(part, box_types):
            yield part.tensor  # type: ignore[attr-defined]
        elif type(part) is torch.Tensor:
            yield part


def _send(tensors: Iterable[torch.Tensor], device: torch.device) -> dict[int, torch.Tensor]:
    """Their copies, by the id of each original."""
    sent, small = {}, defaultdict(list)
    for tensor in tensors:
        if tensor.is_cpu and not (tensor.requires_grad or tensor.is_sparse):
            is_small = 0 < tensor.nbytes <= _MOST_PACKED
            if is_small and tensor.dtype in _PACKED_TYPES and tensor.is_contiguous():
                small[tensor.dtype].append(tensor)
            else:
                sent[id(tensor)] = to_device(tensor, device)
    for group in small.values():
        pack = to_device(torch.cat([tensor.view(-1) for tensor in group]), device)
        parts = zip(pack.split([tensor.numel() for tensor in group]), group, strict=True)
        # Not views of the pack: autograd would take a change of one for a change of all.
        copies = TensorList(torch.empty_like(tensor, device=device) for tensor in group)
        copies.copy_([part.view(tensor.shape) for part, tensor in parts])
        sent.update(zip(map(id, group), copies, strict=True))
    return sent


class _AlreadySent(TorchFunctionMode):
    """Answers ``tensor.to(device)`` with the copy that is there, whatever container asks."""

    def __init__(self, sent: dict[int, torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self._sent, self._device = sent, device

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        is_move = func is torch.Tensor.to and args[1:] == (self._device,)
        if is_move and id(args[0]) in self._sent and set(kwargs or ()) <= {'non_blocking'}:
            return self._sent.pop(id(args[0]))
        return func(*args, **(kwargs or {}))


class PackedTransfer(BaseDataPreprocessor):
    # Images of one size are stacked first, so that they are converted and normalised together.
    stacks_images = False

    def cast_data(self, data: DataBatch) -> DataBatch:
        if not (isinstance(data, dict) and 'inputs' in data):  # MMEngine's recurses into a batch.
            return super().cast_data(data)
        sending = nullcontext()
        if self.device.type == 'cuda':
            tensors = _tensors_in(data, loaded_classes('mmdet.structures.bbox.BaseBoxes'))
            sending = _AlreadySent(_send(tensors, self.device), self.device)
        with sending:
            batch = super().cast_data(data)
        if self.stacks_images and _are_alike(batch['inputs']):
            batch['inputs'] = torch.stack(batch['inputs'])
        return batch


def _are_alike(images: object) -> bool:
    if not (isinstance(images, list) and len(images) > 1 and all(map(torch.is_tensor, images))):
        return False
    (shape, *_), *others = {(image.shape, image.dtype) for image in images}
    # mmdet checks the number of channels only in a list.
    is_plain = len(shape) == 3 and shape[0] == 3 and all(map(torch.Tensor.is_contiguous, images))
    return is_plain and not others


def adopt_preprocessor(preprocessor: BaseDataPreprocessor) -> bool:
    if overrides(preprocessor, 'cast_data', BaseDataPreprocessor):
        return False
    is_stock = is_exactly(preprocessor, *loaded_classes(_DETECTION)) and STACKING.are_known()
    mix_in(preprocessor, PackedTransfer).stacks_images = is_stock
    return True
