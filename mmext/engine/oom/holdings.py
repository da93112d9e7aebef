"""The containers that can be reached from some objects, with what each holds."""

import logging
from collections import deque
from collections.abc import Collection, Iterable
from itertools import chain
from operator import is_
from types import FunctionType, MethodType, ModuleType

import torch
from mmengine.config import ConfigDict
from mmengine.utils import ManagerMixin

from mmext.compat.classes import loaded_classes

_DEPTH = 8  # Enough for the boxes of a video's frames.
_MOST_ITEMS = 1000  # A larger container is copied, but not looked into.
_IMMUTABLE = frozenset((type(None), bool, int, float, str, torch.device, torch.dtype))
_NOT_STATE = (
    *(torch.nn.Module, ConfigDict, ManagerMixin, logging.Logger),
    *(type, ModuleType, FunctionType, MethodType),
)
_Container = dict | list | set | deque


class Holdings:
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
