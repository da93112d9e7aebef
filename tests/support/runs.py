"""Runners for tests. This file needs mmengine alone."""

import json
import time
import uuid
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, METRICS, MODELS, RUNNERS
from mmengine.runner import loops
from mmengine.visualization import Visualizer

from mmext.dist.rank_setup import setting_up_rank
from mmext.engine.base_runner import BaseRunner
from mmext.monitor.records import record_files


def build(work_dir, config, hooks=()):
    config = Config(config)
    config.work_dir = str(work_dir)
    config.experiment_name = uuid.uuid4().hex
    if torch.distributed.is_initialized():
        config.launcher = 'pytorch'
    if 'runner_type' in config:  # As mmdet's tools/train.py does.
        runner = RUNNERS.build(config)
    else:
        with setting_up_rank(config):  # As `mmext train` does.
            runner = BaseRunner.from_cfg(config)
    for hook in hooks:
        runner.register_hook(hook)
    return runner


def skip_mmengines_waits():
    """What takes most of a run of a few steps, and has nothing to do with mmext."""
    # The iteration loop sleeps for 2 s between epochs.
    loops.time = SimpleNamespace(sleep=lambda _: time.sleep(0.01))
    # A persistent worker that is left to the garbage collector gets 5 s before it is terminated.
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.3
    # Each start and each save runs git.
    for name in ('runner.runner', 'hooks.runtime_info_hook'):
        import_module(f'mmengine.{name}').get_git_hash = lambda: ''
    # Each start and each save has yapf lay the config out.
    for name in ('mmengine.config.config', 'yapf.yapflib.yapf_api'):
        import_module(name).FormatCode = lambda text, **_: (text, False)
    # Each Runner makes a figure, which is cleared before anything is drawn in it.
    figure = Visualizer('first')._initialize_fig(dict(frameon=False))
    Visualizer._initialize_fig = lambda *_: figure


class On(Hook):
    """``On(after_train_iter=function)`` calls ``function(runner, **arguments)`` there."""

    def __init__(self, priority='NORMAL', **callbacks):
        self.priority = priority
        vars(self).update(callbacks)


def log_text(work_dir):
    logs = sorted(Path(work_dir).glob('*/*.log'))
    # A wrong path would otherwise pass for a run that had nothing to say.
    assert logs, f'no run has logged to {work_dir}'
    return '\n'.join(path.read_text() for path in logs)


def read_records(work_dir, channel):
    folders = sorted(Path(work_dir).glob('*/mmext'))
    assert folders, f'no run has kept records in {work_dir}'
    return record_files.read(folders[-1], channel)


def findings(work_dir):
    return [f for found in read_records(work_dir, 'findings').values() for f in found]


def scalars(work_dir):
    (path,) = Path(work_dir).glob('*/vis_data/scalars.json')
    return [json.loads(line) for line in path.read_text().splitlines()]


@MODELS.register_module(force=True)
class PlainNet(BaseModel):
    def __init__(self, width=8, depth=2):
        super().__init__()
        self.layers = torch.nn.Sequential()
        for channels in [3] + [width] * (depth - 1):
            self.layers.extend([torch.nn.Conv2d(channels, width, 3, padding=1), torch.nn.ReLU()])

    def forward(self, inputs, mode='tensor', **_):
        features = self.layers(torch.stack(inputs))
        return dict(loss=features.square().mean()) if mode == 'loss' else [{}] * len(inputs)


@DATASETS.register_module(force=True)
class Noise(torch.utils.data.Dataset):
    def __init__(self, size=8, side=8):
        self.size, self.side, self.metainfo = size, side, {}

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return dict(inputs=torch.rand(3, self.side, self.side))


@METRICS.register_module(force=True)
class Count(BaseMetric):
    default_prefix = 'count'

    def process(self, data_batch, data_samples):
        self.results += [1] * len(data_samples)

    def compute_metrics(self, results):
        return dict(samples=len(results))


def plain_config(hooks, size=8, side=8, val_side=8, width=8, epochs=1, **overrides):
    def loader(size, side):
        dataset = dict(type='Noise', size=size, side=side)
        return dict(
            batch_size=2, num_workers=0, sampler=dict(type='DefaultSampler'), dataset=dataset
        )

    config = dict(
        model=dict(type='PlainNet', width=width),
        train_dataloader=loader(size, side),
        train_cfg=dict(by_epoch=True, max_epochs=epochs),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01, momentum=0.9)),
        custom_hooks=hooks,
        default_hooks=dict(checkpoint=None),
    )
    for mode in ('val', 'test'):
        config |= {f'{mode}_dataloader': loader(4, val_side), f'{mode}_cfg': {}}
        config[f'{mode}_evaluator'] = dict(type='Count')
    return config | overrides
