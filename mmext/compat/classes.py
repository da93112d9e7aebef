"""Recognises the classes of optional packages, and puts a mixin before the class that a config names."""

import copyreg
import sys
from collections.abc import Callable
from functools import cache
from typing import TypeVar, cast

Mixin = TypeVar('Mixin')


def loaded_classes(*paths: str) -> tuple[type, ...]:
    """Those of the classes, each given as 'module.Class', whose modules have been imported.

    No object can be an instance of the others. Importing mmdet just to ask would take seconds,
    and fail without compiled mmcv.
    """
    places = (path.rpartition('.') for path in paths)
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in places)
    return tuple(cls for cls in found if cls is not None)


@cache
def with_mixin(own: type, mixin: type, behind: bool = False) -> type:
    """A subclass of ``own``, with its name, whose methods ``mixin`` overrides.

    Unless the mixin has a ``__reduce_ex__``, a copy or a pickle of an object is of the class ``own``
    again, without the attributes that the mixin declares.

    Args:
        behind: The methods of a user's subclass come first, and reach the mixin's through ``super()``.
    """

    def reduce(self: object, protocol: int) -> tuple:
        state = self.__getstate__() if hasattr(self, '__getstate__') else vars(self)
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if name not in vars(mixin)}
        return copyreg._reconstructor, (plain_class(self), object, None), state  # type: ignore[attr-defined]

    bases = (mixin,) if issubclass(mixin, own) else (own, mixin) if behind else (mixin, own)
    namespace = dict(__module__=own.__module__, _plain=getattr(own, '_plain', own))
    namespace['__reduce_ex__'] = vars(mixin).get('__reduce_ex__', reduce)
    return type(own.__name__, bases, namespace)


def mix_in(thing: object, mixin: type[Mixin], behind: bool = False) -> Mixin:
    """Changes the object's class in place and for good, so that references to it stay valid."""
    if not isinstance(thing, mixin):
        own = cast(type, type(thing))
        mixed = with_mixin(own, cast(type, mixin), behind)
        try:
            thing.__class__ = mixed
        except TypeError:
            thing.__class__ = _laid_out_as(own, mixed)
    return cast(Mixin, thing)


@cache
def _laid_out_as(own: type, mixed: type) -> type:
    """Python takes an object's layout from the first base. A Generic's differs from a mixin's."""
    first = type(own.__name__, (own,), {})
    return type(own.__name__, (first, mixed), dict(__module__=own.__module__))


def plain_class(thing: object) -> type:
    """Its class without mmext's mixins."""
    return getattr(type(thing), '_plain', type(thing))


def is_exactly(thing: object, *classes: type) -> bool:
    """Whether it is of one of them, and not of a subclass, with all of that class's methods."""
    return plain_class(thing) in classes and not has_replaced_method(thing)


def has_replaced_method(thing: object) -> bool:
    own = plain_class(thing)
    return any(callable(getattr(own, name, None)) for name in vars(thing))


def overrides(thing: object, method: str, *stock: type) -> bool:
    """Whether a subclass, or a patch by the user, has replaced that method of the stock classes."""
    function = getattr(plain_class(thing), method)
    return not any(function is getattr(one, method) for one in stock) or _is_users(function)


@cache
def _is_users(function: Callable) -> bool:
    package = getattr(function, '__globals__', {}).get('__name__', '').partition('.')[0]
    inner = getattr(function, '__wrapped__', None)
    return package not in ('mmengine', 'torch') or (inner is not None and _is_users(inner))
