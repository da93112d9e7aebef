"""The global variables that a user's dataset class refers to."""

import inspect
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType, ModuleType

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ('stdlib', 'purelib', 'platlib'))
_TOOLBOXES = ('mmengine', 'mmdet', 'mmext', 'mmseg', 'torch')


def user_globals(kind: type) -> dict[str, object]:
    """The values that it names, itself or through the user's own functions, classes and objects."""
    waiting: list[tuple[str, object]] = [('', kind)]
    found, seen = {}, set()
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, FunctionType | type):
            if value not in seen:
                seen.add(value)
                waiting += _named_by(value, kind)
        elif not isinstance(value, ModuleType):
            found[name] = value
            waiting.append(('', type(value)))
    return dict(sorted(found.items()))


def _named_by(code: FunctionType | type, kind: type) -> Iterator[tuple[str, object]]:
    """Nothing, if it is not the user's."""
    if isinstance(code, type):
        for owner in code.__mro__:
            # A class from a script that runpy has run may have no module.
            if (module := inspect.getmodule(owner)) and not _is_users(module, kind):
                continue
            for name, member in vars(owner).items():
                member = _function_of(member)
                is_pythons = name.startswith(('__', '_abc_')) or hasattr(type(member), '__get__')
                if isinstance(member, FunctionType) or not is_pythons:
                    yield f'{owner.__module__}.{owner.__qualname__}.{name}', member
    elif _is_users(code, kind):
        names, own = sorted(set(_names(code.__code__))), code.__globals__
        modules = [m for name in names if isinstance(m := own.get(name), ModuleType)]
        for scope in (own, *(vars(module) for module in modules if _is_users(module, kind))):
            for name in (name for name in names if name in scope and not name.startswith('__')):
                yield f'{scope.get("__name__")}.{name}', _function_of(scope[name])
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is still empty.
                yield f'{code.__module__}.{code.__qualname__}.{name}', cell.cell_contents


def _function_of(member: object) -> object:
    """The function behind a property or a decorator. Anything else is returned as it is."""
    if isinstance(member, property | cached_property):
        member = member.fget if isinstance(member, property) else member.func
    elif isinstance(member, classmethod | staticmethod):
        member = member.__func__
    is_wrapper = callable(member) and not isinstance(member, type)
    return inspect.unwrap(member) if is_wrapper else member  # type: ignore[arg-type]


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
