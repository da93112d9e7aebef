"""The values of a config that decide what is trained, and the edits that weights cannot follow."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from mmengine.optim import BaseOptimWrapper, OptimWrapperDict

from mmext.core.errors import check_format
from mmext.core.protocols import Stateful
from mmext.core.tokens import without_tokens

KEY, _VERSION = 'mmext_settings', 1
# In the order in which changes are listed.
SECTIONS = 'optim_wrapper param_scheduler auto_scale_lr train_cfg model train_dataloader'.split()  # noqa: SIM905
_OF_THE_LOADER = ('batch_size', 'sampler', 'batch_sampler', 'dataset')

Settings = dict[str, str]  # As in {'optim_wrapper.optimizer.lr': '0.01'}.
# These options of a model give its weights their meaning, even where all shapes stay the same.
_MEANING = {
    *('anchor_generator', 'bbox_coder', 'strides', 'dilations', 'out_indices', 'start_level'),
    *('style', 'num_heads', 'mean', 'std', 'bgr_to_rgb', 'rgb_to_bgr'),
}
# Under these, any edit only changes how the same weights are trained or used.
_FREE = ('train_cfg', 'test_cfg', 'init_cfg', 'norm_cfg', 'batch_augments', 'loss', 'semi_')
# These options of an optimizer decide what it keeps for each parameter.
_STATE = ('type', 'amsgrad', 'centered')


class Change(NamedTuple):
    key: str
    old: str | None  # None if it was not set.
    new: str | None

    @property
    def parts(self) -> list[str]:
        return self.key.split('.')

    def __str__(self) -> str:
        old, new = (_shortened(text) if text else 'not set' for text in self[1:])
        return f'{self.key} was {old} and is now {new}'


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else f'{text[:50]} ... {text[-25:]}'


def settings_of(config: Mapping) -> Settings:
    sections = {name: config.get(name) for name in SECTIONS}
    if isinstance(loader := sections['train_dataloader'], Mapping):
        sections['train_dataloader'] = {key: loader.get(key) for key in _OF_THE_LOADER}
    if isinstance(sections['param_scheduler'], Mapping) and 'type' in sections['param_scheduler']:
        sections['param_scheduler'] = [sections['param_scheduler']]
    return dict(item for name, value in sections.items() for item in _flat(name, value))


def _flat(key: str, value: object) -> Iterator[tuple[str, str]]:
    value = _as_config(value)
    if isinstance(value, Mapping):
        for name in value:
            if name != '_scope_':
                yield from _flat(f'{key}.{name}', value[name])
    elif isinstance(value, list | tuple) and not _is_plain(value):
        for number, item in enumerate(value):
            yield from _flat(f'{key}.{number}', item)
    elif key.endswith('.type'):  # A name with or without its scope, or the class itself.
        yield key, getattr(value, '__name__', str(value).rpartition('.')[2])
    elif value is not None and (text := _text(value)) != '[]':
        yield key, without_tokens(text)


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | os.PathLike | None)


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return f'[{", ".join(map(_text, value))}]'
    if isinstance(value, str | os.PathLike):
        return repr(str(value))
    # The text of any other object may hold its address, which differs from run to run.
    is_number = isinstance(value, int | float | None)
    return str(value) if is_number else getattr(value, '__name__', type(value).__name__)


def _as_config(value: object) -> object:
    """A Runner also takes an optimizer and schedules that have been built."""
    if isinstance(value, OptimWrapperDict):
        return dict(value.items())
    if isinstance(value, BaseOptimWrapper):
        return dict(type=type(value), optimizer=value.optimizer)
    if isinstance(value, torch.optim.Optimizer):
        return dict(type=type(value), groups=[dict(g, params=None) for g in value.param_groups])
    if isinstance(value, Stateful) and hasattr(value, 'by_epoch'):  # A scheduler.
        return dict(value.state_dict(), type=type(value))
    return value


def put_settings(meta: dict, settings: Settings, parameters: dict[str, list[str]]) -> None:
    meta[KEY] = dict(version=_VERSION, values=settings, parameters=parameters)


def stored_settings(checkpoint: Mapping) -> Settings | None:
    """None if the checkpoint does not tell."""
    meta = checkpoint.get('meta', {})
    if KEY in meta:
        check_format(meta[KEY]['version'], _VERSION, "the checkpoint's record of its settings")
        return meta[KEY]['values']
    # After a resume by the stock Runner, the message hub has the config whose rates are in force.
    text = checkpoint.get('message_hub', {}).get('runtime_info', {}).get('cfg') or meta.get('cfg')
    config: dict = dict(inf=math.inf)
    with suppress(SyntaxError, NameError):  # The config held objects, which its text only names.
        exec(text or '', config)
    return settings_of(config) if config.get('optim_wrapper') else None


def stored_parameters(checkpoint: Mapping) -> dict[str, list[str]]:
    """For each optimizer, the names of its parameters. Empty if the checkpoint does not tell."""
    return checkpoint['meta'].get(KEY, {}).get('parameters', {})


def changes_between(old: Settings | None, new: Settings) -> list[Change]:
    if old is None:
        return []
    changes = [Change(k, old.get(k), new.get(k)) for k in new | old if old.get(k) != new.get(k)]
    return sorted(changes, key=lambda change: SECTIONS.index(change.parts[0]))


def classes_of(metainfo: Mapping | list | None) -> list:
    """A concat whose parts differ has a list of their metainfos, and goes by the first."""
    first = metainfo[0] if isinstance(metainfo, list) and metainfo else metainfo
    return list(first.get('classes') or ()) if isinstance(first, Mapping) else []


def why_not_resumable(
    checkpoint: Mapping, model: torch.nn.Module, classes: list, changes: Sequence[Change]
) -> str | None:
    trained = classes_of(checkpoint['meta'].get('dataset_meta'))
    return (
        _other_classes(trained, classes)
        or _other_weights(checkpoint['state_dict'], model)
        or next((f'is of another model: {c}' for c in changes if _changes_meaning(c)), None)
        or (_other_optimizer(changes) if 'optimizer' in checkpoint else None)
    )


def _other_classes(trained: list, classes: list) -> str | None:
    """A class may get a new name, but not another's place."""
    if not (trained and classes):
        return None
    if len(trained) != len(classes):
        return f'was trained on {len(trained)} classes, and the config has {len(classes)}'
    for place, (old, new) in enumerate(zip(trained, classes, strict=True)):
        if old != new and (old in classes or new in trained):
            return f'has {old!r} as class {place}, and the config has {new!r}'
    return None


def _other_weights(stored: Mapping, model: torch.nn.Module) -> str | None:
    stored = {key.removeprefix('module.'): value for key, value in stored.items()}
    own = model.state_dict()
    for name, parameter in model.named_parameters():
        if name in own and name not in stored:
            return f'is of another model: it has no {name}'
        if name in own and stored[name].shape != parameter.shape:
            shapes = f'{tuple(stored[name].shape)} and not {tuple(parameter.shape)}'
            return f'is of another model: its {name} has the shape {shapes}'
    spare = (key for key in stored if key not in own and key.endswith(('.weight', '.bias')))
    return next((f'is of another model: it also has {key}' for key in spare), None)


def _changes_meaning(change: Change) -> bool:
    section, *parts = change.parts
    if section != 'model' or any(part.startswith(_FREE) for part in parts):
        return False
    is_replaced = change.parts[-1] == 'type' and change.old and change.new
    return bool(is_replaced or _MEANING.intersection(parts))


def _other_optimizer(changes: Sequence[Change]) -> str | None:
    for change in changes:
        is_state = change.parts[-2:-1] == ['optimizer'] and change.parts[-1] in _STATE
        if is_state and (change.old or 'False') != (change.new or 'False'):
            return f'has the state of another kind of optimizer: {change}'
    return None
