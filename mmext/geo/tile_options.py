"""Checks of a dataset's options, which would otherwise fail far from their cause."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np

from mmext.core.options import share, true_or_false
from mmext.core.tokens import without_tokens

from .io.scene_names import FilePattern

_FILTERS = ('filter_empty_gt', 'min_size', 'filter_nodata', 'empty_ratio')
_PREFIX = "a dict, as in dict(img='images')"
_PATH = str, os.PathLike
# For each option, the types that it takes besides None, and their description for an error.
OptionTypes = Mapping[str, tuple[tuple[type, ...], str]]
TILE_OPTIONS: OptionTypes = dict(
    ann_file=(_PATH, "a path, a pattern such as 'labels/{stem}.json', or a list of those"),
    aoi=((*_PATH, FilePattern), "one path, or a pattern such as 'areas/{stem}.json'"),
    split=((Mapping,), "a dict, as in dict(part='train', val=0.2, seed=0)"),
    class_map=((Mapping,), "a dict, as in {'Oak': 'tree'}"),
    data_root=(_PATH, 'one path'),
    data_prefix=((Mapping,), _PREFIX),
    label_field=((str,), "a field's name"),
    label_layer=((str, int), "a layer's name"),
    filter_cfg=((Mapping,), 'a dict, as in dict(filter_empty_gt=True)'),
)


def check_types(known: OptionTypes, options: Mapping) -> None:
    for name, (types, words) in known.items():
        value = options.get(name)
        parts = value if name == 'ann_file' and isinstance(value, list | tuple) else [value]
        if value is not None and not all(isinstance(part, types) for part in parts):
            raise ValueError(without_tokens(f'{name}={value!r} must be {words}'))
    if not isinstance((prefix := options.get('data_prefix') or {}).get('img', ''), _PATH):
        raise ValueError(f'data_prefix={prefix!r} must be {_PREFIX}')


def check_filters(filters: Mapping) -> None:
    if unknown := set(filters) - set(_FILTERS):
        raise ValueError(f'filter_cfg has {sorted(unknown)}, but its keys are {_FILTERS}')
    for name in ('filter_empty_gt', 'filter_nodata'):
        true_or_false(filters.get(name) or False, f'filter_cfg.{name}')
    ratio = filters.get('empty_ratio') or 0
    if share(ratio, 'filter_cfg.empty_ratio') and filters.get('filter_empty_gt'):
        raise ValueError(
            f'filter_cfg has empty_ratio={ratio}, but filter_empty_gt=True would leave no empty '
            'tile: give only one of them'
        )
    if not isinstance(size := filters.get('min_size', 0), Real):
        raise ValueError(f'filter_cfg.min_size={size!r} must be a number of pixels')


def check_classes(classes: object) -> None:
    if classes is None:
        return
    if isinstance(classes, str) or not isinstance(classes, Sequence | np.ndarray):
        raise ValueError(
            f"classes must be a tuple of class names, not {classes!r}: write classes=('tree',)"
        )
    if twice := [name for name, count in Counter(map(str, classes)).items() if count > 1]:
        raise ValueError(f'classes={tuple(classes)} lists {twice} twice: name each class once')
