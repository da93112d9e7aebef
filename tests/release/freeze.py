"""Records what a release promises. At the release: python -m tests.release.freeze FOLDER

What it wrote is never edited, and test_release.py holds every later version to it.
"""

import argparse
import inspect
import json
import pkgutil
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

from mmengine.dataset import DefaultSampler, InfiniteSampler

import mmext
from mmext.cli import main
from tests.support.detectors import mix
from tests.support.ranks import as_rank, run_ranks
from tests.support.runs import build
from tests.support.scenes import tiles
from tests.support.toy import numbers_into, toy_config, toy_loader

HOOKS = ('GPUMemory', 'HostMemory', 'OOMReport', 'PhaseTimer', 'HangWatchdog')
# With a seed for each rank, only mmext's own part of the checkpoint has the sampler's seed.
_SHARED = dict(default_scope='mmdet', randomness=dict(seed=None, diff_rank_seed=True))
# Named after the checkpoint that is kept of each.
JOBS = {
    'epoch_1.pth': toy_config(
        dict(type='EpochBasedTrainLoop', max_epochs=3),
        toy_loader('TileSampler', 'AspectRatioBatchSampler'),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', interval=1)),
        custom_hooks=[dict(type=f'{name}Hook') for name in HOOKS],
        **_SHARED,
    ),
    'iter_8.pth': toy_config(
        dict(type='ResumableIterBasedTrainLoop', max_iters=15),
        toy_loader(
            dict(type='MultiDataSampler', dataset_ratio=[1, 2]),
            'MultiDataAspectRatioBatchSampler',
            batch_size=[1, 3],
        ),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=8)),
        **_SHARED,
    ),
}


def arguments(function):
    """Each parameter's name, kind and default."""
    return [
        [p.name, p.kind.name, 'required' if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def names():
    found = {name: getattr(mmext, name) for name in dir(mmext) if name != '__version__'}
    return {
        name: dict(
            module=thing.__module__,
            registry=mmext.registration.EXPORTS.get(name, (None, None))[1],
            arguments=arguments(thing),
            members=[member for member in vars(thing) if not member.startswith('_')],
        )
        for name, thing in found.items()
    }


def modules():
    """The functions and classes that each module defines, documented or not."""
    found = {}
    for module in pkgutil.walk_packages(mmext.__path__, 'mmext.'):
        if not module.name.endswith('__main__'):
            found[module.name] = [
                name
                for name, thing in vars(import_module(module.name)).items()
                if getattr(thing, '__module__', None) == module.name and name[0] != '_'
            ]
    return found


def flags():
    """For each command and each of its flags or positions: default, count and choices."""

    def give_up(parser, argv):
        raise LookupError(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, 'parse_args', give_up):
            main([])
    except LookupError as caught:
        (parser,) = caught.args
    parsers = {'mmext': parser, **parser._subparsers._group_actions[0].choices}
    return {
        command: {
            name: [str(action.default), action.nargs, action.required, list(action.choices or ())]
            for action in parser._actions
            for name in action.option_strings or [action.dest]
            if action.dest != 'command'
        }
        for command, parser in parsers.items()
    }


def orders(folder):
    """The third epoch of each sampler, for seed 7, on the second of three ranks."""
    band = '<VRTRasterBand dataType="Byte" band="1"/>'
    for number in range(4):
        text = f'<VRTDataset rasterXSize="2048" rasterYSize="2048">{band}</VRTDataset>'
        Path(folder, f'{number}.vrt').write_text(text)
    swept = tiles(folder, '*.vrt', tile_size=512, cache=dict(size='8MiB'))
    images = mix(31, 44)
    planned = mmext.MultiDataAspectRatioBatchSampler

    with as_rank(1, 3):
        two_to_one = mmext.MultiDataSampler(images, [2, 1], 7)
        samplers = dict(
            shuffled_tiles=mmext.TileSampler(images, seed=7),
            swept_tiles=mmext.TileSampler(swept, seed=7),
            ratio=two_to_one,
            replacement=mmext.MultiDataSampler(images, [2, 1], 7, replacement=True),
            grouped=mmext.AspectRatioBatchSampler(DefaultSampler(images, seed=7), 4),
            planned=planned(two_to_one, [2, 3]),
            padded=planned(two_to_one, [2, 3], drop_last=False),
            synced=planned(two_to_one, [2, 3], sync_sources=True),
            planned_default=planned(DefaultSampler(images, seed=7), 4),
            planned_infinite=planned(InfiniteSampler(images, seed=7), 4),
        )
    for sampler in samplers.values():
        getattr(sampler, 'sampler', sampler).set_epoch(2)
    return {name: list(sampler) for name, sampler in samplers.items()}


def batches(rank, work_dir, config):
    seen = []
    build(work_dir, config, [numbers_into(seen)]).train()
    return seen


def freeze(folder):
    folder.mkdir()
    facts = dict(names=names(), modules=modules(), flags=flags(), batches={})
    with tempfile.TemporaryDirectory() as scratch:
        facts['orders'] = orders(scratch)
        for name, config in JOBS.items():
            work_dir = Path(scratch, Path(name).stem)
            facts['batches'][name] = run_ranks(batches, 2, work_dir, config)
            shutil.copy(work_dir / name, folder)
            for records in work_dir.glob('*/mmext'):
                shutil.copytree(records, folder / 'run' / records.relative_to(work_dir))
    main(['report', str(folder / 'run'), '--json', '-o', str(folder / 'report.json')])
    report = json.loads((folder / 'report.json').read_text())
    (folder / 'report.json').unlink()
    facts['report'] = {key: value for key, value in report.items() if key != 'log_dir'}
    for name, content in facts.items():
        lines = (f'{json.dumps(key)}: {json.dumps(value)}' for key, value in content.items())
        (folder / f'{name}.json').write_text('{\n' + ',\n'.join(lines) + '\n}\n')


if __name__ == '__main__':
    from tests.release import freeze as importable  # Ranks cannot unpickle from __main__.

    importable.freeze(Path(sys.argv[1]))
