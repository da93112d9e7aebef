"""Jobs on adjoining scenes. Release 0.2.0 ran: python -m tests.release.tile_jobs FOLDER"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS

from tests.support.runs import On, build
from tests.support.scenes import PIPELINE
from tests.support.spots import write_part

_BY_STEP = dict(type='CheckpointHook', by_epoch=False, interval=4)
# Each with the checkpoint that is kept of it, and a later one. An epoch has 6 steps.
JOBS = dict(
    resilient=(
        dict(runner_type='ResilientRunner', default_hooks=dict(checkpoint=_BY_STEP)),
        ('iter_4.pth', 'iter_8.pth'),
    ),
    stock=({}, ('epoch_1.pth', 'epoch_2.pth')),
)


@MODELS.register_module(force=True)
class OneWeight(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, inputs, data_samples, mode):
        return dict(loss=self.weight.square().sum()) if mode == 'loss' else data_samples


def write_chips(root):
    """Six chips of two tiles each. Joined, they have eight tiles."""
    pixels = np.random.RandomState(0).randint(1, 255, (64, 120, 3), np.uint8)
    for number in range(6):
        row, col = divmod(number, 3)
        write_part(root / f'{number}.tif', pixels, 40 * col, 32 * row, 40, 32)


def tile_job(name, options=(), **overrides):
    dataset = dict(type='CachedRasterDataset', scenes='*.tif', tile_size=32, pipeline=PIPELINE)
    dataset |= dict(options)
    loader = dict(batch_size=2, sampler=dict(type='TileSampler'), dataset=dataset)
    config = dict(
        default_scope='mmdet',
        model=dict(type='OneWeight'),
        train_dataloader=dict(loader, batch_sampler=dict(type='AspectRatioBatchSampler')),
        train_cfg=dict(by_epoch=True, max_epochs=3),
        val_dataloader=dict(loader, dataset=dict(dataset, test_mode=True)),
        val_cfg={},
        val_evaluator=dict(type='Count'),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
        param_scheduler=dict(type='LinearLR', end=3, convert_to_iter_based=True),
        randomness=dict(seed=3),
    )
    return config | JOBS[name][0] | overrides


def steps_of(work_dir, config, before=lambda runner: None):
    """Each step's tiles and rate, and the number of tiles in each validation."""
    seen = []

    def step(runner, data_batch, **_):
        tiles = [[Path(s.img_path).stem, *s.window] for s in data_batch['data_samples']]
        seen.append([runner.iter, tiles, round(runner.optim_wrapper.get_lr()['lr'][0], 9)])

    def validated(runner, metrics):
        seen.append([runner.iter - 1, metrics['count/samples']])

    runner = build(work_dir, config, [On(before_train_iter=step, after_val_epoch=validated)])
    before(runner)
    runner.train()
    return seen


if __name__ == '__main__':
    folder, found = Path(sys.argv[1]).absolute(), {}
    os.chdir(tempfile.mkdtemp())
    write_chips(Path())
    for name, (_, (kept, _)) in JOBS.items():
        found[name] = steps_of(name, tile_job(name))
        shutil.copy(Path(name, kept), folder / f'tiles_{name}.pth')
    (folder / 'tile_steps.json').write_text(json.dumps(found) + '\n')
