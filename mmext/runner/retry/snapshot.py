"""What a forward pass may change besides the buffers: plain attributes, the batch, and generators.

YOLOX's preprocessor, for one, scales the boxes in place and then picks the next batch's size.
"""

import logging
import random
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import is_
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.utils import ManagerMixin

from mmext.upstream.torch_internals import versions

_DEPTH = 5  # Enough for a batch's boxes, and for what a tracker knows of each track.
_MOST_ITEMS = 1000  # A larger container is copied, but not looked into.
_MOST_COPIED = 2**14  # Numbers. A larger tensor is only watched, and a larger array not even that.
_IMMUTABLE = frozenset((type(None), bool, int, float, str, torch.device, torch.dtype))
_NOT_STATE = (
    *(torch.nn.Module, ConfigDict, ManagerMixin, logging.Logger),
    *(type, ModuleType, FunctionType, MethodType),
)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


class ModelParts:
    """What to look at in a model. It is found once, since that takes longer than a snapshot."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.parameters: list[torch.Tensor] = list(model.parameters())
        # torch's own layers keep their state in buffers.
        self.modules = [m for m in model.modules() if not type(m).__module__.startswith('torch.')]


class Snapshot:
    def __init__(self, model: ModelParts, batch: object) -> None:
        self._undo: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
            partial(torch.set_rng_state, torch.get_rng_state()),
        ]
        if torch.cuda.is_initialized():
            self._undo.append(partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state()))
        self._seen: set[int] = set()
        self._watched = list(model.parameters)
        for module in model.modules:
            attributes = vars(module)
            self._undo.append(partial(_refill, attributes, dict(attributes)))
            self._keep_all([attributes[name] for name in attributes.keys() - _OF_EVERY_MODULE], 1)
        self._keep_all([batch], 0)
        self._versions = versions(self._watched)

    @property
    def can_restore(self) -> bool:
        """False if a parameter or another large tensor has been changed in place."""
        return versions(self._watched) == self._versions

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep_all(self, things: Iterable[object], depth: int) -> None:
        for thing in things if depth <= _DEPTH else ():
            if type(thing) not in _IMMUTABLE and id(thing) not in self._seen:
                self._seen.add(id(thing))
                if len(parts := self._keep(thing)) <= _MOST_ITEMS:
                    self._keep_all(parts, depth + 1)

    def _keep(self, thing: object) -> tuple:
        """Returns what the thing holds."""
        if isinstance(thing, tuple):
            return thing
        if isinstance(thing, _NOT_STATE):
            return ()
        if isinstance(thing, dict):
            self._undo.append(partial(_refill, thing, copy := dict(thing)))
            return tuple(copy.values())
        if isinstance(thing, list | set | deque):
            self._undo.append(partial(_refill, thing, items := tuple(thing)))
            return items
        if isinstance(thing, torch.Tensor):
            self._keep_tensor(thing)
        elif isinstance(thing, np.ndarray):
            if thing.size <= _MOST_COPIED and thing.flags.writeable:
                self._undo.append(partial(np.copyto, thing, thing.copy()))
        elif isinstance(thing, torch.Generator | np.random.RandomState):
            self._undo.append(partial(thing.set_state, thing.get_state()))
        elif isinstance(thing, np.random.Generator):
            bits = thing.bit_generator
            self._undo.append(partial(setattr, bits, 'state', bits.state))
        elif isinstance(thing, random.Random):
            self._undo.append(partial(thing.setstate, thing.getstate()))
        elif hasattr(thing, '__dict__'):
            return self._keep(vars(thing))
        return ()

    def _keep_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.is_inference():  # Training cannot change it in place.
            return
        if tensor.numel() > _MOST_COPIED or tensor.is_sparse:
            self._watched.append(tensor)
        else:
            self._undo.append(partial(_write_back, tensor.data, tensor.data.clone()))


def _refill(container: dict | list | set | deque, content: dict | tuple) -> None:
    if isinstance(container, dict) and isinstance(content, dict):
        if container.keys() != content.keys() or any(
            container[k] is not content[k] for k in content
        ):
            container.clear()
            container.update(content)
    elif len(container) != len(content) or not all(map(is_, container, content)):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(content)


def _write_back(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    if not torch.equal(tensor, copy):  # An expanded tensor would refuse any write.
        tensor.copy_(copy)
