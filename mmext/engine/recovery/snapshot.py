"""What a forward pass may change besides the buffers: plain attributes, the batch, and generators.

YOLOX's preprocessor, for one, scales the boxes in place and then picks the next batch's size.
"""

import logging
import random
from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.utils import ManagerMixin
from torch.nn.parallel import DistributedDataParallel

from mmext.compat.classes import loaded_classes
from mmext.compat.torch_internals import norms, versions
from mmext.core.protocols import DataBatch
from mmext.core.random_state import RngState

_DEPTH = 8  # Enough for the boxes of a video's frames.
_MOST_ITEMS = 1000  # A larger container is copied, but not looked into.
_IMMUTABLE = frozenset((type(None), bool, int, float, str, torch.device, torch.dtype))
_NOT_STATE = (
    *(torch.nn.Module, ConfigDict, ManagerMixin, logging.Logger),
    *(type, ModuleType, FunctionType, MethodType),
)
_Container = dict | list | set | deque
_MOST_THINGS = 2000  # In a model. A tracker's history grows past what each step could copy.
_MOST_COPIED = 2**14  # Numbers. A larger tensor is only watched, and a larger array not even that.
_GENERATORS = torch.Generator, np.random.RandomState, np.random.Generator, random.Random
_LEAVES = torch.Tensor, np.ndarray, *_GENERATORS
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


class ContainerCopies:
    """An object's attributes count as a container.

    Args:
        leaf_types: What is not looked into, but listed in ``leaves``.
    """

    def __init__(self, leaf_types: tuple[type, ...]) -> None:
        self.leaves: list[object] = []
        self._leaf_types = leaf_types
        # mmdet's masks are many arrays, and their methods return new ones.
        self._not_state = (*_NOT_STATE, *loaded_classes('mmdet.structures.mask.BaseInstanceMasks'))
        self._seen: set[int] = set()
        self._copies: list[tuple[_Container, dict | tuple]] = []
        self._live: list[Collection] = []  # Views that follow the containers.
        self._kept: list[Collection] = []  # The same views of their copies.

    def __len__(self) -> int:
        return len(self._seen)

    def explore(self, things: Iterable[object], depth: int = 0) -> None:
        for thing in things if depth <= _DEPTH else ():
            if type(thing) in _IMMUTABLE or isinstance(thing, self._not_state):
                continue
            if id(thing) not in self._seen:
                self._seen.add(id(thing))
                if len(parts := self._parts(thing)) <= _MOST_ITEMS:
                    self.explore(parts, depth + 1)

    def keep(self, container: _Container) -> Collection:
        """Copy only this container, and return what it holds."""
        copy: dict | tuple
        if isinstance(container, dict):
            copy = dict(container)
            self._live += dict.keys(container), dict.values(container)
            self._kept += copy.keys(), copy.values()
        else:
            copy = tuple(container)
            self._live.append(container)
            self._kept.append(copy)
        self._copies.append((container, copy))
        return self._kept[-1]

    def are_unchanged(self) -> bool:
        """Many times quicker to find out than exploring again."""
        return list(map(len, self._live)) == list(map(len, self._kept)) and all(
            map(is_, chain.from_iterable(self._live), chain.from_iterable(self._kept))
        )

    def restore(self) -> None:
        for container, copy in self._copies:
            _refill(container, copy)

    def _parts(self, thing: object) -> Collection:
        if isinstance(thing, tuple):
            return thing
        if isinstance(thing, _Container):
            return self.keep(thing)
        if isinstance(thing, self._leaf_types):
            self.leaves.append(thing)
        elif hasattr(thing, '__dict__'):
            return self._parts(vars(thing))
        return ()


def _refill(container: _Container, content: dict | tuple) -> None:
    if isinstance(container, dict) and isinstance(content, dict):
        if container.keys() != content.keys() or any(
            container[k] is not content[k] for k in content
        ):
            container.clear()
            container.update(content)
    elif len(container) != len(content) or not all(map(is_, container, content)):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(content)


class ModelParts:
    """What to look at in a model. Finding that takes longer than a snapshot, so it is kept."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.parameters: list[torch.Tensor] = list(model.parameters())
        self.modules = list(model.modules())
        self.has_too_much_state = False
        # torch's own layers keep their state in buffers.
        own = [m for m in self.modules if not type(m).__module__.startswith('torch.')]
        self._outermost, self._inner = own[:1], own[1:]
        self._of_inner: ContainerCopies | None = None

    def holdings(self) -> tuple[ContainerCopies, ContainerCopies]:
        """The modules' plain attributes as they are now. Most inner modules never change them."""
        if self._of_inner is None or not self._of_inner.are_unchanged():
            self._of_inner = _attributes_of(self._inner)
        both = _attributes_of(self._outermost), self._of_inner
        self.has_too_much_state = sum(map(len, both)) > _MOST_THINGS
        return both


def _attributes_of(modules: list[torch.nn.Module]) -> ContainerCopies:
    holdings = ContainerCopies(_LEAVES)
    for module in modules:
        holdings.keep(attributes := vars(module))
        if not isinstance(module, DistributedDataParallel):  # DDP lists every buffer again.
            holdings.explore([attributes[name] for name in attributes.keys() - _OF_EVERY_MODULE])
    return holdings


class Snapshot:
    def __init__(self, model: ModelParts, batch: DataBatch) -> None:
        self._model = model
        self._undo: list[Callable[[], object]] = [RngState().restore]
        self._watched = list(model.parameters)
        if not model.has_too_much_state:
            self._keep_flags(model.modules, 'training')
            self._keep_flags(model.parameters, 'requires_grad')
            of_batch = ContainerCopies(_LEAVES)
            of_batch.explore([batch])
            for holdings in (*model.holdings(), of_batch):
                self._keep(holdings)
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

    def _keep_flags(self, owners: Iterable[object], flag: str) -> None:
        self._undo.append(partial(_set_all, owners, flag, list(map(attrgetter(flag), owners))))

    def _keep(self, holdings: ContainerCopies) -> None:
        self._undo.append(holdings.restore)
        for leaf in holdings.leaves:
            if isinstance(leaf, torch.Tensor):
                self._keep_tensor(leaf)
            elif isinstance(leaf, np.ndarray):
                if leaf.size <= _MOST_COPIED and leaf.flags.writeable:
                    self._undo.append(partial(np.copyto, leaf, leaf.copy()))
            elif isinstance(leaf, torch.Generator | np.random.RandomState):
                self._undo.append(partial(leaf.set_state, leaf.get_state()))
            elif isinstance(leaf, np.random.Generator):
                bits = leaf.bit_generator
                self._undo.append(partial(setattr, bits, 'state', bits.state))
            elif isinstance(leaf, random.Random):
                self._undo.append(partial(leaf.setstate, leaf.getstate()))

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


def _write_back(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    if not torch.equal(tensor, copy):  # An expanded tensor would refuse any write.
        tensor.copy_(copy)
