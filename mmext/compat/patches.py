"""Patches of other packages' attributes that can be undone. Prefer ``classes.mix_in``."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


class Patches(ExitStack):
    """Leaving it as a context, or calling ``close()``, undoes its patches, newest first."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute, also on an object that guards it with ``__setattr__``."""
        assign = setattr if isinstance(owner, type) else object.__setattr__
        if name in vars(owner):
            self.callback(assign, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        assign(owner, name, value)

    def set_variable(self, name: str, value: str) -> None:
        """Set a variable of the environment."""
        if name in os.environ:
            self.callback(os.environ.update, {name: os.environ[name]})
        else:
            self.callback(os.environ.pop, name)
        os.environ[name] = value

    def wrap(self, owner: object, name: str, around: Callable) -> None:
        """Make ``owner.name(...)`` call ``around(original, ...)``."""
        original = getattr(owner, name)

        @wraps(original)
        def wrapper(*args: object, **kwargs: object) -> object:
            return around(original, *args, **kwargs)

        self.set(owner, name, wrapper)

    def enclose(
        self, owner: object, name: str, context: Callable[[], AbstractContextManager]
    ) -> None:
        """Make ``owner.name(...)`` run within ``context()``."""

        def around(original: Callable, *args: object, **kwargs: object) -> object:
            with context():
                return original(*args, **kwargs)

        self.wrap(owner, name, around)


# For patches of a class, which last as long as the process.
process_patches = Patches()


class _ModelStep:
    def __init__(self, model: 'nn.Module', name: str, around: Callable) -> None:
        self._model, self._name, self._call = model, name, partial(around, getattr(model, name))

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple:
        """If a hook copies the model, the copy gets its own method, and does not run the original."""
        return getattr, (self._model, self._name)


def around_model_step(model: 'nn.Module', name: str, around: Callable) -> Patches:
    """Within the block, ``model.name(...)`` calls ``around(original, ...)``."""
    patches = Patches()
    if hasattr(model, name):
        patches.set(model, name, _ModelStep(model, name, around))
    return patches
