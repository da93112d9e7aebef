"""Repeats a validation or test step one image at a time."""

from collections.abc import Callable, Iterator
from itertools import chain

import torch
from mmengine.structures import BaseDataElement

from mmext.core.errors import CannotRepeat

from .retry import Retry


class EvaluationRetry(Retry):
    def _start(self) -> None:
        self._collectives.watch()

    def _repeat(self, model_step: Callable[[object], object], batch: object) -> list:
        self._collectives.forbid()
        sizes = {len(column) for column in _columns(batch)}
        if len(sizes) != 1:
            raise CannotRepeat('the batch cannot be cut into its images')
        outputs = []
        for index in range(sizes.pop()):
            self._refuse_unrecorded()
            outputs.append(_on_host(model_step(_one(batch, index))))
        return outputs


def _is_nested(value: object) -> bool:
    """Collating turns each sample's list, such as its views for TTA, into a list of columns."""
    return isinstance(value, list | tuple) and all(
        isinstance(part, list | tuple | dict) for part in value
    )


def _columns(value: object) -> Iterator[list | tuple | torch.Tensor]:
    """The parts of a batch that have an entry for each image."""
    if isinstance(value, dict):
        yield from chain.from_iterable(map(_columns, value.values()))
    elif isinstance(value, list | tuple) and _is_nested(value):
        yield from chain.from_iterable(map(_columns, value))
    elif isinstance(value, list | tuple | torch.Tensor):
        yield value


def _one(value: object, index: int) -> object:
    if isinstance(value, dict):
        return {key: _one(part, index) for key, part in value.items()}
    if isinstance(value, list | tuple) and _is_nested(value):
        return [_one(part, index) for part in value]
    return value[index : index + 1] if isinstance(value, list | tuple | torch.Tensor) else value


def _on_host(outputs: object) -> object:
    """An image's prediction, whose masks would otherwise take the next image's memory."""
    if not isinstance(outputs, list | tuple) or len(outputs) != 1:
        raise CannotRepeat('the model does not return just one prediction for an image')
    return outputs[0].cpu() if isinstance(outputs[0], BaseDataElement) else outputs[0]
