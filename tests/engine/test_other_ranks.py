"""Resuming with another batch: the ranks or the batch size change, and the job lets it."""

from collections import Counter
from itertools import chain, islice

import pytest
import torch
from mmengine.dataset import DefaultSampler

from tests.support.ranks import run_ranks
from tests.support.runs import On, log_text
from tests.support.toy import Numbered, toy_loader

from .jobs import EPOCHS, STEPS, job, resuming, train

PLANNED = dict(type='MultiDataAspectRatioBatchSampler', drop_last=False)
SIZES = (24, 24)
ALL = Counter(range(48))


def as_on(ranks, config):
    """With the batch that the config gives on that many ranks, whatever the job began with."""
    if isinstance(size := config['train_dataloader']['batch_size'], list):
        return config
    return config | dict(resilience=config['resilience'] | dict(global_batch=ranks * size * 4))


def run(ranks, work_dir, config, checkpoint=None):
    if checkpoint:
        config = as_on(ranks, resuming(config, work_dir.parent / checkpoint))
    return run_ranks(train, ranks, work_dir, config)


def images(outcomes, epoch=None, steps=None):
    own = (islice(zip(o.epochs, o.batches, strict=True), steps) for o in outcomes)
    return Counter(n for e, batch in chain(*own) if epoch in (None, e) for n in batch)


@pytest.mark.parametrize(
    ('before', 'after', 'samplers'),
    [
        (2, 3, ('DefaultSampler', 'AspectRatioBatchSampler')),
        (2, 3, ('TileSampler', PLANNED)),
        (4, 1, ('DefaultSampler', None)),
        (4, 1, (dict(type='MultiDataSampler', dataset_ratio=[1, 1]), PLANNED)),
    ],
)
def test_each_image_is_seen_once_an_epoch(tmp_path, before, after, samplers):
    config = job(EPOCHS, toy_loader(*samplers, SIZES), default_scope='mmdet')
    stop = 24 // before + 4  # In the second epoch.
    first = run(before, tmp_path / 'a', config)
    second = run(after, tmp_path / 'b', config, f'a/iter_{stop}.pth')
    assert images(first, 1, stop) + images(second, 1) == images(second, 2) == ALL

    last = second[0]
    assert {len(outcome.batches) for outcome in second} == {last.last_step - stop}
    # The schedule goes through the same rates, and reaches its end with the last step.
    assert set(last.rates) <= set(first[0].rates[stop - 1 :])
    assert last.rates[-1] == first[0].rates[-1] < 1e-4 < last.rates[-after - 5]
    log = log_text(tmp_path / 'b')
    assert f'was {before} in the checkpoint and is now {after}' in log
    assert 'no draw of the epoch is repeated or lost' in log


@pytest.mark.slow
def test_an_epoch_of_three_legs_and_an_exact_resume_within_it(tmp_path):
    def config(batch_size):
        loader = toy_loader('DefaultSampler', PLANNED, SIZES, batch_size=batch_size)
        # With this seed the second leg would fill its last step with a repeat, and the third need not.
        return job(EPOCHS, loader, default_scope='mmdet', randomness=dict(seed=667271109))

    first = run(2, tmp_path / 'a', config(2))
    second = run(3, tmp_path / 'b', config([1, 3]), 'a/iter_3.pth')
    third = run(1, tmp_path / 'c', config(4), 'b/iter_5.pth')
    assert images(first, 0, 3) + images(second, 0, 2) + images(third, 0) == ALL
    assert all(len({n // 24 for n in batch}) == 1 for batch in second[0].batches + third[0].batches)
    assert third[0].rates[-1] == first[0].rates[-1]
    for step in (7, 20):
        (again,) = run(1, tmp_path / 'd', config(4), f'c/iter_{step}.pth')
        assert again.state == third[0].state
    assert log_text(tmp_path / 'd').count('order of samples is exact.') == 2


def test_end_of_an_epoch_and_accumulation_to_the_last_step(tmp_path):
    config = job(EPOCHS, toy_loader(sizes=(42,)), default_hooks={})
    first = run(2, tmp_path / 'a', config)
    (second,) = run(1, tmp_path / 'b', config, 'a/epoch_1.pth')
    assert images([second], 1) == Counter(range(42)) and second.rates[-1] == first[0].rates[-1]
    # 53 steps end within an accumulation of 4, whose gradients must not be left unused.
    checkpoint = torch.load(tmp_path / 'b/epoch_3.pth', weights_only=False)
    assert checkpoint['meta']['iter'] == 53 and not checkpoint['mmext']['ranks'][0]['gradients']


@pytest.mark.parametrize('sampler', ['DefaultSampler', 'InfiniteSampler'])
def test_iteration_loop_goes_on_with_the_unused_draws(tmp_path, sampler):
    config = job(STEPS | dict(max_iters=18), toy_loader(sampler, sizes=SIZES))
    first = run(2, tmp_path / 'a', config)
    second = run(3, tmp_path / 'b', config, 'a/iter_6.pth')
    assert images(first, steps=6) + images(second, steps=4) == ALL
    assert images(first, steps=6) + images(second) == ALL + ALL


@pytest.mark.parametrize('batch_sampler', ['AspectRatioBatchSampler', PLANNED['type']])
def test_drop_last_keeps_batches_full_under_another_batch_size(tmp_path, batch_sampler):
    def config(batch_size):
        samplers = 'DefaultSampler', dict(type=batch_sampler, drop_last=True)
        return job(
            EPOCHS, toy_loader(*samplers, SIZES, batch_size=batch_size), default_scope='mmdet'
        )

    first = train(0, tmp_path / 'a', config(2))
    second = train(0, tmp_path / 'b', resuming(config(5), tmp_path / 'a/iter_3.pth'))
    assert {len(batch) for batch in second.batches} == {5}
    assert set(images([first], 0, 3) + images([second], 0)) == set(ALL)


def test_endless_samplers_epoch_keeps_its_length_on_fewer_ranks(tmp_path):
    config = job(EPOCHS | dict(max_epochs=2), toy_loader('InfiniteSampler'))
    run(2, tmp_path / 'a', config)
    indices = []
    note = On(before_train_iter=lambda _, batch_idx, data_batch: indices.append(batch_idx))
    train(0, tmp_path / 'b', as_on(1, resuming(config, tmp_path / 'a/iter_3.pth')), [note])
    assert indices == [*range(3, 12), *range(12)]
    assert 'may be repeated or skipped: the sampler is endless' in log_text(tmp_path / 'b')


def test_checkpoint_of_the_stock_runner_from_more_ranks(tmp_path):
    config = job(EPOCHS, toy_loader(sizes=SIZES))
    stock = {key: config[key] for key in config if key != 'runner_type'}
    first = run(2, tmp_path / 'a', stock)
    second = run(1, tmp_path / 'b', config, 'a/iter_17.pth')
    assert images(first, 1, 17) + images(second, 1) == ALL
    assert second[0].rates[-1] == first[0].rates[-1]


def with_sampler_object(rank, work_dir, config):
    dataset = Numbered(48)
    loader = config['train_dataloader'] | dict(dataset=dataset, sampler=DefaultSampler(dataset))
    return train(rank, work_dir, config | dict(train_dataloader=loader))


def test_sampler_that_cannot_be_built_again_is_not_called_exact(tmp_path):
    run_ranks(with_sampler_object, 2, tmp_path / 'a', job(EPOCHS))
    config = resuming(job(EPOCHS), tmp_path / 'a/iter_5.pth')
    assert with_sampler_object(0, tmp_path / 'b', config).epochs.count(0) == 14
    assert 'may be repeated or skipped: the sampler was not given as a' in log_text(tmp_path / 'b')
