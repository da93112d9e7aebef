"""Moves what ``full_init`` does to one of MMEngine's datasets from one process to another."""

import inspect
import os
import pickle
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType, ModuleType

import numpy as np
from mmengine.dataset import BaseDataset

from mmext.core.errors import CannotShare
from mmext.core.protocols import DependsOn, Index

_RECORDS = ('data_bytes', 'data_address')
_PLAIN = Mapping | list | tuple | set | str | int | float | None
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ('stdlib', 'purelib', 'platlib'))
_TOOLBOXES = ('mmengine', 'mmdet', 'mmext', 'mmseg', 'torch')


def options_of(dataset: BaseDataset) -> dict[str, object]:
    """Everything that a dataset's records can depend on, taken before its ``full_init``."""
    # A config or a script may have set these on the class, where no source file shows them.
    inherited = {name: value for name, value in _class_attributes(dataset) if name.isupper()}
    attributes = {name: value for name, value in vars(dataset).items() if name != 'pipeline'}
    return user_globals(type(dataset)) | inherited | attributes


def read_records(dataset: BaseDataset, depends_on: DependsOn) -> Index:
    """Run ``full_init``, and return the attributes that it has set or changed."""
    for path in _named_paths(dataset):
        depends_on(path)
    before = {name: _fingerprint(value) for name, value in vars(dataset).items()}
    on_class = [_fingerprint(value) for _, value in _class_attributes(dataset)]
    in_modules = _globals_fingerprint(dataset)
    type(dataset).full_init(dataset)

    state = {
        name: value
        for name, value in vars(dataset).items()
        if name not in before or _fingerprint(value) != before[name]
    }
    if 'pipeline' in state or on_class != [_fingerprint(v) for _, v in _class_attributes(dataset)]:
        raise CannotShare('reading them changes the pipeline or the class')
    if in_modules != _globals_fingerprint(dataset):
        raise CannotShare('reading them changes a global variable')
    if not before.keys() <= vars(dataset).keys():
        raise CannotShare('reading them deletes an attribute')
    bulk = [name for name in _RECORDS if isinstance(state.get(name), np.ndarray)]
    return Index({name: state.pop(name) for name in bulk}, state)


def _class_attributes(dataset: BaseDataset) -> Iterator[tuple[str, object]]:
    for owner in reversed(type(dataset).__mro__):
        for name, value in vars(owner).items():
            if isinstance(value, _PLAIN) and not name.startswith('__'):
                yield name, value


def _fingerprint(value: object) -> bytes | int:
    try:
        return pickle.dumps(value)
    except Exception:  # Such as a lambda in a pipeline.
        return id(value)


def _globals_fingerprint(dataset: BaseDataset) -> dict[str, bytes | int]:
    return {name: _fingerprint(value) for name, value in user_globals(type(dataset)).items()}


def _named_paths(dataset: BaseDataset) -> Iterator[str]:
    """A dataset may read these through a C library, or only look at which files a folder has."""
    for name, value in vars(dataset).items():
        if name == 'data_prefix' and isinstance(value, Mapping):
            yield from (path for path in value.values() if path and os.path.isdir(path))
        elif isinstance(value, str | os.PathLike) and name != 'data_root' and value:
            path = os.fspath(value)
            if os.path.exists(path) or (name == 'ann_file' and '://' in path):
                yield path


def user_globals(kind: type) -> dict[str, object]:
    """The globals that the class uses, directly or through the user's functions and objects."""
    waiting: list[tuple[str, object]] = [('', kind)]
    found, visited = {}, set()
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, FunctionType | type):
            if value not in visited:
                visited.add(value)
                waiting += _named_by(value, kind)
        elif not isinstance(value, ModuleType):
            found[name] = value
            waiting.append(('', type(value)))
    return dict(sorted(found.items()))


def _named_by(code: FunctionType | type, kind: type) -> Iterator[tuple[str, object]]:
    """The values that a class or function names. Yields nothing for a library's code."""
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
        names, namespace = sorted(set(_names(code.__code__))), code.__globals__
        modules = [m for name in names if isinstance(m := namespace.get(name), ModuleType)]
        for scope in (namespace, *(vars(module) for module in modules if _is_users(module, kind))):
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
    """Whether it is the user's code: not installed, or in the same package as ``kind``."""
    scope = thing.__globals__ if isinstance(thing, FunctionType) else vars(thing)
    package = str(scope.get('__name__')).partition('.')[0]
    is_installed = (scope.get('__file__') or _LIBRARIES[0]).startswith(_LIBRARIES)
    is_same_package = package == kind.__module__.partition('.')[0]
    return package not in _TOOLBOXES and (is_same_package or not is_installed)
