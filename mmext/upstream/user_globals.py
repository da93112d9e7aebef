"""The global variables that a user's dataset class refers to."""

import inspect
import pickle
import sysconfig
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType, ModuleType

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ('stdlib', 'purelib', 'platlib'))
_TOOLBOXES = ('mmengine', 'mmdet', 'mmext', 'mmseg', 'torch')


def user_globals(kind: type) -> dict[str, object]:
    """The values that its methods name, themselves or through the user's own functions."""
    owners = [own for own in kind.__mro__ if own.__module__.partition('.')[0] not in _TOOLBOXES]
    members = (_function_of(one) for own in owners for one in vars(own).values())
    waiting = [one for one in members if isinstance(one, FunctionType) and _is_users(one, kind)]
    found, seen = {}, set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if function in seen or not isinstance(function, FunctionType):
            continue
        seen.add(function)
        names, own = sorted(set(_names(function.__code__))), function.__globals__
        modules = [m for name in names if isinstance(m := own.get(name), ModuleType)]
        for scope in (own, *(vars(module) for module in modules if _is_users(module, kind))):
            for name in (name for name in names if name in scope and not name.startswith('__')):
                if not callable(value := scope[name]) and _can_be_pickled(value):
                    found[f'{scope.get("__name__")}.{name}'] = value
                elif isinstance(value, FunctionType) and _is_users(value, kind):
                    waiting.append(value)
    return dict(sorted(found.items()))


def _function_of(member: object) -> object:
    if isinstance(member, property | cached_property):
        return member.fget if isinstance(member, property) else member.func
    return getattr(member, '__func__', member)


def _can_be_pickled(value: object) -> bool:
    try:
        return bool(pickle.dumps(value))
    except Exception:  # Such as a module or a table of lambdas, which are code.
        return False


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in (one for one in code.co_consts if isinstance(one, CodeType)):
        yield from _names(inner)


def _is_users(thing: FunctionType | ModuleType, kind: type) -> bool:
    """It is not installed, or it is in the same package as the class."""
    scope = thing.__globals__ if isinstance(thing, FunctionType) else vars(thing)
    package = str(scope.get('__name__')).partition('.')[0]
    is_installed = (scope.get('__file__') or _LIBRARIES[0]).startswith(_LIBRARIES)
    is_own = package == kind.__module__.partition('.')[0]
    return package not in _TOOLBOXES and (is_own or not is_installed)
