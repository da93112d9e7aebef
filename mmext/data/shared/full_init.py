"""Moves what ``full_init`` does to one of MMEngine's datasets from one process to another."""

import os
import pickle
from collections.abc import Iterator, Mapping

import numpy as np
from mmengine.dataset import BaseDataset

from mmext.core.errors import CannotShare
from mmext.core.index import DependsOn, Index

from .user_globals import user_globals

_RECORDS = ('data_bytes', 'data_address')
_PLAIN = Mapping | list | tuple | set | str | int | float | None


def options_of(dataset: BaseDataset) -> dict[str, object]:
    """All that a dataset's records can follow from, before its ``full_init``."""
    # A config or a script may have set these on the class, where no source file shows them.
    inherited = {name: value for name, value in _class_attributes(dataset) if name.isupper()}
    own = {name: value for name, value in vars(dataset).items() if name != 'pipeline'}
    return user_globals(type(dataset)) | inherited | own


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


def adopt_records(dataset: BaseDataset, index: Index) -> None:
    vars(dataset).update(index.state, **index.arrays)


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
