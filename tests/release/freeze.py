"""Records what a release promises. At the release: python -m tests.release.freeze FOLDER

What it wrote is never edited, and test_release.py holds every later version to it.
"""

import argparse
import inspect
import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch
from mmengine.config import Config
from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.registry import MODELS
from shapely import box

import mmext
from mmext.cli import main
from mmext.core.errors import JobStopped
from mmext.engine.runner_options import Resilience
from mmext.inference import tasks
from mmext.monitor.records import liveness
from tests.engine.jobs import EPOCHS, job, saving, train
from tests.support.detectors import mix
from tests.support.faults import FragileNet, fault, with_faults
from tests.support.ranks import as_rank, run_ranks
from tests.support.runs import build
from tests.support.scenes import tiles, write_blank_scenes, write_labels
from tests.support.spots import BrightSpots, config_for, orchard, painted, write_part
from tests.support.toy import numbers_into, toy_config, toy_loader

HOOKS = ('GPUMemory', 'HostMemory', 'OOMReport', 'PhaseTimer', 'HangWatchdog')
# With a seed for each rank, only mmext's own part of the checkpoint has the sampler's seed.
_SHARED = dict(default_scope='mmdet', randomness=dict(seed=None, diff_rank_seed=True))
# The jobs of release 0.1.0, named after the checkpoint that is kept of each.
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
STOPPED = saving(job(EPOCHS, model=dict(type='NoisyNet'), resilience={}), interval=1)


@MODELS.register_module(force=True)
class NoisyNet(FragileNet):
    """For one seed, Dropout's mask depends on the version of torch, and torch.rand does not."""

    def __init__(self):
        super().__init__()
        self.layers[2] = torch.nn.Identity()
        self.layers[2].register_forward_hook(lambda _, inputs, x: x * torch.rand_like(x))


def arguments(function):
    """Each parameter's name, kind and default."""
    return [
        [p.name, p.kind.name, 'required' if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def names():
    """The public names, all of which the user docs show."""
    return {
        name: dict(
            registry=mmext.registry.EXPORTS.get(name, (None, None))[1],
            arguments=arguments(getattr(mmext, name)),
        )
        for name in dir(mmext)
        if name != '__version__'
    }


def options():
    """What a config may say beside the arguments of classes."""
    bases = sorted(
        path.stem for path in Path(mmext.base_config('small_objects')).parent.glob('[!_]*.py')
    )
    return dict(resilience=asdict(Resilience()), base_configs=bases)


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
    write_blank_scenes(Path(folder), 4, 2048)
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


def stopped(rank, work_dir):
    """STOPPED, through a bad step and a stop within an accumulation."""
    liveness._place = lambda: 'a machine'
    faults = fault('spoil', 2, how='pixels'), fault('signal_rank', 8, rank=1, name='SIGTERM')
    with suppress(JobStopped):
        train(rank, work_dir, with_faults(STOPPED, *faults))


def resumed(rank, work_dir, config=STOPPED):
    liveness._place = lambda: 'a machine'
    outcome = train(rank, work_dir, config | dict(resume=True))
    return dict(batches=outcome.batches, rates=outcome.rates, state=outcome.state)


@MODELS.register_module(force=True)
class TrainedSpots(BrightSpots):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs, data_samples, mode):
        is_training = mode == 'loss'
        return (
            dict(loss=self.weight**2)
            if is_training
            else super().forward(inputs, data_samples, mode)
        )


def spots_job():
    """Writes two scenes into the working directory. Only the brighter trees of each are labelled."""
    trees = orchard(240)
    for name, col in (('a', 0), ('b', 120)):
        write_part(Path(f'in/{name}.tif'), painted(trees, 240, 240), col, 0, 120, 240)
        os.utime(f'in/{name}.tif', (1e9, 1e9))  # The journal knows a scene by its size and time.
    write_labels(Path('trees.json'), [box(*place) for place, level in trees.items() if level > 180])
    config = config_for('.', scenes='in', ann_file='trees.json', overlap=24)
    loader = config['test_dataloader']
    return config | dict(
        custom_imports=None,
        runner_type='ResilientRunner',
        model=dict(type='TrainedSpots'),
        train_dataloader=loader | dict(dataset=loader['dataset'] | dict(test_mode=False)),
        train_cfg=dict(by_epoch=True, max_epochs=1),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
        val_dataloader=loader,
        val_cfg={},
        val_evaluator=dict(type='SceneF1Metric'),
    )


def predict(config, checkpoint, output, **more):
    with mock.patch.object(tasks, '_TASK_PIXELS', 4 * 64**2):
        mmext.predict_scenes(Config(config), checkpoint, 'in', output, **more)


def freeze_mapping(folder):
    def interrupt(done, total):
        if done >= total // 2:
            raise KeyboardInterrupt

    config = spots_job()
    build('spots', config).train()
    checkpoint = shutil.copy('spots/epoch_1.pth', folder / 'spots.pth')
    predict(config, checkpoint, folder / 'map.csv')
    with suppress(KeyboardInterrupt):
        predict(config, checkpoint, 'map.csv', progress=interrupt)
    shutil.copytree('map.csv.resume', folder / 'map.csv.resume')
    meta = torch.load(checkpoint, weights_only=False)['meta']
    return {key: meta[key] for key in ('mmext_score_thr', 'mmext_imagery')}


def freeze(folder):
    folder.mkdir()
    facts = dict(names=names(), options=options(), flags=flags())
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        facts['orders'], facts['meta'] = orders(scratch), freeze_mapping(folder)
        run_ranks(stopped, 2, run := Path(scratch, 'run'))
        shutil.copy(run / 'step_9.pth', folder)
        facts['resumed'] = dict(enumerate(run_ranks(resumed, 2, run)))
        for records in run.glob('*/mmext'):
            shutil.copytree(records, folder / 'run' / records.relative_to(run))
        main(['report', str(folder / 'run'), '--json', '-o', 'report.json'])
        report = json.loads(Path('report.json').read_text())
    facts['report'] = {key: value for key, value in report.items() if key != 'log_dir'}
    for name, content in facts.items():
        lines = (f'{json.dumps(str(key))}: {json.dumps(value)}' for key, value in content.items())
        (folder / f'{name}.json').write_text('{\n' + ',\n'.join(lines) + '\n}\n')


if __name__ == '__main__':
    from tests.release import freeze as importable  # Ranks cannot unpickle from __main__.

    importable.freeze(Path(sys.argv[1]).absolute())
