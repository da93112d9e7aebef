"""The one way in which mmext changes an object of another package, and undoes the change."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps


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


# For patches of a class, which last as long as the process.
process_patches = Patches()
