"""Samplers under real Runners and process groups."""

import itertools
import json
import os
import signal

import pytest
import torch
from mmengine.dataset import DefaultSampler
from mmengine.logging import MessageHub

from mmext.core.errors import DeliberateError
from mmext.data.samplers import stored_seed
from tests.support.detectors import detector_config, recorder
from tests.support.ranks import run_ranks, started, wait_until
from tests.support.runs import On, build, log_text
from tests.support.toy import numbers_into, toy_config, toy_loader

EPOCHS = dict(type='EpochBasedTrainLoop', max_epochs=3)
RESUMABLE = dict(type='ResumableIterBasedTrainLoop', max_iters=30)


def train(rank, work_dir, config):
    seen = []
    build(work_dir, config, [recorder(seen)]).train()
    return seen


@pytest.mark.parametrize(('world', 'machines'), [(2, 1), (4, 1), (4, 2)])
@pytest.mark.parametrize(
    'loop', [EPOCHS, dict(type='IterBasedTrainLoop', max_iters=11), RESUMABLE | dict(max_iters=11)]
)
def test_jobs_finish_with_gradient_accumulation(tmp_path, world, machines, loop):
    config = detector_config(sizes=(23, 31), train_cfg=loop)
    config['optim_wrapper']['accumulative_counts'] = 4
    seen = run_ranks(train, world, tmp_path, config, machines=machines)
    assert set(map(len, seen)) == {loop.get('max_iters', 3 * (22 // world))}


def logged_run(rank, work_dir, config, name, kill_at):
    def before(runner, batch_idx, data_batch):
        if runner.iter == kill_at:
            # Both at once, or the slower rank could fail on its own, still in the step before.
            (work_dir / f'doomed{rank}').touch()
            wait_until((work_dir / f'doomed{1 - rank}').exists)
            os.kill(os.getpid(), signal.SIGKILL)
        with open(work_dir / f'{name}{rank}', 'a') as file:
            print([runner.iter, [s.img_id for s in data_batch['data_samples']]], file=file)

    build(work_dir, config, [On(before_train_iter=before)]).train()


@pytest.mark.parametrize('loop', [EPOCHS, RESUMABLE])
@pytest.mark.slow
def test_killed_and_resumed_job_sees_the_unbroken_order(tmp_path, loop):
    by_epoch = loop is EPOCHS
    saving = dict(type='CheckpointHook', by_epoch=by_epoch, interval=1 if by_epoch else 13)
    config = detector_config(
        train_cfg=loop, default_hooks=dict(checkpoint=saving), loader=dict(num_workers=2)
    )
    with started(logged_run, 2, tmp_path, config, 'broken', 16) as job:
        assert job.outcomes() == [None, None]
    checkpoint = (tmp_path / 'last_checkpoint').read_text()
    seed = torch.load(checkpoint, weights_only=False)['meta']['seed']
    run_ranks(logged_run, 2, tmp_path, config | dict(resume=True), 'broken', None)
    run_ranks(logged_run, 2, tmp_path, config | dict(randomness=dict(seed=seed)), 'whole', None)
    for rank in range(2):
        broken, whole = (
            list(map(json.loads, (tmp_path / f'{name}{rank}').read_text().splitlines()))
            for name in ('broken', 'whole')
        )
        assert len(whole) == 30
        assert broken == whole[:16] + whole[10 if by_epoch else 13 :]


def saving_at_17(loader, **overrides):
    saving = dict(type='CheckpointHook', by_epoch=False, interval=17)
    return detector_config(
        sizes=(9, 12),
        loader=loader,
        train_cfg=RESUMABLE | dict(max_iters=24),
        default_hooks=dict(checkpoint=saving),
        **overrides,
    )


def plain(sampler, batch_sampler=None, **options):
    batch_sampler = batch_sampler and dict(type=batch_sampler)
    return dict(sampler=dict(type=sampler), batch_sampler=batch_sampler, batch_size=2, **options)


STOCK = 'mmdet.datasets.samplers.'
LOADERS = dict(
    ours={},
    default=plain('DefaultSampler', num_workers=2, persistent_workers=True),
    infinite=plain('InfiniteSampler'),
    infinite_grouped=plain('InfiniteSampler', 'AspectRatioBatchSampler'),
    infinite_planned=plain('InfiniteSampler', 'MultiDataAspectRatioBatchSampler'),
    tiles=plain('TileSampler', 'AspectRatioBatchSampler'),
    multi_source=plain('')
    | dict(sampler=dict(type='MultiSourceSampler', batch_size=2, source_ratio=[1, 1])),
    uneven_epochs=dict(
        sampler=dict(type=f'{STOCK}MultiDataSampler', dataset_ratio=[1, 1]),
        batch_sampler=dict(type=f'{STOCK}MultiDataAspectRatioBatchSampler', num_datasets=2),
    ),
)


def resume_at_17(work_dir):
    return dict(resume=True, load_from=str(work_dir / 'iter_17.pth'))


@pytest.mark.parametrize('name', LOADERS)
def test_resume_loads_no_skipped_sample(tmp_path, name):
    whole = train(0, tmp_path, saving_at_17(LOADERS[name]))
    journal = tmp_path / 'loaded'
    config = saving_at_17(LOADERS[name], journal=str(journal), **resume_at_17(tmp_path))
    assert train(0, tmp_path, config) == whole[17:]
    loaded = journal.read_text().split()
    prefetched = 2 * 2 * LOADERS[name].get('num_workers', 0)
    assert 0 <= len(loaded) - sum(map(len, whole[17:])) <= prefetched


def test_resume_with_a_seed_for_each_rank(tmp_path):
    config = saving_at_17({}, randomness=dict(seed=None, diff_rank_seed=True))
    whole = run_ranks(train, 2, tmp_path, config)
    assert run_ranks(train, 2, tmp_path, config | resume_at_17(tmp_path)) == [w[17:] for w in whole]


def test_resume_from_the_stock_loops_checkpoint(tmp_path):
    config = saving_at_17(plain('InfiniteSampler'))
    whole = train(0, tmp_path, config | dict(train_cfg=dict(by_epoch=False, max_iters=24)))
    assert train(0, tmp_path, config | resume_at_17(tmp_path)) == whole[17:]


def test_resume_on_another_world_size_says_so(tmp_path):
    run_ranks(train, 2, tmp_path, saving_at_17({}))
    assert len(train(0, tmp_path, saving_at_17({}, **resume_at_17(tmp_path)))) == 7
    assert 'was 2 in the checkpoint and is now 1' in log_text(tmp_path)


def test_stored_order_formats():
    hub = MessageHub('formats')
    hub.update_info('mmext/sample_order', dict(format=1, seed=5, world_size=1))
    assert stored_seed.stored_order(hub).seed == 5
    hub.update_info('mmext/sample_order', dict(format=2))
    with pytest.raises(ValueError, match='upgrade mmext'):
        stored_seed.stored_order(hub)


@pytest.mark.parametrize('loop', [EPOCHS | dict(max_epochs=1), RESUMABLE | dict(max_iters=1)])
def test_auto_scale_lr_uses_the_mean_batch(tmp_path, loop):
    scaling = dict(enable=True, base_batch_size=1)
    runner = build(tmp_path, detector_config((12, 12), train_cfg=loop, auto_scale_lr=scaling))
    runner.train()
    # 24 images in 6 batches of 2 and 4 batches of 3.
    assert runner.optim_wrapper.get_lr()['lr'] == [pytest.approx(1e-3 * 2.4)]


@pytest.mark.parametrize('loop', [EPOCHS, RESUMABLE | dict(val_interval=6)])
def test_validation_sampler_leaves_the_training_seed_alone(tmp_path, loop):
    by_epoch = loop is EPOCHS
    config = toy_config(
        loop,
        toy_loader('TileSampler'),
        val_dataloader=toy_loader(dict(type='TileSampler', seed=99)),
        val_cfg={},
        val_evaluator=dict(type='MeanError'),
        default_hooks=dict(
            checkpoint=dict(type='CheckpointHook', by_epoch=by_epoch, interval=1, save_best='auto')
        ),
    )
    whole, rest = [], []
    build(tmp_path, config, [numbers_into(whole)]).train()
    checkpoint = tmp_path / ('epoch_1.pth' if by_epoch else 'iter_12.pth')
    build(
        tmp_path, config | dict(resume=True, load_from=str(checkpoint)), [numbers_into(rest)]
    ).train()
    assert rest == whole[12:]


class Forever(DefaultSampler):
    def __iter__(self):
        return itertools.cycle(super().__iter__())


ENDLESS = dict(
    InfiniteSampler=dict(type='InfiniteSampler'),
    MultiSourceSampler=dict(type='MultiSourceSampler', batch_size=2, source_ratio=[1, 1]),
    Forever=dict(type=Forever),
)


def train_endless(rank, work_dir, name, batch_sampler, overrides):
    loader = toy_loader(ENDLESS[name], batch_sampler)
    runner = build(work_dir, toy_config(EPOCHS, loader, default_scope='mmdet', **overrides))
    try:
        runner.train()
    except DeliberateError as error:
        return str(error)
    return runner.iter, runner.max_iters


@pytest.mark.parametrize('name', ENDLESS)
def test_endless_sampler_in_the_epoch_loop(tmp_path, name):
    refusal = f'{name} draws without end'
    assert refusal in train_endless(0, tmp_path, name, 'AspectRatioBatchSampler', {})
    stock, hook = (
        f'{STOCK}AspectRatioBatchSampler',
        dict(custom_hooks=[dict(type='PhaseTimerHook')]),
    )
    assert all(refusal in end for end in run_ranks(train_endless, 2, tmp_path, name, stock, hook))
    ends = run_ranks(train_endless, 2, tmp_path, name, stock, dict(runner_type='ResilientRunner'))
    assert ends == [(18, 18) if name == 'Forever' else (36, 36)] * 2
