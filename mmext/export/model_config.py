"""The part of a config that predicting needs, without its paths and with nothing that runs."""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import cast

from mmengine import registry

from mmext.compat.datasets import leaf_configs
from mmext.core.errors import naming_missing_packages
from mmext.core.nested import dicts_in, flatten
from mmext.core.tokens import without_tokens
from mmext.registry import EXPORTS

_SCOPES = ('mmengine', 'mmcv', 'mmdet', 'mmseg', 'mmrotate', 'mmpretrain', 'mmyolo')
_REGISTRIES = ('MODELS', 'TASK_UTILS', 'TRANSFORMS', 'DATASETS')
# A dataset's options for the data that it was scored on.
_OF_THE_DATA = (
    *('scenes', 'data_root', 'data_prefix', 'ann_file', 'aoi', 'split', 'indices', 'filter_cfg'),
    *('label_field', 'label_crs', 'label_layer', 'class_map', 'cache', 'metainfo'),
)
# These say where a model's first weights came from, or how files are fetched.
_SOURCES = ('init_cfg', 'pretrained', 'teacher_ckpt', 'backend_args', 'file_client_args')
_FILE_OPTION = re.compile(r'ckpt|checkpoint|(^|_)(path|file|dir|url|config)$')
_WORDS = re.compile(r'([\w +-]|(?<=\d)\.(?=\d))*')


def literal_config(text: str) -> dict:
    """The values of MMEngine's copy of a config. It is parsed and not run, so any code is left out."""
    values = {}
    for statement in ast.parse(text).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                with suppress(ValueError):
                    values[name] = _literal(value)
    return values


def _literal(node: ast.AST | None) -> object:
    match node:
        case ast.Call(func=ast.Name(id='dict'), args=[ast.Dict() as content], keywords=[]):
            return _literal(content)
        case ast.Call(func=ast.Name(id='dict'), args=[], keywords=keywords):
            return {keyword.arg: _literal(keyword.value) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_literal, keys), map(_literal, values), strict=True))
        case ast.List(elts=parts) | ast.Tuple(elts=parts):
            return (list if isinstance(node, ast.List) else tuple)(map(_literal, parts))
        case ast.Name(id='inf'):
            return math.inf
    return ast.literal_eval(node)  # type: ignore[arg-type]


def for_predicting(config: Mapping, name: str) -> dict:
    """Raises for a model that needs another file. ``name`` is that of the model's file."""
    loader = config.get('test_dataloader') or config.get('val_dataloader') or {}
    dataset = leaf_configs(loader.get('dataset') or {})[0]
    if (
        'model' not in config
        or not str(dataset.get('type')).endswith('Dataset')
        or ('Raster' not in dataset['type'] and 'scenes' not in dataset)
    ):
        raise ValueError(
            f'{name} does not say how scenes are cut into tiles, as a model that was trained with '
            'a CachedRasterDataset does: give a config that does, as in `mmext predict CONFIG '
            'CHECKPOINT SCENE`'
        )
    model = dict(config['model'])
    if config.get('data_preprocessor'):
        model.setdefault('data_preprocessor', config['data_preprocessor'])
    tiles = {key: value for key, value in dataset.items() if key not in _OF_THE_DATA}
    # A CRS and the names of bands are free text.
    view = {key: tiles.pop(key) for key in ('crs', 'bands') if key in tiles}
    if any(re.search(r'://|^[/~.]|[=@]/', str(part)) for part in flatten(view)):
        raise ValueError(
            without_tokens(f'{name} names a file in {view}: train it with an EPSG code')
        )
    kept: dict = dict(
        default_scope=config.get('default_scope') or 'mmdet',
        model=model,
        test_dataloader=dict(
            batch_size=loader.get('batch_size', 1),
            num_workers=loader.get('num_workers', 0),
            dataset=tiles,
        ),
    )
    kept = cast(dict, _without_files(kept, '', name))
    kept['test_dataloader']['dataset'].update(view)
    return kept


def _without_files(value: object, key: str, name: str) -> object:
    if isinstance(value, Mapping):
        if odd := [k for k in value if not _WORDS.fullmatch(str(k))]:
            raise ValueError(f'{name} has {odd[0]!r} as the name of an option: export it again')
        return {k: _without_files(v, str(k), name) for k, v in value.items() if k not in _SOURCES}
    if isinstance(value, list | tuple):
        return type(value)(_without_files(part, key, name) for part in value)
    if not isinstance(value, str | bytes) or not value:
        return value
    text = str(value)
    if key == 'type' and re.fullmatch(r'(\w+\.)+[A-Z]\w*', text):
        # A pure-Python config states the whole path of a class, which a registry would import.
        scope, last = text.partition('.')[0], text.rpartition('.')[2]
        return f'{scope}.{last}' if scope in _SCOPES else last
    if _FILE_OPTION.search(key) or not _WORDS.fullmatch(text):
        raise ValueError(
            f'{name} has {key}={without_tokens(text)!r}, which may name another file, so it cannot '
            'stand alone. If you trust it, give its config too, as in `mmext predict CONFIG '
            'CHECKPOINT SCENE`.'
        )
    return value


def refuse_foreign_code(config: Mapping, name: str) -> None:
    """A registry imports any ``type`` that it does not know, and the package of any scope."""
    parts = list(dicts_in(dict(config)))
    types = {part['type'] for part in parts if isinstance(part.get('type'), str)}
    scopes = {config['default_scope'], *(part['_scope_'] for part in parts if part.get('_scope_'))}
    scopes |= {kind.partition('.')[0] for kind in types if '.' in kind}
    if foreign := sorted(map(str, scopes - set(_SCOPES))):
        raise ValueError(
            f'{name} needs the toolbox {foreign[0]!r}: give its config too, if you trust it'
        )
    with naming_missing_packages(name):
        known = {*EXPORTS, *(kind for scope in scopes for kind in _registered(scope))}
    # Operators are in no registry, and neither are the kinds that a class tells apart by itself.
    operators = {part.get('type') for part in dicts_in([one.get('roi_layer') for one in parts])}
    for kind in sorted(types):
        is_plain = '.' not in kind and (kind in operators or kind.islower())
        is_known = is_plain or kind.rpartition('.')[2] in known
        if not is_known or ('.' not in kind and find_spec(kind)):
            raise ValueError(
                f'{name} needs the class {kind!r}, which no toolbox has, and a model imports nothing. '
                'Name its module to predict, as in --cfg-options custom_imports.imports=MODULE. To '
                'train on, give the model as the load_from of a config that imports it.'
            )


def _registered(scope: str) -> Iterator[str]:
    module = registry if scope in ('mmengine', 'mmcv') else import_module(f'{scope}.registry')
    import_module('mmcv.cnn')
    for name in _REGISTRIES:
        for table in (getattr(module, name), getattr(registry, name)):
            table.import_from_location()
            yield from table.module_dict
