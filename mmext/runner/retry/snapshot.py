"""What a forward pass may change besides the buffers: plain attributes, the batch, and generators.

YOLOX's preprocessor, for one, scales the boxes in place and then picks the next batch's size.
"""

import logging
import random
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter, is_
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.utils import ManagerMixin

from mmext.upstream.classes import loaded_classes
from mmext.upstream.torch_internals import norms, versions

_DEPTH = 8  # Enough for the boxes of a video's frames.
_MOST_THINGS = 2000  # In a model. A tracker's history grows past what each step could copy.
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
        self.modules = list(model.modules())
        # torch's own layers keep their state in buffers.
        self.own_modules = [m for m in self.modules if not type(m).__module__.startswith('torch.')]
        self.has_too_much_state = False


class Snapshot:
    def __init__(self, model: ModelParts, batch: object) -> None:
        self._model = model
        self._undo: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
            partial(torch.set_rng_state, torch.get_rng_state()),
        ]
        if torch.cuda.is_initialized():
            self._undo.append(partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state()))
        # mmdet's masks are many arrays, and their methods return new ones.
        self._not_state = (*_NOT_STATE, *loaded_classes('mmdet.structures.mask.BaseInstanceMasks'))
        self._seen: set[int] = set()
        self._watched = list(model.parameters)
        if not model.has_too_much_state:
            self._keep_model()
            self._keep_all([batch], 0)
        self._versions = versions(self._watched)
        # A momentum teacher is updated through .data, which leaves the versions as they are.
        updated = model.parameters if model.modules[0].training else ()
        self._frozen = [p.data for p in updated if not p.requires_grad and p.is_floating_point()]
        self._norms = self._frozen_norms()

    def obstacle(self) -> str | None:
        """Why ``restore`` would not put everything back."""
        if self._model.has_too_much_state:
            return 'the model keeps more state than each step could copy'
        is_same = all(map(torch.equal, self._frozen_norms(), self._norms))
        if not is_same or versions(self._watched) != self._versions:
            return 'the step had changed a parameter or an image in place'
        return None

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _frozen_norms(self) -> list[torch.Tensor]:
        return norms(self._frozen, 2) if self._frozen else []

    def _keep_model(self) -> None:
        model = self._model
        for owners, flag in ((model.modules, 'training'), (model.parameters, 'requires_grad')):
            self._undo.append(partial(_set_all, owners, flag, list(map(attrgetter(flag), owners))))
        for module in model.own_modules:
            attributes = vars(module)
            self._undo.append(partial(_refill, attributes, dict(attributes)))
            self._keep_all([attributes[name] for name in attributes.keys() - _OF_EVERY_MODULE], 1)
        model.has_too_much_state = len(self._seen) > _MOST_THINGS

    def _keep_all(self, things: Iterable[object], depth: int) -> None:
        for thing in things if depth <= _DEPTH else ():
            if type(thing) in _IMMUTABLE or isinstance(thing, self._not_state):
                continue
            if id(thing) not in self._seen:
                self._seen.add(id(thing))
                if len(parts := self._keep(thing)) <= _MOST_ITEMS:
                    self._keep_all(parts, depth + 1)

    def _keep(self, thing: object) -> tuple:
        """Returns what the thing holds."""
        if isinstance(thing, tuple):
            return thing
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


def _set_all(owners: Iterable[object], name: str, values: list[object]) -> None:
    for owner, value in zip(owners, values, strict=True):
        setattr(owner, name, value)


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
