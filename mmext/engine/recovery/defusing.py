"""Takes a model to the end of a forward pass in which a NaN would make it raise an error.

The results are of no use. The pass is made so that the rank calls the same collectives as the
others, after which all can leave the batch out.
"""

import traceback
from collections.abc import Callable

import torch

from mmext.compat.torch_internals import TorchDispatchMode, tree_flatten
from mmext.core.nested import flatten

_LARGE = 1e4  # For an infinity. It is finite in half precision too.
_LAYERS = 'convolution', 'addmm'


class WithoutNaN(TorchDispatchMode):
    """In its block, no operator gives a number that is not finite. It waits for a GPU in each."""

    def __init__(self, tames_layers: bool) -> None:
        super().__init__()
        self.tames_layers = tames_layers  # From the first such number on, their outputs are small.
        self.is_on, self.replacements = True, 0

    def __torch_dispatch__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if not self.is_on or func.namespace != 'aten' or func.is_view or 'empty' in func.__name__:  # type: ignore[attr-defined]
            return func(*args, **(kwargs or {}))
        if self.replacements and func is torch.ops.aten.binary_cross_entropy.default:
            # It asserts that both are probabilities, which the overlap of made-up boxes need not be.
            args = *(each.nan_to_num().clamp(0, 1) for each in args[:2]), *args[2:]
        outputs = func(*args, **(kwargs or {}))
        for output in filter(_is_spoilt, tree_flatten(outputs)[0]):
            # An operator that works in place must do so here too. Its version is not counted.
            output.nan_to_num_(0, _LARGE, -_LARGE)
            self.replacements += 1
        if self.tames_layers and self.replacements and func.__name__.startswith(_LAYERS):
            outputs.clamp_(-1, 1)  # Wild numbers can leave a detector without a single proposal.
        return outputs


def holds_nan(error: BaseException) -> bool:
    """Whether a number that is not finite had reached one of the functions that the error left."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    values = (value for frame in frames for value in flatten(list(frame.f_locals.values())))
    return any(map(_is_spoilt, values))


def _is_spoilt(value: object) -> bool:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return False
    return not (value.is_sparse or value.is_meta or value.isfinite().all())
