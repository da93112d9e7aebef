"""Samples that a worker writes straight into their batch, so that torch's collate copies nothing."""

import math
from collections.abc import Callable, Sequence

import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map


def shared_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """``share_memory_`` would first make a private tensor, and then copy it."""
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage).view(*shape)


class StackedSample(dict):
    """A sample of which some tensors are rows of those in ``batch``."""

    def __init__(self, sample: dict, batch: dict[str, torch.Tensor]) -> None:
        super().__init__(sample)
        self.batch = batch

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)


def _collate(samples: Sequence[StackedSample], *, collate_fn_map: dict[type, Callable]) -> dict:
    def joined(key: str) -> object:
        column, whole = [sample[key] for sample in samples], samples[0].batch.get(key)
        # A user's collate_fn may have dropped, moved or replaced some before it calls torch's.
        if whole is not None and len(whole) == len(column) and all(map(_is_row, column, whole)):
            return whole
        return collate(column, collate_fn_map=collate_fn_map)

    return {key: joined(key) for key in samples[0]}


def _is_row(value: object, row: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == row.dtype and value.is_set_to(row)


default_collate_fn_map[StackedSample] = _collate
