"""A real detector on two ranks, under MMEngine's own harness, stopped again and again."""

import random
import shutil
from pathlib import Path

import pytest
import torch
from mmengine.dist import all_gather_object, barrier
from mmengine.registry import MODELS

from tests.support.detectors import Paint, detector_config
from tests.support.harness import TwoRanks
from tests.support.runs import On, build

from .jobs import job, state_of


@MODELS.register_module(force=True)
class DropFeatures(torch.nn.Dropout):
    def forward(self, levels):
        return tuple(map(super().forward, levels))


class Stopped(Exception):
    pass


def detector_job(loop, workers):
    toy, config = job(loop), detector_config(loader=dict(num_workers=workers))
    config |= {key: toy[key] for key in toy if key not in config}
    config |= dict(train_cfg=loop, resilience={}, resume=True)
    config['default_hooks'] = dict(
        checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=1)
    )
    config['optim_wrapper']['accumulative_counts'] = 3
    config['model']['neck'] = [config['model']['neck'], dict(type='DropFeatures')]
    random_steps = [dict(type='RandomFlip', prob=0.5), dict(type='PhotoMetricDistortion')]
    for source in config['train_dataloader']['dataset']['datasets']:
        steps = [Paint(), dict(type='LoadAnnotations'), *random_steps, dict(type='PackDetInputs')]
        source['pipeline'] = steps
    return config


@pytest.mark.slow
class TestStoppedDetector(TwoRanks):
    def check(self, loop, steps, seed):
        self.join_group()
        folder = Path(f'{self.file_name}.runs')
        try:
            rng = random.Random(seed)
            for stop in sorted(rng.sample(range(1, steps), 4)):

                def stop_there(runner, stop=stop, **_):
                    if runner.iter == stop:
                        raise Stopped

                config = detector_job(loop, workers=rng.randrange(3))
                with pytest.raises(Stopped):
                    build(folder / 'broken', config, [On(before_train_iter=stop_there)]).train()
                barrier()  # Rank 0 may still be writing the last checkpoint.
            resumed = build(folder / 'broken', detector_job(loop, workers=0))
            resumed.train()

            config = detector_job(loop, workers=1) | dict(randomness=dict(seed=resumed.seed))
            unbroken = build(folder / 'unbroken', config)
            unbroken.train()
            assert resumed.iter == unbroken.iter == steps
            assert all_gather_object(state_of(resumed) == state_of(unbroken)) == [True, True]
        finally:
            if self.rank == 0:
                shutil.rmtree(folder)

    def test_epoch_loop(self):
        self.check(dict(type='EpochBasedTrainLoop', max_epochs=3), steps=30, seed=0)

    def test_iteration_loop(self):
        self.check(dict(type='IterBasedTrainLoop', max_iters=25), steps=25, seed=1)
