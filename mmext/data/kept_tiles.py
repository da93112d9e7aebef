"""Lets a resumed job keep its tiles: the "tiling" of docs/records.md.

Datasets join their files into surfaces unless told otherwise, and a job may have begun without
that. The Runner builds them before it reads the checkpoint, so such a job's are built again.
"""

import copy
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from mmengine.runner import Runner

from mmext.compat.datasets import leaf_configs, leaves
from mmext.compat.runners import Mode, built_datasets, loader_config, rebuild_loader
from mmext.compat.stock_runner import at_every_run, run_actions
from mmext.core.errors import check_format

# The record is kept in the message hub, because every Runner saves that with each checkpoint.
KEY = 'mmext/tiling'
FORMAT = 1
_MODES: tuple[Mode, ...] = ('train', 'val')


@runtime_checkable
class JoinsFiles(Protocol):
    mosaic: bool
    states_mosaic: bool

    def has_surfaces(self) -> bool: ...


def keep_tiles_of_every_run() -> None:
    at_every_run('after_load', _after_stock_load)
    at_every_run('before_train', _save)


def _tiled(runner: Runner, mode: Mode) -> dict[int, JoinsFiles]:
    """By their place among the leaves of the mode's dataset."""
    dataset = built_datasets(runner).get(mode)
    parts = enumerate(() if dataset is None else leaves(dataset))
    return {place: part for place, part in parts if isinstance(part, JoinsFiles)}


def _save(runner: Runner) -> None:
    train, val = ([part.mosaic for part in _tiled(runner, mode).values()] for mode in _MODES)
    if train:
        runner.message_hub.update_info(KEY, dict(format=FORMAT, train=train, val=val))


def stored_tiling(checkpoint: Mapping) -> dict:
    """Empty for a checkpoint without the record."""
    return checkpoint.get('message_hub', {}).get('runtime_info', {}).get(KEY, {})


def _after_stock_load(runner: Runner) -> None:
    is_resumed = 'train' in built_datasets(runner) and runner.iter
    if is_resumed and keep_tiles(runner, runner.message_hub.get_info(KEY, {})):
        run_actions(runner, 'before_run')


def keep_tiles(runner: Runner, record: Mapping) -> bool:
    """Follows a resumed checkpoint's record. Returns whether any dataset was built again."""
    if not _tiled(runner, 'train'):
        return False
    if record:
        check_format(record['format'], FORMAT, "the checkpoint's record of its tiling")
    runner.val_loop  # noqa: B018  This builds it.
    rebuilt = [_keep(runner, mode, record.get(mode) or record.get('train', [])) for mode in _MODES]
    return any(rebuilt)


def _keep(runner: Runner, mode: Mode, joined: list[bool]) -> bool:
    tiled = _tiled(runner, mode)
    if len(joined) != len(tiled):  # The config has gained or lost a dataset.
        joined = [any(joined)] * len(tiled)
    apart = {
        place: part
        for (place, part), was_joined in zip(tiled.items(), joined, strict=True)
        if part.mosaic and not (was_joined or part.states_mosaic)
    }
    for part in apart.values():
        part.mosaic = False
    if not any(part.has_surfaces() for part in apart.values()):
        return False

    config, count = loader_config(runner, mode), len(list(leaves(built_datasets(runner)[mode])))
    if not (_is_config(config) and len(leaf_configs(config['dataset'])) == count):
        raise ValueError(
            f'the resumed job was cut into tiles file by file, but the dataset of {mode}_dataloader '
            'now joins its files, and is no config that could be built again: give it mosaic=False '
            'to keep the tiles, or mosaic=True to go on with new ones'
        )
    config = copy.deepcopy(config)
    options = leaf_configs(config['dataset'])
    for place in apart:
        options[place]['mosaic'] = False
    runner.logger.info(
        f'The resumed job was cut into tiles file by file, so {mode}_dataloader keeps those tiles. '
        'Give its dataset mosaic=True to have tiles cross the edges of files.'
    )
    rebuild_loader(runner, mode, config)
    return True


def _is_config(options: object) -> bool:
    """Whether a loader or a wrapper holds no dataset that has been built already."""
    if not isinstance(options, Mapping):
        return False
    parts = [options['dataset']] if 'dataset' in options else options.get('datasets', ())
    return all(map(_is_config, parts))
